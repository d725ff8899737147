"""`detect_anomaly`: finds the first dispatch that makes a NaN or an infinity.

Each dispatch is followed by a small one that flags non-finite results, and its buffers are kept. The flags are read
together, at the last moment that is safe: before an update, a read, or anything that would overwrite the evidence.
"""

from __future__ import annotations

import math
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from gpulab import dtypes, graph
from gpulab.autograd import engine, scaling
from gpulab.inspect.anomaly.failed_step import CallLog, keep_failed_call
from gpulab.inspect.anomaly.known_shapes import KnownShapes
from gpulab.inspect.anomaly.operands import access, operand_name, tensor_over, views
from gpulab.inspect.anomaly.own_update import OwnUpdate
from gpulab.inspect.anomaly.owners import all_of
from gpulab.inspect.anomaly.report import AnomalyError, make_report
from gpulab.inspect.anomaly.shaping import Work
from gpulab.inspect.anomaly.stack import arguments_of, line_called_from, outermost_call
from gpulab.inspect.anomaly.step_count import StepCount
from gpulab.inspect.model import restore_state
from gpulab.inspect.profiler import observing
from gpulab.inspect.values.observing import looking_on
from gpulab.inspect.values.statistics import PHASE, Statistics, describe_all, pieces, sweep
from gpulab.optim.optimizer import Optimizer
from gpulab.runtime import device as runtime
from gpulab.runtime import origin
from gpulab.runtime.compiler.dispatch import Call, Dispatch
from gpulab.runtime.compiler.expressions import Scalar, number_of
from gpulab.runtime.compiler.plan import Plan
from gpulab.runtime.device import Device
from gpulab.runtime.memory.pool import Buffer
from gpulab.runtime.vulkan.queue import Execution, Queue
from gpulab.tensors import fault
from gpulab.tensors.launch import launch
from gpulab.tensors.mapping import copy, fill
from gpulab.tensors.tensor import Tensor, allocate, narrowed
from gpulab.tensors.transfer import download

_SLOTS = 512
_MOST_PENDING = 512  # well under the length at which the stream flushes by itself
_MOST_BYTES = 256 << 20  # of results that are kept only as evidence
_NAN = 1  # as in flags.comp


class _Suspect(NamedTuple):
    work: Work
    step: int
    backward_pass: int  # the one that it is part of, or else the next
    scaled: bool  # part of a backward pass from a scaled loss
    slots: dict[int, int]  # for the position of each float result, where its flags are
    before: dict[int, Tensor]  # copies of the operands that it changes in place

    @property
    def dispatch(self) -> Dispatch:
        return self.work.dispatch


@contextmanager
def detect_anomaly(infinities: bool = True, start: int = 1) -> Iterator[None]:
    """Inside it, the first dispatch that makes a NaN or an infinity raises `AnomalyError`, forward or backward.

    The error comes before any weight is changed, and its `report` has the step, layer, line, GLSL and the inputs'
    statistics. An infinity that you put in yourself, such as a mask, is no alarm; nor is an overflow of scaled float16
    gradients, which the optimiser skips. With `infinities=False` only NaN counts. The backward pass that fails leaves
    nothing in `.grad`, and the inspectors then take its batch.

    Watching is slow, since it turns fusion and capture off. With `start`, the steps before that one run unwatched and
    at full speed, bit for bit as they would without it. Optimisers that take turns share a step.
    """
    if isinstance(start, bool) or not isinstance(start, int) or start < 1:
        raise ValueError(f"detect_anomaly: start is the number of a step, counted from 1, not {start!r}")
    device = runtime.current()
    stream = device.stream
    stream.refuse_in_capture("detect_anomaly")
    for outer in (*stream.listeners, *device.queue.observers):
        if isinstance(outer, _Watcher) and outer.thread == threading.get_ident():
            if outer not in stream.listeners:
                outer.listen()
            yield
            return
    watcher = _Watcher(device, infinities, start)
    with runtime.fusion(stream.fuse), watcher.closing:  # the first puts the switch back afterwards
        try:
            watcher.listen() if start == 1 else observing.attach(device.queue, watcher)
            yield
            with device.lock:
                watcher.settle()
        finally:
            observing.detach(device.queue, watcher)
            stream.listeners = tuple(each for each in stream.listeners if each is not watcher)
            watcher.forget()
            watcher.log.clear()
            watcher.own_update.clear()
    if not watcher.phase and start > 1:
        made = watcher.steps.begun
        warnings.warn(
            f"detect_anomaly watched nothing: it was to start at step {start:,}, and {made:,} were made", stacklevel=3
        )


class _Watcher:
    """Until its first step it is an observer of the queue, which only counts updates. Then it listens to the stream."""

    def __init__(self, device: Device, infinities: bool, start: int) -> None:
        self.device, self.infinities, self.start, self.thread = device, infinities, start, threading.get_ident()
        self.busy = False  # whether the dispatches that arrive are its own
        self.steps, self.log = StepCount(), CallLog()
        self.own_update, self.closing = OwnUpdate(), ExitStack()
        self.shapes = KnownShapes(self._before_backward)
        self.backward_passes = self.overflowed_step = 0
        self.recorded_passes = 0  # those with `create_graph`, which only prepare a loss
        self.made_in_pass: weakref.WeakKeyDictionary[Buffer, int] = weakref.WeakKeyDictionary()
        self.updating = self.was_own_update = self.scaled = self.pass_is_recorded = False
        self.phase = ""
        self.forget()

    def wants_each_step(self, plan: Plan) -> bool:
        if threading.get_ident() == self.thread and not restore_state.state.active:
            self._count_updates(plan)
            if self.steps.may_have_finished(self.start - 1):
                self.listen()
        return False

    def _count_updates(self, plan: Plan) -> None:
        updates = [step for part in plan.parts for step in part.steps if step.shader.startswith("optim/")]
        if updates and (submitting := outermost_call(Queue.submit)) is not None:
            addresses = arguments_of(submitting)[2]  # two optimisers may have equal plans
            for step in sorted(updates, key=lambda step: step.sources[0]):
                for view in (binding.view for binding in step.assembly.bindings if binding.name == "weights"):
                    self.steps.update(addresses[plan.external.index(view.buffer)], view.offset)
        self.steps.other_work()

    def observe(self, execution: Execution) -> None:
        pass

    def listen(self) -> None:
        observing.detach(self.device.queue, self)
        self.device.stream.fuse = False
        self.device.stream.listeners += (self,)
        self.closing.enter_context(looking_on(self.shapes))

    def _before_backward(self, node: graph.Node) -> None:
        if not restore_state.state.active:
            self.own_update.before_backward(node)

    def forget(self) -> None:
        self.suspects: list[_Suspect] = []
        self.evidence: set[Buffer] = set()  # what the suspects read and wrote
        self.table: Tensor | None = None
        self.used_slots = self.kept_bytes = 0

    def __call__(self, dispatch: Dispatch) -> None:
        pending = self.device.stream.pending
        if self.busy or not pending:
            return
        # With an address a buffer keeps its value even when no tensor holds it.
        fresh = [buffer for buffer in dispatch.buffers if buffer.address is None]
        for buffer in fresh:
            buffer.allocate()
        unwinding = isinstance(sys.exception(), AnomalyError)  # clearing up must not raise a second one
        if (
            dispatch.origin.phase == PHASE
            or restore_state.state.active
            or threading.get_ident() != self.thread
            or unwinding
        ):
            return
        pending.pop()  # it goes back once what must precede it is in place
        self.busy, phase, origin.scope.phase = True, origin.scope.phase, PHASE
        try:
            self._admit(dispatch, fresh)
        finally:
            self.busy, origin.scope.phase = False, phase

    def _admit(self, dispatch: Dispatch, fresh: list[Buffer]) -> None:
        call, buffers, _ = dispatch
        stream, was_updating, last_phase = self.device.stream, self.updating, self.phase
        self._follow_steps(dispatch, fresh)
        work, is_own_update = self._work(dispatch)
        written = {i: view for i, view in views(call).items() if access(call, i) != "input"}
        floats = {i: view for i, view in written.items() if view.dtype.is_floating_point}
        if self.updating:
            must_settle = not was_updating
        else:
            must_settle = self.kept_bytes > _MOST_BYTES or any(buffers[v.buffer].pool.host for v in written.values())
        must_settle |= self.phase == "optimizer" != last_phase  # before the gradients move, which cannot be undone
        # The next backward pass forgets how to take an update of the user's own back.
        must_settle |= self.was_own_update and not is_own_update and self.own_update.has_changed_weights
        self.was_own_update = is_own_update
        is_full = max(len(stream.pending), len(self.suspects)) > _MOST_PENDING or self.used_slots + len(floats) > _SLOTS
        overwritten = self.evidence.intersection(buffers[view.buffer] for view in floats.values())
        if must_settle or is_full:
            self.settle()
        elif overwritten and not self.updating:
            self._settle_before_overwriting(overwritten)

        before = {}
        for i, view in written.items():
            buffer = buffers[view.buffer]
            if buffer not in fresh and not buffer.pool.host and (i in floats or self.updating):
                before[i] = copy(tensor_over(buffer, view))
                if is_own_update:
                    self.own_update.keep(tensor_over(buffer, view), before[i])
            elif i in floats and access(call, i) == "inout":  # it may be written in part; the rest must not be garbage
                fill(tensor_over(buffer, view._replace(offset=0, dims=((buffer.nbytes // view.dtype.itemsize, 1),))), 0)
        stream.pending.append(dispatch)
        if floats and not any(buffers[view.buffer].pool.host for view in floats.values()):
            checked = {} if _only_moves(call) else floats
            slots = {i: self._flag(tensor_over(buffers[view.buffer], view)) for i, view in checked.items()}
            is_backward = self.phase == "backward"
            turn = self._step(is_own_update), self.backward_passes + (not is_backward)
            self._keep(_Suspect(work, *turn, self.scaled and is_backward, slots, before), fresh)

    def _work(self, dispatch: Dispatch) -> tuple[Work, bool]:
        """The dispatch with the origin that a report should give, and whether it is part of the user's own update."""
        op, place = self.shapes.current, dispatch.origin
        is_in_network = place.phase == "forward" and (self.log.is_in_module or bool(op and op.outermost.is_recorded))
        is_own_update = not self.steps.begun and self.own_update.includes(dispatch, is_in_network)
        if is_own_update:
            place = place._replace(phase="optimizer")
        elif place.phase == "backward" and (line := line_called_from(engine)):  # a hook, or a Function's backward
            place = place._replace(file=line[0], line=line[1])
        return Work(dispatch._replace(origin=place), op), is_own_update

    def _settle_before_overwriting(self, overwritten: set[Buffer]) -> None:
        """The other suspects are kept, cleared, so that a later provenance can still lead through them."""
        intact = [each for each in self.suspects if overwritten.isdisjoint(each.dispatch.buffers)]
        kept_bytes = self.kept_bytes
        self.settle()
        for suspect in intact:
            self._keep(suspect._replace(slots={}, before={}), [])
        self.kept_bytes = kept_bytes

    def _keep(self, suspect: _Suspect, fresh: list[Buffer]) -> None:
        self.suspects.append(suspect)
        self.evidence.update(suspect.dispatch.buffers)
        self.kept_bytes += sum(buffer.nbytes for buffer in fresh) + sum(x.nbytes for x in suspect.before.values())

    def _follow_steps(self, dispatch: Dispatch, fresh: list[Buffer]) -> None:
        call, buffers, (*_, phase) = dispatch
        if phase != "optimizer":
            self.steps.other_work()
            if self.updating:
                self.settle()  # while the step's calls are still known
                self.updating = self.scaled = False
                if self.steps.finished == self.steps.begun:
                    self.log.clear()
        elif call.shader.name.startswith("optim/"):
            self.updating = True
            for view in (view for i, view in views(call).items() if operand_name(call, i) == "weights"):
                self.steps.update(buffers[view.buffer].address, view.offset)
        if phase == "forward":
            self.log.notice()
        elif phase == "backward":
            if self.phase != "backward":
                self.backward_passes, self.pass_is_recorded = self.backward_passes + 1, graph.mode.recording
                self.recorded_passes += self.pass_is_recorded
            self.made_in_pass.update(dict.fromkeys(fresh, self.backward_passes))
            scaler = scaling.loss_scale.if_made()
            self.scaled |= scaler is not None and scaler.scale.storage.buffer in buffers
        self.phase = phase

    def _step(self, is_own_update: bool) -> int:
        """Counted in updates; a loop that has shown none is counted in backward passes."""
        steps = self.steps if self.steps.begun else self.own_update.steps
        if self.updating or (is_own_update and self.own_update.has_changed_weights):
            return steps.begun
        if steps.begun == 1 and self._awaits_first_update(steps):
            return 1
        if steps.begun:
            return steps.finished + 1
        has_passed = is_own_update or (self.phase == "backward" and not self.pass_is_recorded)
        return max(self.backward_passes - self.recorded_passes + (not has_passed), 1)

    def _reported_step(self, suspect: _Suspect) -> int:
        """An optimiser that has yet to step shows that the passes so far were all of the first step."""
        if not (self.steps.begun or self.own_update.steps.begun):
            held = {x for each in all_of(Optimizer) for group in each.param_groups for x in group["params"]}
            if not held.isdisjoint(self.own_update.weights):
                return 1
        return suspect.step

    def _awaits_first_update(self, steps: StepCount) -> bool:
        """The first round has none before it to say how many optimisers there are. A network without one does."""
        for model, calls in self.log.calls.items():
            learned = {key for x in model.parameters() if x.requires_grad for key in (x.storage.buffer.address, id(x))}
            if learned and calls[-1].records and learned.isdisjoint(steps.round):
                return True
        return False

    def _flag(self, x: Tensor) -> int:
        if self.table is None:
            self.table = fill(allocate((_SLOTS,), dtypes.int32), 0)
        for _, piece in pieces(x):
            sizes, flags = sweep(piece.numel()), narrowed(self.table, 0, self.used_slots, 1)
            launch("inspect/flags", "find non-finite", (sizes["groups"],), x=piece, flags=flags, **sizes)
        self.used_slots += 1
        return self.used_slots - 1

    def settle(self) -> None:
        """Reads the flags, and raises for the first suspect that has no excuse."""
        suspects, table = self.suspects, self.table
        self.forget()
        busy, self.busy = self.busy, True
        try:
            with origin.phase(PHASE):
                if table is None:
                    self.device.stream.flush()
                flags = None if table is None else download(table)
                error = self._first_error(suspects, flags.tolist()) if flags is not None and flags.any() else None
        finally:
            self.busy = busy
        del suspects  # or the traceback would keep a whole step's buffers alive
        if error is not None:
            raise error

    def _first_error(self, suspects: list[_Suspect], flags: list[int]) -> AnomalyError | None:
        for number, suspect in enumerate(suspects):
            call, buffers, _ = suspect.dispatch
            for position, slot in suspect.slots.items():
                if not (flags[slot] if self.infinities else flags[slot] & _NAN):
                    continue
                operands = {i: tensor_over(buffers[view.buffer], view) for i, view in views(call).items()}
                inputs = self._inputs(suspect, operands)
                output, *seen = describe_all([operands[position], *inputs.values()])
                if self._is_excused(suspect, position, output, dict(zip(inputs, seen, strict=True))):
                    continue
                works, step = [each.work for each in suspects], self._reported_step(suspect)
                report = make_report(works, suspect.work, step, self.start, inputs, position)
                culprits = self.log.culprits()  # before a batch that was filled in place is taken back
                self._take_back(suspects, number)
                for model, culprit in culprits.items():
                    keep_failed_call(model, culprit)
                return AnomalyError(report)
        return None

    def _inputs(self, suspect: _Suspect, operands: dict[int, Tensor]) -> dict[int, Tensor]:
        """What the dispatch read, as it was then."""
        call, buffers, _ = suspect.dispatch
        given = views(call)
        faults = fault.word.if_made()
        old = {(buffers[given[i].buffer], *given[i][1:]): x for i, x in suspect.before.items()}
        return {
            i: old.get((buffers[view.buffer], *view[1:]), operands[i])
            for i, view in given.items()
            if access(call, i) == "input" or (access(call, i) == "inout" and i in suspect.before)
            if faults is None or buffers[view.buffer] is not faults.storage.buffer
        }

    def _is_excused(self, suspect: _Suspect, position: int, output: Statistics, inputs: dict[int, Statistics]) -> bool:
        call = suspect.dispatch.call
        old = inputs[position].alarms() if position in inputs else {}
        made = {kind for kind, count in output.alarms().items() if count > old.get(kind, 0)}
        made &= {"NaN", "+inf", "-inf"} if self.infinities else {"NaN"}
        given = {kind for each in inputs.values() for kind in each.alarms()}
        if not made or (given and suspect.step == self.overflowed_step):
            return True
        if suspect.scaled and any(each.dtype is dtypes.float16 for each in (output, *inputs.values())):
            # The scaler halves its scale and the step is skipped. What no scale cures is real.
            self.overflowed_step = suspect.step
            if scaling.loss_scale().scale.item() > scaling.SMALLEST_SCALE:
                return True
        if "NaN" in made or self._combines(suspect):
            return False
        numbers = [number_of(operand) for operand in call.operands if isinstance(operand, Scalar)]
        numbers += [value for _, value in call.values if isinstance(value, float)]
        given = (given - {"NaN"}) | {f"{value:+}" for value in numbers if math.isinf(value)}
        if given:  # a mask may change sign on its way, but a loss that it makes infinite is a fault
            return call.function is not None or "+inf" in given or made == {"-inf"}
        # A shader that names -INFINITY stores it on purpose, as the maximum of nothing.
        return made == {"-inf"} and "-INFINITY" in call.shader.text and not call.shader.name.startswith("reduce/")

    def _combines(self, suspect: _Suspect) -> bool:
        """No mask passes through a matmul or an update."""
        call, _, place = suspect.dispatch
        return place.phase == "optimizer" or call.shader.name.startswith(("matmul/", "conv/"))

    def _take_back(self, suspects: list[_Suspect], first_bad: int) -> None:
        """Undoes what the failing pass or update, and all after it, did to weights, statistics and gradients."""
        culprit = suspects[first_bad]
        phase = culprit.dispatch.origin.phase
        with_it = [
            each
            for each in suspects[:first_bad]
            if each.dispatch.origin.phase == phase != "forward" and each.backward_pass == culprit.backward_pass
        ]
        undone = [*with_it, *suspects[first_bad:]]
        for suspect in reversed(undone):
            call, buffers, _ = suspect.dispatch
            for i, old in suspect.before.items():
                view = views(call)[i]
                copy(old, out=tensor_over(buffers[view.buffer], view))
        spoiled = {buffer for buffer, number in self.made_in_pass.items() if number >= culprit.backward_pass}
        if phase == "optimizer":  # the same gradients would overflow again
            spoiled.update(buffer for each in undone for buffer in each.dispatch.buffers)
            if not self.steps.begun:
                self.own_update.take_back()
        _drop_gradients(spoiled)


def _drop_gradients(spoiled: set[Buffer]) -> None:
    """Any tensor may have a gradient, not only a network's parameters, and nothing lists those that do."""
    for x in all_of(Tensor) if spoiled else ():
        if x.is_leaf and x.grad is not None and x.grad.storage.buffer in spoiled:
            x.grad = None


def _only_moves(call: Call) -> bool:
    """Whether it can only pass values on. A copy to a narrower type can overflow."""
    if call.function not in ("copy", "where"):
        return False
    result, *arguments = views(call).values()
    return result.dtype is dtypes.float32 or all(view.dtype in (result.dtype, dtypes.bool) for view in arguments)

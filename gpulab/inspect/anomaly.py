"""`detect_anomaly`: finds the first dispatch that makes a NaN or an infinity.

Each dispatch is followed by a small one that flags non-finite results, and its buffers are kept. The flags are read
together, at the last moment that is safe: before an update, a read, or anything that would overwrite the evidence.
"""

from __future__ import annotations

import math
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gpulab import dtypes
from gpulab.autograd import scaling
from gpulab.inspect import observing, rehearsal
from gpulab.inspect.anomaly_report import AnomalyError, make_report, scalar_value
from gpulab.inspect.operands import access, tensor_over, views
from gpulab.inspect.statistics import PHASE, Statistics, describe_all, pieces, sweep
from gpulab.inspect.trail import trail
from gpulab.runtime import device as runtime
from gpulab.runtime import origin
from gpulab.runtime.device import Device
from gpulab.runtime.dispatch import Call, Dispatch
from gpulab.runtime.expressions import Scalar
from gpulab.runtime.memory import Buffer
from gpulab.runtime.plan import Plan
from gpulab.runtime.queue import Execution
from gpulab.tensors.launch import launch
from gpulab.tensors.mapping import copy, fill
from gpulab.tensors.tensor import Tensor, allocate, narrowed
from gpulab.tensors.transfer import download

_SLOTS = 512
_MOST_PENDING = 512  # well under the length at which the stream flushes by itself
_MOST_BYTES = 256 << 20  # of results that are kept only as evidence
_NAN = 1  # as in flags.comp


class _Suspect(NamedTuple):
    dispatch: Dispatch
    step: int
    scaled: bool  # part of a backward pass from a scaled loss
    slots: dict[int, int]  # for the position of each float result, where its flags are
    before: dict[int, Tensor]  # copies of the operands that it changes in place


@contextmanager
def detect_anomaly(infinities: bool = True, start: int = 1) -> Iterator[None]:
    """Inside it, the first dispatch that makes a NaN or an infinity raises `AnomalyError`, forward or backward.

    The error comes before any weight is changed, and its `report` has the step, layer, line, GLSL and the inputs'
    statistics. An infinity that you put in yourself, such as a mask, is no alarm; nor is an overflow of scaled float16
    gradients, which the optimiser skips. With `infinities=False` only NaN counts.

    Watching is slow, since it turns fusion and capture off. With `start`, the optimiser's steps before that one run
    unwatched and at full speed, bit for bit as they would without it.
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
    with runtime.fusion(stream.fuse):  # which puts the switch back afterwards
        try:
            watcher.listen() if start == 1 else observing.attach(device.queue, watcher)
            yield
            with device.lock:
                watcher.settle()
        finally:
            observing.detach(device.queue, watcher)
            stream.listeners = tuple(each for each in stream.listeners if each is not watcher)
            watcher.forget()
    if not watcher.phase and start > 1:
        message = (
            f"detect_anomaly watched nothing: it was to start at step {start:,}, and {watcher.updates:,} were made"
        )
        warnings.warn(message, stacklevel=3)


class _Watcher:
    """Until its first step it is an observer of the queue, which only counts updates. Then it listens to the stream."""

    def __init__(self, device: Device, infinities: bool, start: int) -> None:
        self.device, self.infinities, self.start, self.thread = device, infinities, start, threading.get_ident()
        self.busy = False  # whether the dispatches that arrive are its own
        self.updates = self.backward_passes = self.overflowed_step = 0
        self.updating = self.scaled = False
        self.phase = ""
        self.forget()

    def wants_each_step(self, plan: Plan) -> bool:
        if threading.get_ident() == self.thread and not rehearsal.state.active:
            self.updates += any(step.shader.startswith("optim/") for part in plan.parts for step in part.steps[::-1])
            if self.updates == self.start - 1:
                self.listen()
        return False

    def observe(self, execution: Execution) -> None:
        pass

    def listen(self) -> None:
        observing.detach(self.device.queue, self)
        self.device.stream.fuse = False
        self.device.stream.listeners += (self,)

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
            or rehearsal.state.active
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
        stream, was_updating = self.device.stream, self.updating
        self._follow_steps(dispatch)
        written = {i: view for i, view in views(call).items() if access(call, i) != "input"}
        floats = {i: view for i, view in written.items() if view.dtype.is_floating_point}
        if self.updating:
            must_settle = not was_updating
        else:
            must_settle = self.kept_bytes > _MOST_BYTES or any(buffers[v.buffer].pool.host for v in written.values())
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
            elif i in floats and access(call, i) == "inout":  # it may be written in part; the rest must not be garbage
                fill(tensor_over(buffer, view._replace(offset=0, dims=((buffer.nbytes // view.dtype.itemsize, 1),))), 0)
        stream.pending.append(dispatch)
        if floats and not any(buffers[view.buffer].pool.host for view in floats.values()):
            checked = {} if _only_moves(call) else floats
            slots = {i: self._flag(tensor_over(buffers[view.buffer], view)) for i, view in checked.items()}
            self._keep(_Suspect(dispatch, self._step(), self.scaled and self.phase == "backward", slots, before), fresh)

    def _settle_before_overwriting(self, overwritten: set[Buffer]) -> None:
        """The other suspects are kept, cleared, so that a later trail can still lead through them."""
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

    def _follow_steps(self, dispatch: Dispatch) -> None:
        phase = dispatch.origin.phase
        if phase == "optimizer":
            self.updating |= any(slot.name == "gradients" for slot in dispatch.call.shader.slots)
        elif self.updating:
            self.updates, self.updating, self.scaled = self.updates + 1, False, False
        if phase == "backward":
            self.backward_passes += self.phase != "backward"
            scaler = self.device.residents.get("loss_scale")
            self.scaled |= scaler is not None and scaler.scale.storage.buffer in dispatch.buffers
        self.phase = phase

    def _step(self) -> int:
        """Counted in updates; a loop that has shown no optimiser is counted in backward passes."""
        if self.updates or self.phase == "optimizer":
            return self.updates + 1
        return self.backward_passes + (self.phase != "backward")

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
            call, buffers, place = suspect.dispatch
            for position, slot in suspect.slots.items():
                if not (flags[slot] if self.infinities else flags[slot] & _NAN):
                    continue
                operands = {i: tensor_over(buffers[view.buffer], view) for i, view in views(call).items()}
                inputs = self._inputs(suspect, operands)
                output, *seen = describe_all([operands[position], *inputs.values()])
                if self._is_excused(suspect, position, output, dict(zip(inputs, seen, strict=True))):
                    continue
                earlier = trail([each.dispatch for each in suspects[: number + 1]])
                report = make_report(
                    suspect.dispatch, suspect.step, self.start, inputs, position, operands[position], earlier
                )
                updates = [
                    each for each in suspects[:number] if each.dispatch.origin.phase == place.phase == "optimizer"
                ]
                self._undo([*updates, *suspects[number:]])
                return AnomalyError(report)
        return None

    def _inputs(self, suspect: _Suspect, operands: dict[int, Tensor]) -> dict[int, Tensor]:
        """What the dispatch read, as it was then."""
        call, buffers, _ = suspect.dispatch
        given = views(call)
        faults = self.device.residents.get("fault")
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
        numbers = [scalar_value(operand) for operand in call.operands if isinstance(operand, Scalar)]
        numbers += [value for _, value in call.values if isinstance(value, float)]
        given = (given - {"NaN"}) | {f"{value:+}" for value in numbers if math.isinf(value)}
        if given:  # a mask may change sign on its way, but a loss that it makes infinite is a fault
            return call.function is not None or "+inf" in given or made == {"-inf"}
        # A shader that names -INFINITY stores it on purpose, as the maximum of nothing.
        return made == {"-inf"} and "-INFINITY" in call.shader.text and not call.shader.name.startswith("reduce/")

    def _combines(self, suspect: _Suspect) -> bool:
        """No mask passes through a product or an update."""
        call, _, place = suspect.dispatch
        return place.phase == "optimizer" or call.shader.name.startswith(("matmul/", "conv/"))

    def _undo(self, suspects: list[_Suspect]) -> None:
        """Takes back what they changed in place: weights, running statistics and accumulated gradients."""
        for (call, buffers, _), _, _, _, before in reversed(suspects):
            for i, old in before.items():
                view = views(call)[i]
                copy(old, out=tensor_over(buffers[view.buffer], view))


def _only_moves(call: Call) -> bool:
    """Whether it can only pass values on. A copy to a narrower type can overflow."""
    if call.function not in ("copy", "where"):
        return False
    result, *arguments = views(call).values()
    return result.dtype is dtypes.float32 or all(view.dtype in (result.dtype, dtypes.bool) for view in arguments)

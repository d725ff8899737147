"""`detect_anomaly`: finds the first dispatch that makes a NaN or an infinity.

Each dispatch is followed by a small one that flags non-finite results, and its buffers are kept. The flags are read
together, at the last moment that is safe: before an update, a read, or anything that would overwrite the evidence.
"""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gpulab import dtypes
from gpulab.autograd import scaling
from gpulab.inspect.anomaly_report import AnomalyError, make_report, scalar_value
from gpulab.inspect.statistics import PHASE, Statistics, describe_all, pieces, sweep
from gpulab.runtime import device as runtime
from gpulab.runtime import origin
from gpulab.runtime.device import Device
from gpulab.runtime.dispatch import Call, Dispatch
from gpulab.runtime.expressions import Scalar
from gpulab.runtime.memory import Buffer
from gpulab.runtime.views import POSITIONS, View
from gpulab.tensors.launch import launch
from gpulab.tensors.mapping import copy, fill
from gpulab.tensors.storage import Storage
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
def detect_anomaly(infinities: bool = True) -> Iterator[None]:
    """Inside it, the first dispatch that makes a NaN or an infinity raises `AnomalyError`, forward or backward.

    The error comes before any weight is changed, and its `report` has the step, layer, line, GLSL and the inputs'
    statistics. An infinity that you put in yourself, such as a mask, is no alarm; nor is an overflow of scaled float16
    gradients, which the optimiser skips. With `infinities=False` only NaN counts. Fusion and capture are off inside.
    """
    device = runtime.current()
    stream = device.stream
    stream.refuse_in_capture("detect_anomaly")
    if any(isinstance(each, _Watcher) and each.thread == threading.get_ident() for each in stream.listeners):
        yield
        return
    watcher = _Watcher(device, infinities)
    with runtime.fusion(False):
        stream.listeners += (watcher,)
        try:
            yield
            with device.lock:
                watcher.settle()
        finally:
            stream.listeners = tuple(each for each in stream.listeners if each is not watcher)
            watcher.forget()


class _Watcher:
    def __init__(self, device: Device, infinities: bool) -> None:
        self.device, self.infinities, self.thread = device, infinities, threading.get_ident()
        self.busy = False  # whether the dispatches that arrive are its own
        self.updates = self.backward_passes = self.overflowed_step = 0
        self.updating = self.scaled = False
        self.phase = ""
        self.forget()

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
        if dispatch.origin.phase == PHASE or threading.get_ident() != self.thread or unwinding:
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
        written = {i: view for i, view in _views(call).items() if _access(call, i) != "input"}
        floats = {i: view for i, view in written.items() if view.dtype.is_floating_point}
        if self.updating:
            must_settle = not was_updating
        else:
            must_settle = self.kept_bytes > _MOST_BYTES or any(buffers[v.buffer].pool.host for v in written.values())
            must_settle |= any(buffers[view.buffer] in self.evidence for view in floats.values())
        if must_settle or len(stream.pending) > _MOST_PENDING or self.used_slots + len(floats) > _SLOTS:
            self.settle()
        if not floats or _only_moves(call):
            stream.pending.append(dispatch)
            return

        before, reads = {}, {buffers[view.buffer] for view in call.read()}
        for i, view in written.items():
            buffer = buffers[view.buffer]
            if _access(call, i) == "inout" or (buffer in reads and buffer not in fresh):
                if buffer in fresh and i in floats:  # it may be written only in part, and the rest must not be garbage
                    whole = view._replace(offset=0, dims=((buffer.nbytes // view.dtype.itemsize, 1),))
                    fill(self._tensor(buffer, whole), 0)
                elif buffer not in fresh and (i in floats or self.updating):
                    before[i] = copy(self._tensor(buffer, view))
        stream.pending.append(dispatch)
        slots = {i: self._flag(self._tensor(buffers[view.buffer], view)) for i, view in floats.items()}
        self.suspects.append(_Suspect(dispatch, self._step(), self.scaled and self.phase == "backward", slots, before))
        self.evidence.update(buffers)
        self.kept_bytes += sum(buffer.nbytes for buffer in fresh) + sum(x.nbytes for x in before.values())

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

    def _tensor(self, buffer: Buffer, view: View) -> Tensor:
        shape, strides = zip(*view.dims, strict=True) if view.dims else ((), ())
        return Tensor(Storage(self.device, buffer, 0, buffer.nbytes), view.dtype, shape, strides, view.offset)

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
        for suspect in suspects:
            call, buffers, place = suspect.dispatch
            for position, slot in suspect.slots.items():
                if not (flags[slot] if self.infinities else flags[slot] & _NAN):
                    continue
                operands = {i: self._tensor(buffers[view.buffer], view) for i, view in _views(call).items()}
                inputs = self._inputs(suspect, operands)
                output, *seen = describe_all([operands[position], *inputs.values()])
                if self._is_excused(suspect, position, output, dict(zip(inputs, seen, strict=True))):
                    continue
                report = make_report(suspect.dispatch, suspect.step, inputs, position, operands[position])
                if place.phase == "optimizer":
                    self._undo_updates(suspects)
                return AnomalyError(report)
        return None

    def _inputs(self, suspect: _Suspect, operands: dict[int, Tensor]) -> dict[int, Tensor]:
        """What the dispatch read, as it was then."""
        call, buffers, _ = suspect.dispatch
        views = _views(call)
        faults = self.device.residents.get("fault")
        old = {(buffers[views[i].buffer], *views[i][1:]): x for i, x in suspect.before.items()}
        return {
            i: old.get((buffers[view.buffer], *view[1:]), operands[i])
            for i, view in views.items()
            if _access(call, i) == "input" or (_access(call, i) == "inout" and i in suspect.before)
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
            if scaling.loss_scale().scale.item() > scaling._SMALLEST:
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

    def _undo_updates(self, suspects: list[_Suspect]) -> None:
        for (call, buffers, place), _, _, _, before in reversed(suspects):
            for i, old in before.items() if place.phase == "optimizer" else ():
                view = _views(call)[i]
                copy(old, out=self._tensor(buffers[view.buffer], view))


def _views(call: Call) -> dict[int, View]:
    return {i: view for i, view in enumerate(call.operands) if isinstance(view, View) and view.buffer != POSITIONS}


def _access(call: Call, position: int) -> str:
    """As the slot declares, except that only a glued output is sure to be written in full."""
    if position >= len(call.shader.slots):
        return "input"
    slot = call.shader.slots[position]
    whole = call.shader.glued and "raw" not in slot.qualifiers
    return "inout" if slot.access == "output" and not whole else slot.access


def _only_moves(call: Call) -> bool:
    """Whether it can only pass values on. A copy to a narrower type can overflow."""
    if call.function not in ("copy", "where"):
        return False
    result, *arguments = _views(call).values()
    return result.dtype is dtypes.float32 or all(view.dtype in (result.dtype, dtypes.bool) for view in arguments)

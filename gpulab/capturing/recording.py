"""One recording of a function, and its replay on new arguments."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from gpulab.capturing import trees
from gpulab.errors import CaptureError
from gpulab.runtime.device import Device
from gpulab.runtime.memory import ALIGNMENT, Buffer
from gpulab.runtime.plan import describe
from gpulab.runtime.queue import IN_FLIGHT, Submission
from gpulab.runtime.stream import Trace
from gpulab.tensors.mapping import copy, layout_of
from gpulab.tensors.storage import Storage
from gpulab.tensors.tensor import Tensor, allocate, contiguous_strides
from gpulab.tensors.transfer import host_array

_OWN_SCRATCH_BYTES = 64 << 20  # more than this is borrowed for each replay, so that recordings can share it


class _Lane:
    """The host memory for one replay in flight."""

    def __init__(self, feeds: list[Tensor]) -> None:
        self.staged = [allocate(x.shape, x.dtype, host=True) for x in feeds]
        self.arrays = [host_array(x) for x in self.staged]
        self.buffers = [x.storage.buffer for x in self.staged]
        self.last: Submission | None = None


class Recording:
    """Runs `function(stand_ins)` with its dispatches held back, and plans them.

    The stand-ins take the place of the tensor arguments. Each replay binds the real arguments, new outputs and a lane
    of host memory in their places. Every other buffer stays where it is.
    """

    def __init__(self, device: Device, function: Callable[[list[Tensor]], Any], inputs: list[Tensor], trace: Trace):
        self.device, self.replays = device, 0
        stream = device.stream
        stream.flush()
        stand_ins = [allocate(x.shape, x.dtype) for x in inputs]
        try:
            with stream.tracing(trace):
                self.results: list[Any] = []
                self.structure = trees.flatten(function(stand_ins), self.results)
                # Copies, so that each replay can have outputs of its own. Fusion removes most of them.
                outputs = [copy(x, name="result") for x in self.results if isinstance(x, Tensor)]
            self.results = [Tensor if isinstance(x, Tensor) else x for x in self.results]
            stream.flush()
            self._plan(trace, stand_ins, outputs)
            if not self.can_take(inputs):
                raise CaptureError(
                    "capture: an argument shares memory with another tensor that the function uses, and one of them "
                    "is changed in place; pass a clone(), or do not pass it as an argument"
                )
        except BaseException:
            for call, buffers, _ in trace.dispatches:
                for view in call.written():
                    if buffers[view.buffer].address is None:
                        buffers[view.buffer].error = "the capture that made it failed"
            raise

    def _plan(self, trace: Trace, stand_ins: list[Tensor], outputs: list[Tensor]) -> None:
        signature, buffers = describe(trace.dispatches, self.device.stream.fuse, specialise=True)
        self.plan = plan = self.device.stream.plan(signature)
        self.origins = [dispatch.origin for dispatch in trace.dispatches]
        self.actions = [(action, staged is not None) for action, staged in trace.actions]
        feeds = [staged for _, staged in trace.actions if staged is not None]
        self.lanes = deque(_Lane(feeds) for _ in range(IN_FLIGHT if feeds else 1))
        self.first_feeds = feeds
        self.gradients = [(x, x._grad) for x in trace.gradients.values()]
        self.output_layouts = [(x.nbytes, x.dtype, x.shape, contiguous_strides(x.shape)) for x in outputs]

        block_of = {buffers[number]: block for block, number in enumerate(plan.external)}
        written = {buffers[number] for number in plan.written}
        self.writes_input = [x.storage.buffer in written for x in stand_ins]
        self.input_blocks, self.output_blocks, self.feed_blocks = (
            [block_of.pop(x.storage.buffer, None) for x in tensors] for tensors in (stand_ins, outputs, feeds)
        )
        # A stand-in that the function kept must hold the argument's values afterwards.
        stand_in_buffers = [x.storage.buffer for x in stand_ins]
        stand_ins.clear()
        self.kept_inputs = [(i, buffer) for i, buffer in enumerate(stand_in_buffers) if buffer.holders]

        self.fixed = set(block_of)
        self.written = self.fixed & written
        self.state = [buffer for buffer in block_of if buffer.address and not buffer.pool.host]
        # New state, such as a hand-written optimiser's, was initialised in the trace. A replay would do that again.
        self.made_state = any(buffer.address is None for buffer in block_of)
        self.borrows_scratch = sum(plan.scratch_bytes) > _OWN_SCRATCH_BYTES
        self.scratch = [] if self.borrows_scratch else self._new_scratch()
        self.addresses: list[Any] = [None] * len(plan.external) + [buffer.allocate() for buffer in self.scratch]
        for buffer, block in block_of.items():
            self.addresses[block], buffer.replayed = buffer.allocate(), True
        self.guards = list(trace.guards.values())
        self.revision = self.device.revision

    def _new_scratch(self) -> list[Buffer]:
        return [Buffer(self.device.pool, nbytes) for nbytes in self.plan.scratch_bytes]

    def is_obsolete(self) -> bool:
        """Whether it can never be right again: a tensor that it uses is gone, or the network was rebuilt."""
        for buffer in self.state:
            if not buffer.holders:
                return True
        return self.revision != self.device.revision

    def applies(self) -> bool:
        for read, expected in self.guards:  # noqa: SIM110  (a plain loop is quicker, and this runs on every step)
            if read() != expected:
                return False
        return True

    def can_take(self, inputs: list[Tensor]) -> bool:
        """The barriers were placed for arguments that share no memory with anything written."""
        for x, is_written in zip(inputs, self.writes_input, strict=True):
            buffer = x.storage.buffer
            if buffer in self.written:
                return False
            if is_written and (buffer in self.fixed or sum(other.storage.buffer is buffer for other in inputs) > 1):
                return False
        return True

    def replay(self, inputs: list[Tensor]) -> Any:
        device, addresses = self.device, self.addresses.copy()
        bound = [x if _binds_directly(x) else copy(x) for x in inputs]
        for i, buffer in self.kept_inputs:
            x = inputs[i]
            copy(x, out=Tensor(Storage(device, buffer, 0, x.nbytes), x.dtype, x.shape, contiguous_strides(x.shape)))
        if device.stream.pending:
            device.stream.flush()
        for x, block in zip(bound, self.input_blocks, strict=True):
            if block is not None:
                slab, start = x.storage.usable_buffer(device).allocate()
                addresses[block] = slab, start + x.storage.start + x.offset * x.dtype.itemsize

        lane = self.lanes[0]
        if lane.last is not None and lane.buffers:
            device.queue.wait(lane.last)
        device.queue.make_room()
        outputs = []
        for (nbytes, *layout), block in zip(self.output_layouts, self.output_blocks, strict=True):
            buffer = Buffer(device.pool, nbytes)
            outputs.append(Tensor(Storage(device, buffer, 0, nbytes), *layout))  # type: ignore[arg-type]
            if block is not None:
                addresses[block] = buffer.allocate()
        borrowed = self._new_scratch() if self.borrows_scratch else []
        addresses += [buffer.allocate() for buffer in borrowed]

        self._fill_lane(lane)
        for buffer, block in zip(lane.buffers, self.feed_blocks, strict=True):
            if block is not None:
                addresses[block] = buffer.address
        lane.last = device.queue.submit(self.plan, addresses, self.origins, lane.buffers)
        self.lanes.rotate(-1)
        self.replays += 1

        for buffer in self.written:
            buffer.replays += 1
        for tensor, gradient in self.gradients:
            tensor._grad = gradient
        if True in self.writes_input:
            self._write_back(inputs, bound)
        fresh = iter(outputs)
        return trees.rebuild(self.structure, (next(fresh) if x is Tensor else x for x in self.results))

    def _fill_lane(self, lane: _Lane) -> None:
        """Repeats the function's Python actions, which the trace itself has done for the first replay."""
        arrays = iter(lane.arrays)
        if self.replays:
            for action, feeds in self.actions:
                action(next(arrays)) if feeds else action()
        else:
            for array, staged in zip(arrays, self.first_feeds, strict=True):
                array[...] = host_array(staged)
            self.first_feeds = []

    def _write_back(self, inputs: list[Tensor], bound: list[Tensor]) -> None:
        for x, used, is_written in zip(inputs, bound, self.writes_input, strict=True):
            if is_written:
                x.storage.changes += 1
                if used is not x:
                    copy(used, out=x)


def _binds_directly(x: Tensor) -> bool:
    return layout_of(x)[1] * x.dtype.itemsize % ALIGNMENT == 0 and x.is_contiguous()

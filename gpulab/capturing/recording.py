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
from gpulab.runtime.queue import IN_FLIGHT, LONG_IN_FLIGHT, Submission
from gpulab.runtime.stream import Trace
from gpulab.tensors.mapping import copy
from gpulab.tensors.storage import Storage
from gpulab.tensors.tensor import Tensor, allocate, contiguous_strides
from gpulab.tensors.transfer import host_array

_SMALL_FEED_BYTES = 1 << 20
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
                outputs = self._take_outputs()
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

    def _take_outputs(self) -> list[Tensor]:
        """The results, each in a buffer that nothing else holds, so that every replay can have a new one instead."""
        whole = [x if _fills_new_buffer(x) else copy(x, name="result") for x in self.results if isinstance(x, Tensor)]
        layouts = [(x.storage.buffer, x.dtype, x.shape) for x in whole]
        self.results = [Tensor if isinstance(x, Tensor) else x for x in self.results]
        whole.clear()
        outputs = []
        for buffer, dtype, shape in layouts:
            x = Tensor(Storage(self.device, buffer, 0, buffer.nbytes), dtype, shape, contiguous_strides(shape))
            outputs.append(x if buffer.holders == 1 else copy(x, name="result"))
        return outputs

    def _plan(self, trace: Trace, stand_ins: list[Tensor], outputs: list[Tensor]) -> None:
        signature, buffers = describe(trace.dispatches, self.device.stream.fuse, specialise=True)
        self.plan = plan = self.device.stream.plan(signature)
        self.origins = [dispatch.origin for dispatch in trace.dispatches]
        self.actions = [(action, staged is not None) for action, staged in trace.actions]
        feeds = [staged for _, staged in trace.actions if staged is not None]
        lanes = IN_FLIGHT if sum(x.nbytes for x in feeds) <= _SMALL_FEED_BYTES else LONG_IN_FLIGHT
        self.lanes = deque(_Lane(feeds) for _ in range(lanes if feeds else 1))
        self.first_feeds = feeds
        self.gradients = [(x, x._grad) for x in trace.gradients.values()]

        block_of = {buffers[number]: block for block, number in enumerate(plan.external)}
        written = {buffers[number] for number in plan.written}
        self.written_inputs = [i for i, x in enumerate(stand_ins) if x.storage.buffer in written]

        def take_blocks(tensors: list[Tensor]) -> list[tuple[int, int]]:
            """The positions of those that the plan uses, and their blocks."""
            return [(i, block_of.pop(x.storage.buffer)) for i, x in enumerate(tensors) if x.storage.buffer in block_of]

        self.input_blocks = [(i, block, stand_ins[i].strides) for i, block in take_blocks(stand_ins)]
        self.feed_blocks = take_blocks(feeds)
        places = [i for i, result in enumerate(self.results) if result is Tensor]
        self.output_blocks = [
            (i, block_of.pop(x.storage.buffer, None), x.nbytes, (x.dtype, x.shape, x.strides))
            for i, x in zip(places, outputs, strict=True)
        ]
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
        for x in inputs:
            if x.storage.buffer in self.written:
                return False
        for i in self.written_inputs:
            buffer = inputs[i].storage.buffer
            if buffer in self.fixed or sum(other.storage.buffer is buffer for other in inputs) > 1:
                return False
        return True

    def replay(self, inputs: list[Tensor]) -> Any:
        """A small step takes no longer than this function, so it keeps to plain loops over what `_plan` laid out."""
        device, addresses, bound = self.device, self.addresses.copy(), inputs.copy()
        for i, buffer in self.kept_inputs:
            x = inputs[i]
            copy(x, out=Tensor(Storage(device, buffer, 0, x.nbytes), x.dtype, x.shape, contiguous_strides(x.shape)))
        for i, _, strides in self.input_blocks:
            x = inputs[i]
            if _start(x) % ALIGNMENT or not (x.strides == strides or x.is_contiguous()):
                bound[i] = copy(x)
        if device.stream.pending:
            device.stream.flush()
        for i, block, _ in self.input_blocks:
            buffer = bound[i].storage.usable_buffer(device)
            slab, start = buffer.address or buffer.allocate()
            addresses[block] = slab, start + _start(bound[i])

        lane = self.lanes[0]
        if lane.last is not None and lane.buffers and not lane.last.done:
            device.queue.wait(lane.last)
        device.queue.make_room()
        results = self.results.copy()
        for i, place, nbytes, layout in self.output_blocks:
            buffer = Buffer(device.pool, nbytes)
            results[i] = Tensor(Storage(device, buffer, 0, nbytes), *layout)
            if place is not None:
                addresses[place] = buffer.allocate()
        if self.borrows_scratch:
            borrowed = self._new_scratch()
            addresses += [buffer.allocate() for buffer in borrowed]

        self._fill_lane(lane)
        for i, block in self.feed_blocks:
            addresses[block] = lane.buffers[i].address
        lane.last = device.queue.submit(self.plan, addresses, self.origins, lane.buffers)
        self.lanes.rotate(-1)
        self.replays += 1

        for buffer in self.written:
            buffer.replays += 1
        for tensor, gradient in self.gradients:
            tensor._grad = gradient
        for i in self.written_inputs:
            inputs[i].storage.changes += 1
            if bound[i] is not inputs[i]:
                copy(bound[i], out=inputs[i])
        return results[0] if self.structure is None else trees.rebuild(self.structure, iter(results))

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


def _fills_new_buffer(x: Tensor) -> bool:
    buffer = x.storage.usable_buffer(x.storage.device)
    return buffer.address is None and x.nbytes == buffer.nbytes and x.is_contiguous()


def _start(x: Tensor) -> int:
    return x.storage.start + x.offset * x.dtype.itemsize

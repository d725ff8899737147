"""One recording of a function, and its replay on new arguments."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from typing import Any

from gpulab.capturing import trees
from gpulab.capturing.guards import Guards
from gpulab.capturing.half_weights import keep_half_weights
from gpulab.capturing.slots import Left, Taken, numbered
from gpulab.capturing.tracing import TracedCall, refuse_backward
from gpulab.runtime.compiler.plan import describe
from gpulab.runtime.memory.pool import ALIGNMENT, Buffer
from gpulab.runtime.vulkan.queue import IN_FLIGHT, LONG_IN_FLIGHT, Submission
from gpulab.tensors.mapping import copy
from gpulab.tensors.storage import Storage
from gpulab.tensors.tensor import Tensor, allocate
from gpulab.tensors.transfer import host_array

_SMALL_FEED_BYTES, _FEW_STEPS = 1 << 20, 1024  # each lane has host memory and a recorded program of its own
_OWN_SCRATCH_BYTES = 64 << 20  # more than this is borrowed for each replay, so that recordings can share it


class _Lane:
    """The host memory for one replay in flight."""

    def __init__(self, feeds: list[Tensor]) -> None:
        self.staged = [allocate(x.shape, x.dtype, host=True) for x in feeds]
        self.arrays = [host_array(x) for x in self.staged]
        self.buffers = [x.storage.buffer for x in self.staged]
        self.last: Submission | None = None


class Recording:
    """The plan of a traced call.

    Each replay binds the real arguments, the tensors in the slots, new outputs and a lane of host memory in the places
    that they had in the trace. Every other buffer stays where it is.
    """

    def __init__(self, call: TracedCall) -> None:
        self.device = device = call.device
        self.replays, trace = 0, call.trace
        call.take_outputs()
        (taken_buffers, taken), (left_buffers, left) = numbered(call.state.taken), numbered(call.state.left)
        dispatches, self.half_weights = (
            keep_half_weights(trace.dispatches, taken_buffers) if device.stream.fuse else (trace.dispatches, [])
        )
        device.stream.flush()
        self.structure, self.results = call.structure, call.results
        self.with_history = [i for i, wanted in enumerate(call.with_history) if wanted]
        signature, buffers = describe(dispatches, device.stream.fuse, specialise=True)
        self.plan = plan = device.stream.plan(signature)
        self.origins = [dispatch.origin for dispatch in dispatches]
        self.actions = [(action, staged is not None) for action, staged in trace.actions]
        feeds = [staged for _, staged in trace.actions if staged is not None]
        is_small = (
            sum(x.nbytes for x in feeds) <= _SMALL_FEED_BYTES and sum(len(p.steps) for p in plan.parts) <= _FEW_STEPS
        )
        lanes = IN_FLIGHT if is_small else LONG_IN_FLIGHT
        self.lanes = deque(_Lane(feeds) for _ in range(lanes if feeds else 1))
        self.first_feeds = feeds

        block_of = {buffers[number]: block for block, number in enumerate(plan.external)}
        written = {buffers[number] for number in plan.written}

        def take_blocks(own: list[Buffer]) -> list[tuple[int, int]]:
            """The positions of those that the plan uses, and their blocks."""
            return [(i, block_of.pop(buffer)) for i, buffer in enumerate(own) if buffer in block_of]

        stand_ins = [x.storage.buffer for x in call.stand_ins]
        self.written_inputs = [i for i, buffer in enumerate(stand_ins) if buffer in written]
        self.input_blocks = [(i, block, call.stand_ins[i].strides) for i, block in take_blocks(stand_ins)]
        self.feed_blocks = take_blocks([x.storage.buffer for x in feeds])
        places = [i for i, result in enumerate(self.results) if result is Tensor]
        self.output_blocks = [
            (i, block_of.pop(x.storage.buffer, None), x.nbytes, (x.dtype, x.shape, x.strides))
            for i, x in zip(places, call.outputs, strict=True)
        ]
        self.taken, self.left = Taken(taken), Left(device, left, [buffer.nbytes for buffer in left_buffers])
        self.taken_blocks, self.left_blocks = take_blocks(taken_buffers), take_blocks(left_buffers)
        self.written_taken = [i for i, buffer in enumerate(taken_buffers) if buffer in written]

        self.fixed = set(block_of)
        self.written = self.fixed & written
        self.state = [buffer for buffer in block_of if buffer.address and not buffer.pool.host]
        self.borrows_scratch = sum(plan.scratch_bytes) > _OWN_SCRATCH_BYTES
        self.scratch = [] if self.borrows_scratch else self._new_scratch()
        self.addresses: list[Any] = [None] * len(plan.external) + [buffer.allocate() for buffer in self.scratch]
        for buffer, block in block_of.items():
            self.addresses[block], buffer.replayed = buffer.allocate(), True
        self.guards, self.revision = call.state.guards(), device.revision
        # The guards hold the attributes of the objects that the step used, and must not outlast one of those.
        forget = functools.partial(_forget_guards, weakref.ref(self))
        alive = (reference() for reference in call.observer.snapshot.instances.values())
        self._owners = [weakref.ref(instance, forget) for instance in alive if instance is not None]

    def _new_scratch(self) -> list[Buffer]:
        return [Buffer(self.device.pool, nbytes) for nbytes in self.plan.scratch_bytes]

    def is_obsolete(self) -> bool:
        """Whether it can never be right again: something that it uses is gone, or the network was rebuilt."""
        for buffer in self.state:
            if not buffer.holders:
                return True
        return self.revision != self.device.revision or self.guards.replaced

    def match(self) -> list[Buffer] | str:
        """The buffers in the slots that it reads if it can be replayed now, or else the name of what has changed."""
        if changed := self.guards.changed():
            return changed
        if self.is_obsolete():
            return "a tensor or a layer"
        if not self.taken.slots:
            return []
        found = self.taken.present_buffers(self.device)
        return found if isinstance(found, str) or self.fixed.isdisjoint(found) else self.taken.slots[0].slot.label

    def can_take(self, inputs: list[Tensor], taken: list[Buffer]) -> bool:
        """The barriers were placed for arguments that share no memory with anything written."""
        for x in inputs:
            if x.storage.buffer in self.written:
                return False
        for i in self.written_taken:
            if any(x.storage.buffer is taken[i] for x in inputs):
                return False
        for i in self.written_inputs:
            buffer = inputs[i].storage.buffer
            if buffer in self.fixed or buffer in taken or sum(other.storage.buffer is buffer for other in inputs) > 1:
                return False
        return True

    def replay(self, inputs: list[Tensor], taken: list[Buffer]) -> Any:
        """A small step takes no longer than this function, so it keeps to plain loops over what was laid out above."""
        device, addresses, bound = self.device, self.addresses.copy(), inputs.copy()
        for i, _, strides in self.input_blocks:
            x = inputs[i]
            if _start(x) % ALIGNMENT or not (x.strides == strides or x.is_contiguous()):
                bound[i] = copy(x)
        if device.stream.pending:
            device.stream.flush()
        for half in self.half_weights:
            half.refresh()
        for i, block, _ in self.input_blocks:
            buffer = bound[i].storage.usable_buffer(device)
            slab, start = buffer.address or buffer.allocate()
            addresses[block] = slab, start + _start(bound[i])
        for i, block in self.taken_blocks:
            addresses[block] = taken[i].allocate()

        lane = self.lanes[0]
        if lane.last is not None and lane.buffers and not lane.last.done:
            device.queue.wait(lane.last)
        device.queue.make_room()
        left = self.left.prepare(taken)
        for i, block in self.left_blocks:
            addresses[block] = left[i].address or left[i].allocate()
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
        for buffer in self.written:  # first, since an interrupt lets the submission finish
            buffer.writes += 1
        for i in self.written_taken:
            taken[i].writes += 1
        for i in self.written_inputs:
            bound[i].storage.buffer.writes += 1
        lane.last = device.queue.submit(self.plan, addresses, self.origins, lane.buffers)
        for half in self.half_weights:
            half.current_at += 1  # that write kept it current
        self.lanes.rotate(-1)
        self.replays += 1

        for buffer in self.written:
            buffer.replays += 1
        for i in self.written_taken:
            taken[i].replays += 1
        self.left.fill(left)
        for i in self.written_inputs:
            inputs[i].storage.changes += 1
            if bound[i] is not inputs[i]:
                copy(bound[i], out=inputs[i])
        for i in self.with_history:
            refuse_backward(results[i])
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


def _forget_guards(reference: weakref.ref[Recording], dead: object) -> None:
    if (recording := reference()) is not None:
        recording.guards, recording.revision = Guards([], [], []), -1


def _start(x: Tensor) -> int:
    return x.storage.start + x.offset * x.dtype.itemsize

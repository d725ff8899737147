"""Runs a step's Python once with its dispatches held back, and finds out whether they can be replayed."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

from gpulab.capturing import slots, trees
from gpulab.capturing.arguments import Substitution, is_input
from gpulab.capturing.guards import is_plain
from gpulab.capturing.observer import Observer
from gpulab.capturing.state import StepState
from gpulab.errors import CaptureError, type_name
from gpulab.graph import Node
from gpulab.runtime.device import Device
from gpulab.runtime.memory.pool import Buffer
from gpulab.runtime.stream import Trace
from gpulab.tensors.mapping import copy
from gpulab.tensors.storage import Storage
from gpulab.tensors.tensor import Tensor, allocate, contiguous_strides


class TracedCall:
    """One run of a function on stand-ins for its tensor arguments.

    If `trouble` is None afterwards, a Recording can be made of it. Otherwise the dispatches have gone to the device
    as a plain call's do. Either way the function's Python has run exactly once.
    """

    def __init__(self, device: Device, inputs: list[Tensor], optional: bool) -> None:
        self.device, self.inputs = device, inputs
        self.stand_ins = [allocate(x.shape, x.dtype) for x in inputs]
        self.observer = Observer()
        self.trace = Trace(observer=self.observer, give_up=self._run_plainly if optional else None)
        self.state = StepState()
        self.outputs: list[Tensor] = []
        self.trouble: str | None = None

    def run(self, function: Callable[..., Any], arguments: Any, leaves: list[Any]) -> None:
        stream, given = self.device.stream, iter(self.stand_ins)
        stream.flush()
        substituted = Substitution(arguments, [next(given) if is_input(leaf) else leaf for leaf in leaves])
        self.results: list[Any] = []
        try:
            with stream.tracing(self.trace):
                result = self.observer.run(function, *substituted.arguments)
        except CaptureError:
            self._discard()
            raise
        except BaseException:
            self._finish_plainly()
            raise
        finally:
            if substituted.write_back():
                self.trace.trouble = self.trace.trouble or "it changes a container that it was given"
        self.structure = trees.flatten(result, self.results)
        del result, substituted
        self.trouble = self._check_aliases() or self.trace.trouble or self.observer.trouble or self._judge()
        if self.trouble:
            self._finish_plainly()

    def plain_result(self) -> Any:
        return trees.rebuild(self.structure, iter(self.results))

    def _judge(self) -> str | None:
        if others := [type_name(leaf) for leaf in self.results if not (isinstance(leaf, Tensor) or is_plain(leaf))]:
            return f"it returns a {others[0]}"
        self.device.stream.flush()  # state that gpulab has set up beside the trace
        if trouble := _despite_garbage(self._sort_state):
            return trouble
        self.with_history = [isinstance(x, Tensor) and slots.leads_to_gradients(x) for x in self.results]
        self.results = list(map(_cut_off, self.results, self.with_history))
        self.trace.gradients.clear()
        self.trace.moved.clear()
        self.observer.snapshot.forget()
        return _despite_garbage(self._find_kept_tensor)

    def _sort_state(self) -> str | None:
        self.state = StepState()  # the last one holds what the snapshot is about to count
        self.state = StepState.of(self.trace, self.observer.snapshot.survivors())
        stand_ins = {x.storage.buffer for x in self.stand_ins}
        for each in self.state.left:
            if any(leaf and leaf[0] in stand_ins for leaf in each.leaves):
                return f"it keeps an argument, in `{each.slot.label}`"
        return self.state.trouble

    def _find_kept_tensor(self) -> str | None:
        """Something may hold a new buffer that is no result and in no slot. A replay would overwrite it."""
        known = {x.storage.buffer for x in (*self.stand_ins, *self.results) if isinstance(x, Tensor)}
        known |= {leaf[0] for each in self.state.left for leaf in each.leaves if leaf}
        buffers = (buffer for dispatch in self.trace.dispatches for buffer in dispatch.buffers)
        for buffer in buffers:
            if buffer.holders and buffer.address is None and buffer not in known:
                place = f", made at {buffer.origin.file}:{buffer.origin.line}" if buffer.origin else ""
                return f"it keeps a new tensor{place}"
        return None

    def take_outputs(self) -> None:
        """Puts each result in a buffer that nothing else holds, so that every replay can have a new one instead."""
        with self.device.stream.tracing(self.trace):
            tensors = (x for x in self.results if isinstance(x, Tensor))
            whole = [x if _fills_new_buffer(x) else copy(x, name="result") for x in tensors]
            layouts = [(x.storage.buffer, x.dtype, x.shape) for x in whole]
            self.results = [Tensor if isinstance(x, Tensor) else x for x in self.results]
            whole.clear()
            for buffer, dtype, shape in layouts:
                x = Tensor(Storage(self.device, buffer, 0, buffer.nbytes), dtype, shape, contiguous_strides(shape))
                self.outputs.append(x if buffer.holders == 1 else copy(x, name="result"))

    def _check_aliases(self) -> str | None:
        """The trace took each argument for memory of its own. That is wrong if another name writes there."""
        used, written = {b for dispatch in self.trace.dispatches for b in dispatch.buffers}, self._written_buffers()
        given = [x.storage.buffer for x in self.inputs]
        for buffer, stand_in in zip(given, self.stand_ins, strict=True):
            if buffer in written or (stand_in.storage.changes and (buffer in used or given.count(buffer) > 1)):
                trouble = "an argument shares memory with another tensor that it uses, and one is changed in place"
                if self.trace.give_up is None:
                    self._discard()
                    raise CaptureError(f"capture: {trouble}; pass a clone(), or do not pass it as an argument")
                return trouble
        return None

    def _written_buffers(self) -> set[Buffer]:
        return {buffers[view.buffer] for call, buffers, _ in self.trace.dispatches for view in call.written()}

    def _run_plainly(self) -> None:
        """Sends what was held back to the device, where the rest of the function's work will follow it."""
        stream = self.device.stream
        self.observer.stop()
        with stream.tracing(None):
            for x, stand_in in zip(self.inputs, self.stand_ins, strict=True):
                copy(x, out=stand_in)
                stand_in.storage.changes -= 1  # it has had these values all along
        stream.release(self.trace)

    def _finish_plainly(self) -> None:
        self.observer.snapshot.forget()
        self.state = StepState()
        if not self.trace.released:
            self._run_plainly()
        for x, stand_in in zip(self.inputs, self.stand_ins, strict=True):
            if stand_in.storage.changes:
                copy(stand_in, out=x)

    def _discard(self) -> None:
        for buffer in self._written_buffers():
            if buffer.address is None:
                buffer.error = "the capture that made it failed"


def _despite_garbage(find: Callable[[], str | None]) -> str | None:
    """What a step has dropped may still hang in a cycle. Collecting is slow, so it waits for a suspicion."""
    trouble = find()
    return find() if trouble and gc.collect() else trouble


def _cut_off(leaf: Any, has_history: bool) -> Any:
    """A result without its autograd graph, which holds the step's intermediate values."""
    leaf = leaf.detach() if isinstance(leaf, Tensor) else leaf
    if has_history:
        refuse_backward(leaf)
    return leaf


def refuse_backward(x: Tensor) -> None:
    """Gives a result a backward that raises. With none at all, a loss would silently lose this part of its gradient."""
    x.node, x._requires_grad = Node("capture", [], _no_way_back, 1), True


def _no_way_back(*gradients: Tensor) -> None:
    raise CaptureError(
        "backward: cannot go back through the result of a captured function. Call backward() inside it, or, if no "
        "gradient is wanted there, run it under gl.no_grad()"
    )


def _fills_new_buffer(x: Tensor) -> bool:
    buffer = x.storage.usable_buffer(x.storage.device)
    return buffer.address is None and x.nbytes == buffer.nbytes and x.is_contiguous()

"""Follows an update that the user wrote, with or without an `Optimizer`, so that it is counted and can be taken back.

It is many dispatches, and the first weights have changed by the time that a later one meets its NaN.
"""

from __future__ import annotations

import weakref

from gpulab.graph import Node
from gpulab.inspect.anomaly.step_count import StepCount
from gpulab.ops.elementwise.inplace import set_data
from gpulab.runtime.compiler.dispatch import Dispatch
from gpulab.runtime.memory.pool import Buffer
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor


class OwnUpdate:
    """The work outside any network that changes the weights of the last backward pass, or computes from gradients."""

    def __init__(self) -> None:
        self.steps = StepCount()
        self._from_gradients: weakref.WeakSet[Buffer] = weakref.WeakSet()  # they, and state such as a momentum
        self.clear()

    def clear(self) -> None:
        self.weights: dict[Tensor, Tensor] = {}  # each with its memory, since its `.data` may be assigned
        self.has_changed_weights = self._is_after_backward = False
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def before_backward(self, node: Node) -> None:
        if self._is_after_backward:
            self.clear()
        self.weights |= {edge[0]: edge[0].detach() for edge in node.edges if edge and isinstance(edge[0], Tensor)}

    def includes(self, dispatch: Dispatch, is_in_network: bool) -> bool:
        """It is asked about every dispatch, in order."""
        call, buffers, origin = dispatch
        written = {buffers[view.buffer] for view in call.written()}
        if origin.phase == "backward":
            self._from_gradients |= written
            return False
        self._is_after_backward = True
        if not self.has_changed_weights:
            self._count([x for x, old in self.weights.items() if x.storage is not old.storage])
        if is_in_network:
            return False
        held = {x.storage.buffer: x for x in self.weights}
        self._count(changed := [held[buffer] for buffer in written if buffer in held])
        read = (buffers[view.buffer] for view in call.read())
        if changed or origin.phase == "optimizer" or any(b in self._from_gradients and b not in held for b in read):
            self._from_gradients |= written.difference(held)
            return True
        return False

    def _count(self, changed: list[Tensor]) -> None:
        if changed and not self.has_changed_weights:
            self.has_changed_weights = True
            self.steps.update(id(changed[0]), 0)

    def keep(self, target: Tensor, old: Tensor) -> None:
        self._overwritten.append((target, old))

    def take_back(self) -> None:
        for target, old in reversed(self._overwritten):
            copy(old, out=target)
        for x, old in self.weights.items():
            set_data(x, old)
            x.grad = None  # the same gradients would fail again

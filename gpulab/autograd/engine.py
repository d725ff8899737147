"""Walks the autograd graph backwards. It uses a heap and no recursion, so depth is no limit."""

from __future__ import annotations

import heapq
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gpulab.autograd.scaling import loss_scale
from gpulab.graph import Edge, Node, UnrecordedPhase, edge_to
from gpulab.ops.creation import as_tensor
from gpulab.runtime.origin import scope
from gpulab.tensors.mapping import apply, copy, fill
from gpulab.tensors.packing import owns_storage
from gpulab.tensors.storage import serials
from gpulab.tensors.tensor import Tensor, allocate

Hook = Callable[[Tensor], Tensor | None]


class Handle:
    """Removes a hook, by `remove()` or at the end of a `with` block."""

    def __init__(self, hooks: dict[object, Any], hook: Any) -> None:
        self._hooks, self._key = hooks, object()
        hooks[self._key] = hook

    def remove(self) -> None:
        self._hooks.pop(self._key, None)

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def register_hook(x: Tensor, hook: Hook) -> Handle:
    """Calls `hook(gradient)` during backward. If it returns a tensor, that replaces the gradient."""
    if not x.requires_grad:
        raise RuntimeError("register_hook: the tensor does not require gradients")
    owner: Any = x.node or x
    owner.hooks = {} if owner.hooks is None else owner.hooks
    return Handle(owner.hooks, hook if x.node is None else (x.output, hook))


def retain_grad(x: Tensor) -> None:
    """Makes backward fill `grad` although this is no leaf."""

    def keep(gradient: Tensor) -> None:
        if (kept := reference()) is not None:
            kept.grad = copy(gradient) if kept.grad is None else kept.grad + gradient

    reference = weakref.ref(x)
    if x.requires_grad and x.node is not None:
        register_hook(x, keep)


class _Pass:
    """One backward pass. `leaves` ends up with each leaf's gradient, and `taps` with those of chosen inner tensors."""

    def __init__(self, roots: Sequence[Tensor], seeds: Sequence[Any], taps: Sequence[Edge] = ()) -> None:
        self.waiting: dict[Node, list[Tensor | None]] = {}
        self.heap: list[tuple[int, Node]] = []
        self.leaves: dict[Tensor, tuple[Tensor, Node | None]] = {}  # with the node that added to it last
        self.taps: dict[tuple[Node | Tensor, int], Tensor | None] = {edge[:2]: None for edge in taps}
        edges = [edge_to(root) for root in roots]
        if not all(edges):
            raise RuntimeError(
                "backward: the tensor has no autograd graph. It was made under no_grad, detached, returned by a "
                "captured function, or made only from tensors that do not require gradients"
            )
        self.scale = loss_scale().scale if any(root.node and root.node.uses_float16 for root in roots) else None
        for root, edge, seed in zip(roots, edges, seeds, strict=True):
            assert edge is not None
            if seed is None and root.numel() != 1:
                raise RuntimeError(f"backward: a tensor of shape {root.shape} needs a gradient to start from")
            seed = fill(allocate(root.shape, root.dtype), 1) if seed is None else as_tensor(seed)
            if seed.shape != root.shape:
                raise ValueError(f"backward: the gradient has shape {seed.shape}, but the tensor has {root.shape}")
            self._send(edge, seed if self.scale is None else seed * self.scale, None)

    def run(self, retain_graph: bool) -> None:
        while self.heap:
            _, node = heapq.heappop(self.heap)  # whatever used a node's outputs was recorded later, and is done
            gradients = self.waiting.pop(node)
            _blame(node)
            for output, hook in list(node.hooks.values()) if node.hooks else ():
                if (gradient := gradients[output]) is not None:
                    gradients[output] = self.call_hook(hook, gradient)
            for output, gradient in enumerate(gradients) if self.taps else ():
                if gradient is not None and (node, output) in self.taps:
                    self.taps[node, output] = gradient
            results = _checked_backward(node)(*gradients, *node.saved)
            for edge, result in zip(node.edges, results, strict=True):
                if edge is not None and result is not None:
                    self._send(edge, result if isinstance(result, Tensor) else result(), node)
            if not retain_graph:
                node.backward, node.saved, node.edges = None, [], []

    def unscaled(self, gradient: Tensor) -> Tensor:
        return gradient if self.scale is None else gradient / self.scale

    def call_hook(self, hook: Hook, gradient: Tensor) -> Tensor:
        replaced = hook(self.unscaled(gradient))
        return gradient if replaced is None else replaced if self.scale is None else replaced * self.scale

    def _send(self, edge: Edge, gradient: Tensor, sender: Node | None) -> None:
        target, output, shape, dtype = edge
        if gradient.shape != shape:
            gradient = gradient.sum_to_size(shape, dtype=dtype)
        if gradient.dtype is not dtype:
            gradient = gradient.to(dtype)
        if isinstance(target, Tensor):
            if (earlier := self.leaves.get(target)) is not None:
                gradient = apply("add", earlier[0], gradient, dtype=dtype, name="accumulate")
            self.leaves[target] = gradient, sender
            return
        if (gradients := self.waiting.get(target)) is None:
            gradients = self.waiting[target] = [None] * target.outputs
            heapq.heappush(self.heap, (-target.order, target))
        if (before := gradients[output]) is not None:
            gradient = apply("add", before, gradient, dtype=dtype, name="accumulate")
        gradients[output] = gradient


def _blame(node: Node) -> None:
    """Gives the work that follows the line and layer of the node's forward op."""
    file, line, scope.layer, _ = node.origin
    scope.place = file, line


def _checked_backward(node: Node) -> Callable[..., Any]:
    if node.backward is None:
        raise RuntimeError(f"backward: already went through {node.place}; pass retain_graph=True the first time")
    for position, version in node.versions:
        if (saved := node.saved[position]).storage.version != version:
            raise RuntimeError(f"backward: {node.place} needs a {saved.shape} tensor that was changed in place")
    return node.backward


def _listed(tensors: Any, count: int = 1) -> list[Any]:
    return list(tensors) if isinstance(tensors, (list, tuple)) else [tensors] * count


def backward(tensors: Tensor | Sequence[Tensor], grad_tensors: Any = None, retain_graph: bool = False) -> None:
    """Adds the gradients of `tensors` to the `grad` of every leaf that they depend on."""
    roots, first_new, handed_out = _listed(tensors), next(serials), set()
    with UnrecordedPhase("backward"):
        walk = _Pass(roots, _listed(grad_tensors, len(roots)))
        walk.run(retain_graph)
        for leaf, (gradient, sender) in walk.leaves.items():
            if sender is not None:
                _blame(sender)
            for hook in list(leaf.hooks.values()) if leaf.hooks else ():
                gradient = walk.call_hook(hook, gradient)
            gradient = walk.unscaled(gradient)
            if (total := leaf.grad) is not None:
                apply("add", total, gradient, dtype=total.dtype, out=total, name="accumulate")
            else:
                # A leaf owns its gradient, so one that others may hold is copied.
                storage = gradient.storage
                own = storage.serial > first_new and storage not in handed_out and not leaf.hooks
                total = leaf.grad = gradient.detach() if own and owns_storage(gradient) else copy(gradient)
                handed_out.add(storage)
            total.loss_scaled |= walk.scale is not None


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Any = None,
    retain_graph: bool = False,
    allow_unused: bool = False,
) -> tuple[Any, ...]:
    """The gradients of `outputs` with respect to `inputs`. No `grad` attribute changes."""
    roots, wanted = _listed(outputs), [edge for x in _listed(inputs) if (edge := edge_to(x))]
    if len(wanted) != len(_listed(inputs)):
        raise RuntimeError("grad: one of the inputs does not require gradients")
    with UnrecordedPhase("backward"):
        walk = _Pass(roots, _listed(grad_outputs, len(roots)), wanted)
        walk.run(retain_graph)
        found = walk.taps | {(leaf, 0): entry[0] for leaf, entry in walk.leaves.items()}
        gradients = [found[edge[:2]] for edge in wanted]
        if not allow_unused and any(gradient is None for gradient in gradients):
            raise RuntimeError("grad: the outputs do not depend on one of the inputs; pass allow_unused=True")
        return tuple(None if gradient is None else walk.unscaled(gradient) for gradient in gradients)

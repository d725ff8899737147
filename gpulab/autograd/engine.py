"""Walks the autograd graph backwards. It uses a heap and no recursion, so depth is no limit."""

from __future__ import annotations

import heapq
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gpulab.autograd.scaling import loss_scale
from gpulab.autograd.second_order import first_order_only, reattached
from gpulab.graph import Edge, Node, Source, UnrecordedPhase, edge_to, mode, no_grad, record
from gpulab.ops.creation import as_tensor, zeros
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
            kept.grad = gradient.clone() if kept.grad is None else kept.grad + gradient

    reference = weakref.ref(x)
    if x.requires_grad and x.node is not None:
        register_hook(x, keep)


class _Pass:
    """One backward pass. `leaves` ends up with each leaf's gradient, and `taps` with those of chosen inner tensors.

    With `wanted` edges, it runs only the nodes that lead to one of them. It is recorded if the mode says so.
    """

    def __init__(
        self, roots: Sequence[Tensor], seeds: Sequence[Any], wanted: Sequence[Edge] = (), scaled: bool = True
    ) -> None:
        self.waiting: dict[Node, list[Tensor | None]] = {}
        self.heap: list[tuple[int, Node]] = []
        self.leaves: dict[Tensor, tuple[Tensor, Node | None]] = {}  # with the node that added to it last
        self.taps: dict[tuple[Node | Tensor, int], Tensor | None] = {edge[:2]: None for edge in wanted}
        edges = [edge for root in roots if (edge := edge_to(root))]
        if len(edges) < len(roots):
            raise RuntimeError(
                "backward: the tensor has no autograd graph. It was made under no_grad, detached, returned by a "
                "captured function, or made only from tensors that do not require gradients. A gradient has a graph "
                "only with create_graph=True"
            )
        self.running = _nodes_between(edges, wanted) if wanted else None
        scaled = scaled and any(root.node and root.node.uses_float16 for root in roots)
        self.scale = loss_scale().scale if scaled else None
        for root, edge, seed in zip(roots, edges, seeds, strict=True):
            if seed is None and root.numel() != 1:
                raise RuntimeError(f"backward: a tensor of shape {root.shape} needs a gradient to start from")
            seed = fill(allocate(root.shape, root.dtype), 1) if seed is None else as_tensor(seed)
            if seed.shape != root.shape:
                raise ValueError(f"backward: the gradient has shape {seed.shape}, but the tensor has {root.shape}")
            self._send(edge, seed if self.scale is None else seed * self.scale, None)

    def run(self, retain_graph: bool) -> None:
        running = self.running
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
            edges = node.edges
            if running is not None:
                if node not in running:
                    continue
                edges = [edge if edge and (edge[0] in running or edge[:2] in self.taps) else None for edge in edges]
            for edge, result in zip(edges, _input_gradients(node, gradients, edges), strict=True):
                if edge is not None and result is not None:
                    self._send(edge, result if isinstance(result, Tensor) else result(), node)
            if not retain_graph:
                node.release()

    def found(self, edge: Edge) -> Tensor | None:
        """The gradient of a wanted edge, after its tensor's hooks."""
        target = edge[0]
        if isinstance(target, Node):
            gradient = self.taps[edge[:2]]
            return None if gradient is None else self.unscaled(gradient)
        if target not in self.leaves:
            return None
        gradient, sender = self.leaves[target]
        if sender is not None:
            _blame(sender)
        for hook in list(target.hooks.values()) if target.hooks else ():
            gradient = self.call_hook(hook, gradient)
        return self.unscaled(gradient)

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
                gradient = _accumulated(earlier[0], gradient)
            self.leaves[target] = gradient, sender
            return
        if (gradients := self.waiting.get(target)) is None:
            gradients = self.waiting[target] = [None] * target.outputs
            heapq.heappush(self.heap, (-target.order, target))
        if (before := gradients[output]) is not None:
            gradient = _accumulated(before, gradient)
        gradients[output] = gradient


def _blame(node: Node) -> None:
    """Gives the work that follows the line and layer of the node's forward op."""
    file, line, scope.layer, _ = node.origin
    scope.place = file, line


def _accumulated(a: Tensor, b: Tensor) -> Tensor:
    total = apply("add", a, b, dtype=a.dtype, name="accumulate")
    return record("accumulate", total, (a, b), lambda g: (g, g), differentiable=True)


def _nodes_between(roots: Sequence[Edge], wanted: Sequence[Edge]) -> set[Node | Tensor]:
    """The nodes behind the roots from which a wanted edge can be reached."""
    ends = {edge[:2] for edge in wanted}
    oldest = min(edge[0].order if isinstance(edge[0], Node) else -1 for edge in wanted)
    nodes: set[Node] = set()
    waiting = [edge[0] for edge in roots]
    while waiting:
        if isinstance(node := waiting.pop(), Node) and node.order > oldest and node not in nodes:
            nodes.add(node)
            waiting += [edge[0] for edge in node.edges if edge]
    between: set[Node | Tensor] = set()
    for node in sorted(nodes, key=lambda node: node.order):
        # A released node has forgotten where it leads. It is run, so that it says so.
        if node.backward is None or any(edge and (edge[0] in between or edge[:2] in ends) for edge in node.edges):
            between.add(node)
    return between


def _check_versions(node: Node, values: Sequence[Any], sources: Sequence[Source]) -> None:
    for position, version, _ in sources:
        if (saved := values[position]).storage.version != version:
            raise RuntimeError(f"backward: {node.place} needs a {saved.shape} tensor that was changed in place")


def _input_gradients(node: Node, gradients: list[Tensor | None], edges: Sequence[Edge | None]) -> Sequence[Any]:
    """What the node's backward gives. `edges` has None for the inputs whose gradients are not needed."""
    if node.backward is None:
        raise RuntimeError(f"backward: already went through {node.place}; pass retain_graph=True the first time")
    _check_versions(node, node.saved, node.sources)
    if not mode.recording:
        return node.backward(*gradients, *node.saved)
    if node.differentiable:
        return node.backward(*gradients, *reattached(node, node.saved, node.sources))
    if node.twin:
        twin, values, sources = node.twin
        _check_versions(node, values, sources)
        return _through_twin(twin, reattached(node, values, sources), gradients, edges)
    with no_grad():
        results = zip(edges, node.backward(*gradients, *node.saved), strict=True)
        made = [None if edge is None else result() if callable(result) else result for edge, result in results]
    return first_order_only(node, gradients, made)


def _through_twin(
    twin: Callable[..., Any], inputs: list[Any], gradients: list[Tensor | None], edges: Sequence[Edge | None]
) -> list[Tensor | None]:
    outputs = zip(_listed(twin(*inputs)), gradients, strict=True)
    used = [(out, g) for out, g in outputs if g is not None and out.requires_grad]
    wanted = [edge and edge_to(x) for x, edge in zip(inputs, edges, strict=True)]
    walk = _Pass([out for out, _ in used], [g for _, g in used], list(filter(None, wanted)), scaled=False)
    walk.run(retain_graph=True)
    return [None if edge is None else walk.found(edge) for edge in wanted]


def _listed(tensors: Any, count: int = 1) -> list[Any]:
    is_one = hasattr(tensors, "shape") or not isinstance(tensors, Iterable)
    return [tensors] * count if is_one else list(tensors)


def _edges_to(op: str, inputs: list[Any]) -> list[Edge]:
    edges = [edge for x in inputs if (edge := edge_to(x))]
    if not edges or len(edges) < len(inputs):
        raise RuntimeError(f"{op}: " + ("one of the inputs does not require gradients" if inputs else "has no inputs"))
    return edges


def backward(
    tensors: Tensor | Sequence[Tensor],
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensor | Iterable[Tensor] | None = None,
) -> None:
    """Adds the gradients of `tensors` to the `grad` of every leaf that they depend on, or only of `inputs`.

    With `create_graph`, the gradients can be differentiated in turn.
    """
    roots, first_new, handed_out = _listed(tensors), next(serials), set()
    chosen = [] if inputs is None else list(dict.fromkeys(_listed(inputs)))
    wanted = [] if inputs is None else _edges_to("backward", chosen)
    with UnrecordedPhase("backward"):
        mode.recording = create_graph
        walk = _Pass(roots, _listed(grad_tensors, len(roots)), wanted)
        walk.run(create_graph if retain_graph is None else retain_graph)
        for x in chosen or walk.leaves:
            if (gradient := walk.found((x.node or x, x.output, x.shape, x.dtype))) is None:
                continue
            if create_graph:
                total = x.grad = gradient.clone() if x.grad is None else _accumulated(x.grad, gradient)
            elif (earlier := x.grad) is not None:
                total = apply("add", earlier, gradient, dtype=earlier.dtype, out=earlier, name="accumulate")
            else:
                # A leaf owns its gradient, so one that others may hold is copied.
                storage = gradient.storage
                own = storage.serial > first_new and storage not in handed_out and not x.hooks
                total = x.grad = gradient.detach() if own and owns_storage(gradient) else copy(gradient)
                handed_out.add(storage)
            total.loss_scaled |= walk.scale is not None


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradients of `outputs` with respect to `inputs`. No `grad` attribute changes.

    With `create_graph`, they can be differentiated in turn. That of an input that the outputs do not depend on is
    None with `allow_unused`, zeros with `materialize_grads`, and otherwise an error.
    """
    if not only_inputs:
        raise ValueError("grad: only_inputs=False is not supported; call backward() to fill the other gradients")
    roots, wanted = _listed(outputs), _edges_to("grad", _listed(inputs))
    with UnrecordedPhase("backward"):
        mode.recording = create_graph
        walk = _Pass(roots, _listed(grad_outputs, len(roots)), wanted)
        walk.run(create_graph if retain_graph is None else retain_graph)
        gradients = [walk.found(edge) for edge in wanted]
        if materialize_grads:
            pairs = zip(gradients, wanted, strict=True)
            return tuple(zeros(e[2], dtype=e[3], requires_grad=create_graph) if g is None else g for g, e in pairs)
        if not allow_unused and any(gradient is None for gradient in gradients):
            raise RuntimeError("grad: the outputs do not depend on one of the inputs; pass allow_unused=True")
        return tuple(gradients)

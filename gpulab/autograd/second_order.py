"""What `create_graph=True` needs of a node: its saved tensors back in the graph, or a refusal in its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from gpulab.graph import Edge, Node, Source, edge_to
from gpulab.tensors.tensor import Tensor


def _output_of(node: Node, x: Tensor, position: int = 0) -> Tensor:
    x = x.detach()
    x.node, x.output, x._requires_grad = node, position, True
    return x


def _alias(x: Tensor, edge: Edge) -> Tensor:
    """x as a new tensor whose gradient goes on along the edge."""
    node = Node("saved", [edge], lambda g: (g.reshape(edge[2]),), 1)
    node.differentiable = True
    return _output_of(node, x)


def reattached(node: Node, values: Sequence[Any], sources: Sequence[Source]) -> list[Any]:
    """What the node saved, with each tensor where it was in the graph."""
    values = list(values)
    for position, _, source in sources:
        if isinstance(source, int):
            values[position] = _output_of(node, values[position], source)
        elif source is not None:
            values[position] = _alias(values[position], source)
    return values


def refusal(reason: str, edges: list[Edge | None], results: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The results, such that differentiating them with respect to anything behind the edges raises."""

    def backward(*_: Any) -> NoReturn:
        raise NotImplementedError(f"backward: {reason}")

    node = Node("no_second_derivative", edges, backward, len(results))
    return [None if x is None else _output_of(node, x, position) for position, x in enumerate(results)]


def first_order_only(node: Node, gradients: Sequence[Tensor | None], results: Sequence[Any]) -> list[Tensor | None]:
    """The results of a backward that was not recorded. They depend on the node's inputs and on its gradients."""
    return refusal(f"{node.place} has no second derivative", [*node.edges, *map(edge_to, gradients)], results)

"""A forward pass's autograd graph, read as a network: which ops hold the weights, and what lies before and after."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gpulab.dtypes import DType
from gpulab.graph import Node, edge_to
from gpulab.tensors.tensor import Shape, Tensor

_MATMULS = frozenset(("linear", "matmul", "conv1d", "conv2d", "embedding", "rnn", "lstm"))


@dataclass(eq=False)
class Stage:
    """An op that applies a matrix of weights, with all its repeats, such as those of a cell that a loop calls.

    `weight` is the parameter's name, or empty if it is frozen. The units lie along `axis` of the op's result, and along
    `weight_axis` of the weight.
    """

    layer: str
    weight: str
    axis: int
    weight_axis: int
    nodes: list[Node]
    before: set[Stage]  # the nearest stages that feed it
    is_last: bool = True


class OpGraph:
    """The ops behind some tensors, in the order in which they ran. It must be read before backward frees them."""

    def __init__(self, results: Iterable[Tensor], weights: dict[str, Tensor]) -> None:
        self.layouts: dict[Node, tuple[Shape, DType]] = {}  # of an output that something uses
        self.users: dict[Node, list[Node]] = {}
        waiting = [edge for x in results if (edge := edge_to(x))]
        while waiting:
            node, _, shape, dtype = waiting.pop()
            if isinstance(node, Node) and node not in self.layouts:
                self.layouts[node], self.users[node] = (shape, dtype), []
                waiting += filter(None, node.edges)
        self.nodes = sorted(self.layouts, key=lambda node: node.order)
        self.stages: list[Stage] = []
        self.feeding: dict[Node, set[Stage]] = {}  # the nearest stages at or before each node
        self._weights = {id(x): name for name, x in weights.items() if x.ndim > 1}  # and what is made of them alone
        self._trace_forward()
        self.hidden: set[Node] = set()  # those that a matmul follows
        for node in reversed(self.nodes):
            if any(user in self.hidden or self._is_matmul(user) for user in self.users[node]):
                self.hidden.add(node)
        for stage in self.stages:
            stage.is_last = self.hidden.isdisjoint(stage.nodes)

    def computes_weight(self, node: Node) -> bool:
        """Whether it only turns, masks or scales a parameter."""
        return id(node) in self._weights

    def stage_before(self, node: Node) -> Stage | None:
        return max(self.feeding[node], key=lambda stage: stage.nodes[0].order, default=None)

    def _trace_forward(self) -> None:
        known: dict[tuple[str, str, str], Stage] = {}
        for node in self.nodes:
            sources = list(inputs_of(node))
            for source in sources:
                self.users[source].append(node)
            feeding = self.feeding[node] = set().union(*(self.feeding[source] for source in sources))
            name, position = self._weight_of(node)
            if not self._is_matmul(node):
                if name and not feeding:
                    self._weights[id(node)] = name
            elif name or node.name != "matmul":
                layer = node.origin.layer.partition("#")[0]
                if (stage := known.get(key := (layer, name, node.name))) is None:
                    stage = known[key] = Stage(layer, name, *self._unit_axes(node, position), [], set())
                    self.stages.append(stage)
                stage.nodes.append(node)
                stage.before |= feeding - {stage}
                self.feeding[node] = {stage}

    def _weight_of(self, node: Node) -> tuple[str, int]:
        """The name of the parameter among its inputs, and its position. The first input is usually the data."""
        for position in (*range(1, len(node.edges)), 0):
            if (edge := node.edges[position]) and id(edge[0]) in self._weights:
                return self._weights[id(edge[0])], position
        return "", 1

    def _is_matmul(self, node: Node) -> bool:
        return bool(self._weight_of(node)[0]) if is_users_own(node) else node.name in _MATMULS

    def _unit_axes(self, node: Node, position: int) -> tuple[int, int]:
        if node.name in ("conv1d", "conv2d"):
            return 1, 0
        if node.name == "matmul":
            return (-1, -1) if position else (-2, -2)
        return -1, -1 if node.name == "embedding" else 0


def inputs_of(node: Node) -> Iterator[Node]:
    return (edge[0] for edge in node.edges if edge and isinstance(edge[0], Node))


def is_users_own(node: Node) -> bool:
    """A kernel or an autograd Function, which may have any name."""
    return not getattr(node.backward, "__module__", "").startswith("gpulab.ops.")

"""Activation checkpointing: backward computes a function's intermediate values again, so forward need not keep them.

The function is recorded as usual. Then its nodes let go of the tensors that it made, and the first one that backward
runs gets them all back from a second call. So hooks, `autograd.grad` and second derivatives work as ever.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from gpulab.capturing.arguments import tensors_of
from gpulab.errors import missing_names
from gpulab.graph import Node, Source, edge_to, mode
from gpulab.runtime import device as runtime
from gpulab.runtime.origin import current_origin, scope
from gpulab.tensors.generator import draws
from gpulab.tensors.storage import serials
from gpulab.tensors.tensor import Tensor


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    determinism_check: str = "default",
    debug: bool = False,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, of which only the arguments are kept for backward, which calls it again.

    The second call has the same random numbers and the same autocast. PyTorch's options change nothing.
    """
    if not mode.recording or mode.observer:  # a second call would miss the patches
        return function(*args, **kwargs)
    return _Region(functools.partial(function, *args, **kwargs), tensors_of((args, kwargs))).run()


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Runs layers in order, in this many segments. All but the last are checkpointed."""
    layers = list(functions)
    if not 1 <= segments <= len(layers):
        raise ValueError(f"checkpoint_sequential: cannot cut {len(layers)} layers into {segments} segments")
    size = len(layers) // segments
    for start in range(0, last := size * (segments - 1), size):
        input = checkpoint(functools.partial(_in_order, layers[start : start + size]), input, **kwargs)
    return _in_order(layers[last:], input)


def _in_order(layers: list[Callable[[Any], Any]], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


class _Region:
    """One call of the function."""

    def __init__(self, call: Callable[[], Any], inputs: list[Tensor]) -> None:
        self.call, self.inputs = call, [(x, x.storage.version) for x in inputs]
        self.autocast, self.origin = mode.autocast, current_origin()
        self.draws: list[Tensor] = []
        self.outline: list[Any] = []
        self.lists: list[weakref.ref[_Saved]] = []  # weak, so that backward frees each as it goes

    def run(self) -> Any:
        def noted(*request: Any) -> Tensor:
            self.draws.append(feed(*request))
            return self.draws[-1]

        feed, first_new = draws.feed, next(serials)
        with self._setting(noted, scope.place):
            result, nodes = self._recorded()
        self.outline = _outline(nodes)
        for node in nodes:
            node.saved, node.sources = self._forget(node.saved, node.sources, first_new)
            if node.twin:
                node.twin = node.twin[0], *self._forget(*node.twin[1:], first_new)
        return result

    def _forget(self, values: list[Any], sources: list[Source], first_new: int) -> tuple[Any, Any]:
        self.lists.append(weakref.ref(saved := _Saved(self, values, sources, first_new)))
        return _OnDemand(saved, saved.values), _OnDemand(saved, saved.sources)

    def recompute(self) -> None:
        def repeated(*request: Any) -> Tensor:
            if (drawn := next(earlier, None)) is None:
                raise RuntimeError("checkpoint: the function drew more random numbers in its second call")
            return drawn

        if any(x.storage.version != version for x, version in self.inputs):
            raise RuntimeError("checkpoint: an argument was changed in place, so backward cannot compute from it")
        earlier = iter(self.draws)
        with self._setting(repeated, self.origin[:2]):  # profiles show this work at the line that asked for it
            _, nodes = self._recorded()
        if _outline(nodes) != self.outline:
            raise RuntimeError(
                "checkpoint: the function ran other ops in its second call. It must depend only on its arguments "
                "and on state that stays the same until backward"
            )
        for reference, again in zip(self.lists, (each for node in nodes for each in _lists(node)), strict=True):
            if (saved := reference()) is not None:
                saved.refill(*again)

    def _recorded(self) -> tuple[Any, list[Node]]:
        """The function's result, and the nodes behind it that it made and that hold tensors, in order."""
        start = Node("checkpoint", [], list, 0).order
        result = self.call()
        found: set[Node] = set()
        edges = [edge_to(x) for x in tensors_of(result)]
        while edges:
            if (edge := edges.pop()) and isinstance(node := edge[0], Node) and node.order > start and node not in found:
                found.add(node)
                edges += node.edges
        holding = (node for node in found if not isinstance(node.saved, _OnDemand) and (node.sources or node.twin))
        return result, sorted(holding, key=lambda node: node.order)

    @contextmanager
    def _setting(self, feed: Callable[..., Tensor], place: tuple[str, int] | None) -> Iterator[None]:
        before = draws.feed, mode.recording, mode.autocast, scope.layer, scope.place
        draws.feed, mode.recording, mode.autocast = feed, True, self.autocast
        scope.layer, scope.place = self.origin.layer, place
        try:
            yield
        finally:
            draws.feed, mode.recording, mode.autocast, scope.layer, scope.place = before


class _Saved:
    """What a node saved, without the tensors that the function made."""

    def __init__(self, region: _Region, values: list[Any], sources: list[Source], first_new: int) -> None:
        self.missing = {i for i, x in enumerate(values) if isinstance(x, Tensor) and x.storage.serial > first_new}
        self.values = [None if i in self.missing else x for i, x in enumerate(values)]
        self.region, self.sources = region, list(sources)

    def refill(self, values: list[Any], sources: list[Source]) -> None:
        """The tensors and their versions are the second call's; their places in the graph stay the first one's."""
        for i, (position, version, _) in enumerate(sources):
            if position in self.missing:
                self.values[position], self.sources[i] = values[position], (position, version, self.sources[i][2])
        self.missing.clear()


class _OnDemand(Sequence[Any]):
    """One of those two lists, in its node. Reading it brings back what is missing."""

    def __init__(self, saved: _Saved, items: list[Any]) -> None:
        self.saved, self.items = saved, items

    def __getitem__(self, index: Any) -> Any:
        if self.saved.missing:
            self.saved.region.recompute()
            runtime.current().stream.drop_unused_tail()  # backward needs a last matmul's input, but not its result
        return self.items[index]

    def __len__(self) -> int:
        return len(self.items)


def _lists(node: Node) -> list[tuple[list[Any], list[Source]]]:
    return [(node.saved, node.sources), *([node.twin[1:]] if node.twin else [])]


def _outline(nodes: list[Node]) -> list[Any]:
    return [
        (node.name, [[(x.shape, x.dtype) for x in values if isinstance(x, Tensor)] for values, _ in _lists(node)])
        for node in nodes
    ]


if not TYPE_CHECKING:
    __getattr__ = missing_names(globals())

"""Leads back from a dispatch to what its inputs were computed from. The cause of a NaN is seldom where it appears."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gpulab.inspect.anomaly.operands import access, in_own_shape, place_of, tensor_over, views
from gpulab.inspect.values.heatmaps import Element, element, worst_index
from gpulab.inspect.values.statistics import Statistics, describe, describe_all, number
from gpulab.runtime.compiler.dispatch import Dispatch
from gpulab.runtime.memory.pool import Buffer
from gpulab.runtime.origin import Origin
from gpulab.tensors.tensor import Tensor

_NEAREST = 6


@dataclass(frozen=True)
class Link:
    """A dispatch's result. The last link is instead the largest thing that was given: a batch, or a weight."""

    name: str
    origin: Origin
    statistics: Statistics
    worst: Element

    def __str__(self) -> str:
        largest = f"largest {number(self.worst.value)} at {list(self.worst.index)}"
        return f"{self.name} {self.statistics.shape} at {place_of(self.origin)}: {self.statistics}; {largest}"


def provenance_of(dispatches: Sequence[Dispatch]) -> tuple[Link, ...]:
    """What led to the last of these dispatches, nearest first. Their buffers must still hold what they wrote."""
    results: list[tuple[Dispatch, int]] = []
    given: dict[Buffer, tuple[Dispatch, int]] = {}
    for count, dispatch in enumerate(reversed(dispatches)):
        call, buffers, origin = dispatch
        floats = {i: buffers[view.buffer] for i, view in views(call).items() if view.dtype.is_floating_point}
        made = [i for i, buffer in floats.items() if access(call, i) != "input" and buffer in given]
        if count and (not made or origin.phase == "optimizer"):
            continue
        read = {b: (dispatch, i) for i, b in floats.items() if access(call, i) == "input" and not b.pool.host}
        for i in made:  # what is computed whole from other tensors was not given
            if read and _tensor(dispatch, i).nbytes == floats[i].nbytes:
                given.pop(floats[i], None)
        results += [(dispatch, i) for i in made[:1]]
        given |= read
    links = [_link(dispatch.call.name, dispatch, i) for dispatch, i in results[:_NEAREST]]
    sources = [source for source in given.values() if _tensor(*source).numel() > 1]
    if sources and results:
        sizes = [max(-each.minimum, each.maximum) for each in describe_all([_tensor(*source) for source in sources])]
        dispatch, i = max(zip(sizes, sources, strict=True), key=lambda pair: pair[0])[1]
        links.append(_link(f"input of {dispatch.call.name}", dispatch, i))
    return tuple(links)


def _tensor(dispatch: Dispatch, position: int) -> Tensor:
    view = views(dispatch.call)[position]
    return in_own_shape(dispatch, position, tensor_over(dispatch.buffers[view.buffer], view))


def _link(name: str, dispatch: Dispatch, position: int) -> Link:
    x = _tensor(dispatch, position)
    return Link(name, dispatch.origin, describe(x), element(x, worst_index(x)))

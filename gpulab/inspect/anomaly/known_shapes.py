"""Notes the tensors that go into each op and come out of it, since a dispatch knows only the memory that it visits.

A convolution's shader may see an image with its channels last, a matmul sees a batch of sequences as rows, and an
element-wise one joins what axes it can. A report must give the shapes and indices that the user's code has.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpulab.graph import Node, mode
from gpulab.inspect.values.observing import tensors_in
from gpulab.runtime.compiler.views import Dims, View, collapse, extent
from gpulab.runtime.memory.pool import Buffer
from gpulab.tensors.mapping import Layout, layout_of

_MOST_NODES = 1 << 14  # whose ops' shapes are kept for their backward

_Sighting = tuple[weakref.ref[Buffer], Layout]


@dataclass(eq=False, slots=True)
class OpCall:
    """What one call of an op was `given` and what it `made`, gradients included. It keeps no memory alive."""

    name: str
    outer: OpCall | None = None  # the op or the backward that called it
    given: list[_Sighting] = field(default_factory=list)
    made: list[_Sighting] = field(default_factory=list)
    is_recorded: bool = False
    saved: Sequence[_Sighting] = ()

    @property
    def outermost(self) -> OpCall:
        """The one that the user called."""
        return self if self.outer is None else self.outer.outermost

    def find(self, buffer: Buffer, view: View, is_written: bool) -> Layout | None:
        """The tensor with just these elements, or else the only one that they are a part of."""
        if self.outer is not None and (found := self.outer.find(buffer, view, is_written)) is not None:
            return found
        given, made, saved = (
            [layout for held, layout in each if held() is buffer and layout.dtype is view.dtype]
            for each in (self.given, reversed(self.made), self.saved)  # the user's came in first, and leave last
        )
        start, dims = wanted = _elements(view.offset, view.dims)
        around: dict[tuple[int, Dims], Layout] = {}
        for layout in made + given if is_written else given + made + saved:
            first, own = elements = _elements(layout.offset, zip(layout.shape, layout.strides, strict=True))
            if elements == wanted:
                return layout
            # A result that is read before it is finished, as a recurrent layer's, was not yet what it is now.
            if first < start + extent(dims) and start < first + extent(own) and (is_written or layout in given):
                around.setdefault(elements, layout)
        return around.popitem()[1] if len(around) == 1 else None


class KnownShapes:
    """An onlooker of one thread's ops. `current` is the op that is running, if one is."""

    def __init__(self, before_backward: Callable[[Node], None]) -> None:
        self.current: OpCall | None = None
        self._before_backward = before_backward
        self._by_node = collections.OrderedDict[int, OpCall]()

    def op(self, name: str, compute: Callable[[], Any], arguments: Iterable[Any]) -> Any:
        if name == "backward":  # each node's work belongs to that node's op
            return compute()
        tensors = [x for argument in arguments for x in tensors_in(argument)]
        is_recorded = mode.recording and any(x._requires_grad for x in tensors)  # the property may run an op itself
        return self._within(OpCall(name.strip("_"), self.current, _sightings(tensors), [], is_recorded), compute)

    def backward(self, compute: Callable[[], Sequence[Any]], node: Node, gradients: Iterable[Any]) -> Sequence[Any]:
        """An op may record several nodes, with shapes of its own between them, so all of them share its notes."""
        self._before_backward(node)
        forward = self._by_node.get(node.order) or OpCall(node.name)
        call = OpCall(f"{forward.name}_grad", self.current, forward.given, forward.made)
        call.saved = _sightings(node.saved[:])  # a checkpoint runs its ops again here, outside this one
        call.given += _sightings(gradients)
        results = self._within(call, compute)
        call.made += _sightings(results)  # also those after a None
        return [functools.partial(self._within, call, each) if callable(each) else each for each in results]

    def _within(self, call: OpCall, compute: Callable[[], Any]) -> Any:
        outer, self.current = self.current, call
        first = _next_order() if outer is None and mode.recording else None
        try:
            result = compute()
        finally:
            self.current = outer
        call.made += _sightings([result])
        if first is not None:
            self._by_node.update(dict.fromkeys(range(first + 1, _next_order()), call))
            while len(self._by_node) > _MOST_NODES:
                self._by_node.popitem(last=False)
        return result


def _next_order() -> int:
    return Node("", [], list, 0).order


def _sightings(values: Iterable[Any]) -> list[_Sighting]:
    return [(weakref.ref(x.storage.buffer), Layout(*layout_of(x))) for value in values for x in tensors_in(value)]


def _elements(offset: int, dims: Iterable[tuple[int, int]]) -> tuple[int, Dims]:
    """Equal for views of the same elements, in whatever order and however often they visit them."""
    return offset, collapse(sorted((dim for dim in dims if dim[1]), key=lambda dim: -dim[1]))

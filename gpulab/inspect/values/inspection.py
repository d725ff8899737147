"""`gl.Inspection`: the state of the buffer inspector, and what it shows, as plain data."""

from __future__ import annotations

import math
import textwrap
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpulab import dtypes
from gpulab.errors import type_name
from gpulab.inspect.values.contents import Contents, Key
from gpulab.inspect.values.fingerprint import Fingerprint
from gpulab.inspect.values.heatmaps import Element, HeatMap, element, heat_map, worst_index
from gpulab.inspect.values.keeping import Values
from gpulab.inspect.values.op_contents import ATTENTION, OP, OpContents
from gpulab.inspect.values.slicing import Slicing
from gpulab.inspect.values.statistics import Statistics, describe_all, looking, number
from gpulab.nn.module import Module
from gpulab.ops.creation import as_tensor
from gpulab.ops.elementwise.operators import where
from gpulab.tensors.tensor import Shape, Tensor
from gpulab.training.columns import Column

_MOST_PRINTED_TILES = 4
_UNSAID_KINDS = "parameter", OP, ATTENTION  # in a title


@dataclass(frozen=True)
class Pane:
    """One tensor through the slicing. `whole` is of all of it, and `sliced` of the part that the heat map covers."""

    title: str
    whole: Statistics
    sliced: Statistics
    heat_map: HeatMap
    element: Element | None


class Inspection:
    """Looks into a tensor, or into any parameter, activation, gradient or optimiser state of a network.

        look = gl.Inspection(model, x, y)
        look.select("activation", "features.0")
        look.show_gradient()
        look.zoom(3, slice(0, 8))
        look.panes()                              # statistics and heat maps; printing it gives the same as text

    For a network, `x` and `y` are a batch, by default that of its last `%gpulab train`, and `contents` lists what
    there is. Looking changes nothing. For a tensor, `x` is a second one to subtract from it. `slicing` is the slice
    that is shown, and `pointed` the index of the element whose bits are read.

    It also takes what `gl.values` kept. Then `tokens` name attention's queries and keys, or `keys` the latter.
    """

    def __init__(
        self,
        subject: Any,
        x: Any = None,
        y: Any = None,
        *,
        loss: Any = None,
        optimizer: Any = None,
        names: Sequence[str] = ("a", "b"),
        tokens: Any = None,
        keys: Any = None,
    ) -> None:
        self.contents: Contents | None = None
        self._tensors: dict[str, Tensor] = {}  # those on show, by title; trailing spaces keep equal titles apart
        self._subtracts = False
        self.key: Key | None = None
        self.other: Key | None = None
        self.slicing = Slicing(())
        self.pointed: Shape | None = None
        if isinstance(subject, Values):
            if not (x is None and y is None and loss is None and optimizer is None):
                raise ValueError("inspect: gl.values has run already, so it takes no batch, loss or optimiser")
            self.contents = OpContents(subject, tokens, keys)
            self.select(*self.contents.most_telling())
            return
        if not (tokens is None and keys is None):
            raise ValueError("inspect: tokens go with what gl.values kept")
        if isinstance(subject, Module):
            self.contents = Contents(subject, x, y, loss=loss, optimizer=optimizer)
            if not self.contents:
                raise ValueError(f"inspect: this {type(subject).__name__} has no parameters; give it an input")
            self.select(*self.contents.most_telling())
            return
        if not (y is None and loss is None and optimizer is None):
            raise ValueError("inspect: targets, a loss and an optimiser go with a network, not with a tensor")
        self._name, self._value = names[0], _tensor(subject).detach()
        self._subject = weakref.ref(subject) if isinstance(subject, Tensor) else lambda: None
        self._gradient = subject.grad if isinstance(subject, Tensor) else None
        self._hold({self._name: self._value} | ({} if x is None else {f"{names[1]} ": _tensor(x)}), x is not None)
        self.reset()

    @property
    def shape(self) -> Shape:
        return next(iter(self._tensors.values())).shape

    @property
    def titles(self) -> list[str]:
        return [title.strip() for title in self._tensors]

    @property
    def has_gradient(self) -> bool:
        if self.contents is None or self.key is None:
            return self._gradient is not None and not self._subtracts
        return self.contents.gradient_key(self.key) is not None

    @property
    def shows_gradient(self) -> bool:
        return len(self._tensors) == 2

    @property
    def shows_attention(self) -> bool:
        return self.key is not None and self.key[0] == ATTENTION

    def change(self) -> str:
        """What has changed since it was read: a network's "layers", any "values", or nothing."""
        if self.contents is not None:
            return self.contents.change(self._fingerprint)
        return self._tensor_fingerprint().change_since(self._fingerprint)

    def _tensor_fingerprint(self) -> Fingerprint:
        return Fingerprint.of(None, [*self._tensors.values(), self._gradient_now()])

    def _gradient_now(self) -> Tensor | None:
        return self._gradient if (subject := self._subject()) is None else subject.grad

    def select(self, kind: str, name: str) -> None:
        """Turns to another of the network's tensors. The slice stays if the shape does, and so does the gradient."""
        key, before = (kind, name), self._tensors and (self.shape, self.shows_attention)
        if self._network().change():
            self._network().refresh()
        self._fetch(key, self._network().gradient_key(key) if self.shows_gradient else None, False)
        if (self.shape, self.shows_attention) != before:
            self.reset()

    def show_gradient(self, wanted: bool = True) -> None:
        """Puts the gradient beside the value, or takes it away."""
        self._catch_up()
        if wanted and not self.has_gradient:
            raise ValueError(f"inspect: {self.titles[0]} has no gradient")
        if self.contents is not None and self.key is not None:
            self._fetch(self.key, self.contents.gradient_key(self.key) if wanted else None, False)
        else:
            self._hold_value(wanted)

    def _hold_value(self, with_gradient: bool) -> None:
        gradient = {f"{self._name}.grad": self._gradient} if with_gradient and self._gradient is not None else {}
        self._hold({self._name: self._value} | gradient, False)

    def subtract(self, kind: str, name: str) -> None:
        """Shows another of the network's tensors beside this one, and their difference."""
        self._catch_up()
        assert self._network() and self.key is not None
        self._fetch(self.key, (kind, name), True)

    def refresh(self) -> None:
        """Reads the values again, as they are now."""
        if self.contents is None or self.key is None:
            self._gradient = self._gradient_now()
            if self._subtracts:
                self._hold(dict(list(self._tensors.items())[:2]), True)
            else:
                self._hold_value(self.shows_gradient)
        else:
            self.contents.refresh()
            found = self.contents.statistics
            if self.key in found:
                fits = self.other in found and found[self.other].shape == found[self.key].shape
                self._fetch(self.key, self.other if fits else None, self._subtracts and fits)
            else:
                self.select(*self.contents.most_telling())
            if self.shape != tuple(axis.size for axis in self.slicing.axes):
                self.reset()

    def _catch_up(self) -> None:
        """Statistics from before a change must not be shown with values from after it."""
        if self.change():
            self.refresh()

    def reset(self) -> None:
        """Shows the whole tensor again."""
        batched = self.key is not None and self.key[0].split()[0] in ("activation", OP)
        self.slicing = Slicing.by_head(self.shape) if self.shows_attention else Slicing.of(self.shape, batched)
        self.pointed = None

    def zoom(self, *subscripts: int | slice) -> None:
        """Shows a part: a number fixes an axis, and a slice gives its range. Other axes stay as they are."""
        if len(subscripts) > len(self.shape):
            raise IndexError(f"zoom: {len(subscripts)} subscripts are too many for shape {self.shape}")
        slicing = self.slicing
        for axis, (subscript, size) in enumerate(zip(subscripts, self.shape, strict=False)):
            if isinstance(subscript, slice):
                start, stop, step = subscript.indices(size)
                if step != 1 or start >= stop:
                    raise ValueError(f"zoom: {subscript} is empty or has a step; slice the tensor itself for that")
                if slicing.axes[axis].role == "index":
                    slicing = slicing.with_role(axis, "grid")
            elif -size <= subscript < size:
                slicing, start, stop = slicing.with_role(axis, "index"), subscript % size, size
            else:
                raise IndexError(f"zoom: index {subscript} is out of range for axis {axis} of shape {self.shape}")
            slicing = slicing.with_range(axis, start, stop)
        self.slicing = slicing

    def find_worst(self, rows: int = 12, columns: int = 8) -> None:
        """Zooms to the first NaN, or else infinity, on show; with neither, to the value furthest from zero."""
        self._catch_up()
        tensors = list(self._tensors.values())
        if tensors[0].numel():
            broken = [x for x, found in zip(tensors, self._whole, strict=True) if found.non_finite]
            self.pointed = worst_index((broken or tensors[-1 if self._subtracts else 0 :])[0])
            self.slicing = self.slicing.around(self.pointed, rows, columns)

    def panes(self, rows: int = 24, columns: int = 96) -> list[Pane]:
        """What is on show, with each picture of the grid shrunk on the device to at most `rows` by `columns` cells."""
        self._catch_up()
        tensors = list(self._tensors.values())
        cuts = [self.slicing.cut(x) if x.numel() else x.reshape(0, 0) for x in tensors]
        sliced = self._whole if cuts[0].numel() == tensors[0].numel() else describe_all(cuts)
        elements = [None if self.pointed is None else element(x, self.pointed) for x in tensors]
        maps = [heat_map(cut, rows, columns) for cut in cuts]
        return [Pane(*parts) for parts in zip(self.titles, self._whole, sliced, maps, elements, strict=True)]

    def _network(self) -> Contents:
        if self.contents is None:
            raise ValueError("inspect: only a network has tensors to choose from")
        return self.contents

    def _fetch(self, key: Key, other: Key | None, subtracts: bool) -> None:
        keys = [key, *filter(None, [other])]
        titles = [name + f" {kind}" * (kind not in _UNSAID_KINDS) + " " * i for i, (kind, name) in enumerate(keys)]
        self._hold(dict(zip(titles, self._network().fetch(*keys), strict=True)), subtracts)
        self.key, self.other = key, other

    def _hold(self, tensors: dict[str, Tensor], subtracts: bool) -> None:
        if subtracts:
            tensors["difference"] = difference(*tensors.values())
        self._tensors, self._subtracts = tensors, subtracts
        self._whole = describe_all(list(tensors.values()))
        self._fingerprint = self._tensor_fingerprint() if self.contents is None else self.contents.fingerprint

    def __str__(self) -> str:
        self._catch_up()
        parts = [] if self.contents is None else [repr(self.contents)]
        tiles = math.prod(self.slicing.grid)
        for pane in self.panes(24 if tiles == 1 else 8, 96):
            pictures = str(pane.heat_map).split("\n\n")
            if tiles == 1 and pane.heat_map.block == (1, 1) and 0 < pane.heat_map.mean.shape[-1] <= 10:
                pictures = [_numbers(pane)]
            rest = [f"and {tiles - _MOST_PRINTED_TILES:,} more"] * (tiles > _MOST_PRINTED_TILES)
            drawing = textwrap.indent("\n\n".join(pictures[:_MOST_PRINTED_TILES] + rest), "  ")
            lines = [f"{pane.title} {self.shape} {pane.whole.dtype.name}, showing {self.slicing}", f"  {pane.sliced}"]
            parts.append("\n".join([*lines, drawing, *([f"  {pane.element}"] if pane.element else [])]))
        return "\n\n".join(parts)

    __repr__ = __str__


def _numbers(pane: Pane) -> str:
    values = pane.heat_map.elements
    rows = [[number(value) for value in row] for row in values.reshape(values.shape[-2:]).tolist()]
    width = max(10, *(len(text) for row in rows for text in row))
    return "\n".join(" ".join(text.rjust(width) for text in row) for row in rows)


def difference(a: Tensor, b: Tensor) -> Tensor:
    """a - b, in float32 unless both are integers. Where they are equal it is zero, so two masks cancel."""
    if a.shape != b.shape:
        raise ValueError(f"inspect: a difference needs equal shapes, got {a.shape} and {b.shape}")
    dtype = dtypes.float32 if a.dtype.is_floating_point or b.dtype.is_floating_point else dtypes.int64
    with looking("subtracting two tensors"):
        return where(a.to(dtype) == b.to(dtype), 0, a.to(dtype) - b.to(dtype))


def _tensor(value: Any) -> Tensor:
    if hasattr(value, "iloc"):  # a table of pandas, or one of its columns
        return Column.of("inspect", value).to_device()
    try:
        return as_tensor(value)
    except (TypeError, ValueError):
        raise TypeError(f"inspect: expected a tensor, an array or a network, not {type_name(value)}") from None

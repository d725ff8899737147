"""Which part of a tensor of any rank is looked at, and how its axes are laid on a flat picture."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpulab.tensors.tensor import Shape, Tensor, strided

ROLES = ("index", "grid", "rows", "columns")

_MOST_TILES = 1024
_FIRST_TILES = 16  # along each of two grid axes; one axis starts with four times as many
_LARGEST_FILTER = 7


class Axis(NamedTuple):
    """`role` is rows or columns of the picture, a grid of such pictures, or one fixed index."""

    size: int
    role: str
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def between(self, start: int, stop: int) -> Axis:
        """As much of that range as there is, and at least one element. A fixed axis takes only `start`."""
        start = max(min(start, self.size - 1), 0)
        return self._replace(
            start=start, stop=min(start + 1 if self.role == "index" else max(stop, start + 1), self.size)
        )

    def around(self, middle: int, length: int) -> Axis:
        start = max(min(middle - length // 2, self.size - length), 0)
        return self.between(middle if self.role == "index" else start, start + length)

    def __str__(self) -> str:
        return (
            str(self.start)
            if self.role == "index"
            else ":"
            if self.length == self.size
            else f"{self.start}:{self.stop}"
        )


@dataclass(frozen=True)
class Slicing:
    """A slice of a tensor, with a role for each axis. It prints as the subscript that it stands for."""

    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, shape: Shape, batched: bool = False) -> Slicing:
        """Matrices whole, filters as a grid of outputs by inputs, and images as the channels of the first example."""
        real = [axis for axis, size in enumerate(shape) if size != 1]
        is_filter = len(shape) == 4 and not batched and max(shape[2:]) <= _LARGEST_FILTER
        names = ["columns", "rows", "grid", *["grid"] * is_filter]
        if batched and len(shape) > 3:
            real = [axis for axis in real if axis]
        roles = dict(zip(reversed(real), names, strict=False))
        tiles = _FIRST_TILES if list(roles.values()).count("grid") == 2 else 4 * _FIRST_TILES
        axes = [Axis(size, roles.get(axis, "index"), 0, size) for axis, size in enumerate(shape)]
        return cls(tuple(axis.between(0, tiles if axis.role == "grid" else axis.size) for axis in axes))

    @classmethod
    def by_head(cls, shape: Shape) -> Slicing:
        """Attention's weights: a grid of the first example's heads, each with queries by keys."""
        roles = (["index"] * len(shape) + ["grid", "rows", "columns"])[-len(shape) :]
        axes = [Axis(size, role, 0, size) for size, role in zip(shape, roles, strict=True)]
        return cls(tuple(axis.between(0, 4 * _FIRST_TILES if axis.role == "grid" else axis.size) for axis in axes))

    def having(self, role: str) -> list[int]:
        return [number for number, axis in enumerate(self.axes) if axis.role == role]

    def plane_axis(self, role: str) -> Axis:
        """The axis that runs down the rows or across the columns. If none does, one of a single element."""
        return next((axis for axis in self.axes if axis.role == role), Axis(1, role, 0, 1))

    @property
    def grid(self) -> Shape:
        return tuple(axis.length for axis in self.axes if axis.role == "grid")

    def with_role(self, number: int, role: str) -> Slicing:
        """The axis that had the rows or the columns gets this one's old role in exchange."""
        if role not in ROLES:
            raise ValueError(f"an axis's role is one of {', '.join(ROLES)}, not {role!r}")
        changes = dict.fromkeys(self.having(role) if role in ROLES[2:] else (), self.axes[number].role) | {number: role}
        slicing = self
        for changed, new in changes.items():
            axis = self.axes[changed]
            start, stop = (0, axis.size) if axis.role == "index" and new != "index" else (axis.start, axis.stop)
            slicing = slicing._with(changed, axis._replace(role=new).between(start, stop))
        return slicing

    def with_range(self, number: int, start: int, stop: int) -> Slicing:
        return self._with(number, self.axes[number].between(start, stop))

    def around(self, index: Sequence[int], rows: int, columns: int) -> Slicing:
        """The one picture that holds this element, cut to so many rows and columns with the element in the middle."""
        lengths = {"rows": rows, "columns": columns}
        axes = [axis if axis.role in lengths else axis._replace(role="index") for axis in self.axes]
        return Slicing(tuple(axis.around(i, lengths.get(axis.role, 1)) for axis, i in zip(axes, index, strict=True)))

    def _with(self, number: int, axis: Axis) -> Slicing:
        if axis.role == "grid":
            others = math.prod(each.length for i, each in enumerate(self.axes) if each.role == "grid" and i != number)
            axis = axis.between(axis.start, min(axis.stop, axis.start + _MOST_TILES // max(others, 1)))
        return dataclasses.replace(self, axes=(*self.axes[:number], axis, *self.axes[number + 1 :]))

    def cut(self, x: Tensor) -> Tensor:
        """A view of x with the grid's axes, then the rows, then the columns."""
        layout = [(self.axes[number].length, x.strides[number]) for number in self.having("grid")]
        for role in ("rows", "columns"):
            layout += [(self.axes[number].length, x.strides[number]) for number in self.having(role)] or [(1, 0)]
        shape, strides = zip(*layout, strict=True)
        return strided(x, shape, strides, sum(a.start * stride for a, stride in zip(self.axes, x.strides, strict=True)))

    def index(self, tile: Sequence[int], row: int, column: int) -> Shape:
        """From a position in what `cut` returns to the index in the whole tensor."""
        steps = dict(zip(self.having("grid"), tile, strict=True))
        steps |= dict.fromkeys(self.having("rows"), row) | dict.fromkeys(self.having("columns"), column)
        return tuple(axis.start + int(steps.get(number, 0)) for number, axis in enumerate(self.axes))

    def position(self, index: Sequence[int]) -> Shape | None:
        """The reverse of `index`, or None for an element outside."""
        steps = [i - axis.start for i, axis in zip(index, self.axes, strict=True)]
        if not all(0 <= step < axis.length for step, axis in zip(steps, self.axes, strict=True)):
            return None
        plane = [sum(steps[number] for number in self.having(role)) for role in ("rows", "columns")]
        return *(steps[number] for number in self.having("grid")), *plane

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.axes))}]"

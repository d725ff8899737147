"""`x[...]` for reading and assigning. Numbers, slices, None and the ellipsis give views; tensors give copies."""

from __future__ import annotations

import math
import numbers
from typing import Any

from gpulab import dtypes
from gpulab.ops.creation import as_tensor, empty
from gpulab.ops.elementwise.inplace import copy_
from gpulab.ops.indexing.lookup import as_indices, checked, put_rows, take_rows
from gpulab.ops.shapes import sliced
from gpulab.ops.sort.counting import nonzero
from gpulab.tensors.mapping import broadcast_shapes
from gpulab.tensors.tensor import Tensor, strided


def is_basic(entry: Any) -> bool:
    if type(entry) in (int, slice) or entry is None or entry is Ellipsis:
        return True
    return isinstance(entry, numbers.Integral) and not isinstance(entry, bool)


def cut(x: Tensor, key: tuple[Any, ...]) -> Tensor:
    """The view for a key of basic entries, outside the autograd graph."""
    ellipses = key.count(Ellipsis)
    unnamed = len(x.shape) - len(key) + key.count(None) + ellipses
    if unnamed < 0 or ellipses > 1:
        raise IndexError(f"index: {key} has too many entries for shape {x.shape}")
    shape: list[int] = []
    strides: list[int] = []
    axis = shift = 0
    for entry in key if ellipses else (*key, Ellipsis):
        if entry is None:
            shape.append(1)
            strides.append(1)
        elif entry is Ellipsis:
            shape += x.shape[axis : axis + unnamed]
            strides += x.strides[axis : axis + unnamed]
            axis += unnamed
        else:
            size, stride = x.shape[axis], x.strides[axis]
            if isinstance(entry, slice):
                start, stop, step = entry.indices(size)
                if step < 0:
                    raise ValueError("index: a slice's step must be positive; use flip()")
                shape.append(len(range(start, stop, step)))
                strides.append(stride * step)
            elif -size <= entry < size:
                start = int(entry) % size
            else:
                raise IndexError(f"index: {entry} is out of range for axis {axis} of shape {x.shape}")
            shift += start * stride
            axis += 1
    return strided(x, tuple(shape), tuple(strides), shift)


class Selection:
    """A key with index tensors, as the rows that it picks from a table.

    As in NumPy, the indices broadcast together. Their shape takes the place of the axes that they index if those are
    neighbours, and otherwise comes first.
    """

    def __init__(self, x: Tensor, key: tuple[Any, ...]) -> None:
        entries = [entry if is_basic(entry) else as_indices_or_mask(entry) for entry in key]
        widths = [_axes_taken(entry) for entry in entries]
        basic: list[Any] = []
        picks: dict[int, Tensor] = {}
        axis = own_axis = 0
        for entry, width in zip(entries, widths, strict=True):
            width = x.ndim - sum(widths) if entry is Ellipsis else width
            if not isinstance(entry, Tensor):
                basic.append(entry)
                axis += 1 if entry is None else width * (not isinstance(entry, numbers.Integral))
            elif entry.dtype is dtypes.bool and entry.shape != x.shape[own_axis : own_axis + width]:
                raise IndexError(f"index: a mask of shape {entry.shape} does not fit axis {own_axis} of {x.shape}")
            else:
                for indices in nonzero(entry, as_tuple=True) if entry.dtype is dtypes.bool else [entry]:
                    basic.append(slice(None))
                    picks[axis] = indices
                    axis += 1
            own_axis += width
        view, axes = get_item(x, tuple(basic)), list(picks)
        self.view = view.permute(*axes, *(axis for axis in range(view.ndim) if axis not in picks))
        sizes, self.rest = self.view.shape[: len(axes)], self.view.shape[len(axes) :]
        self.shape = broadcast_shapes("index", *(indices.shape for indices in picks.values()))
        rows: Any = None
        for size, indices in zip(sizes, picks.values(), strict=True):
            indices = checked("index", indices, size, from_end=True)
            rows = indices if rows is None else rows * size + indices
        self.rows = rows.reshape(rows.numel())
        self.table = self.view.reshape(math.prod(sizes), math.prod(self.rest))
        place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        own, others = list(range(len(self.shape))), list(range(len(self.shape), len(self.shape) + len(self.rest)))
        self.order = others[:place] + own + others[place:]

    def read(self) -> Tensor:
        return take_rows("index", self.table, self.rows).reshape(*self.shape, *self.rest).permute(self.order)

    def write(self, value: Any, accumulate: bool = False) -> None:
        source = empty(*self.shape, *self.rest, dtype=self.view.dtype)
        copy_(source.permute(self.order), value)
        rows = source.reshape(len(self.rows), self.table.shape[1])
        copy_(self.view, put_rows("index", self.table, self.rows, rows, accumulate).reshape(self.view.shape))


def as_indices_or_mask(entry: Any) -> Tensor:
    found = as_tensor(entry) if not isinstance(entry, (list, tuple)) or entry else as_indices("index", entry)
    if found.dtype.is_floating_point or (found.dtype is dtypes.bool and not found.ndim):
        raise IndexError(f"index: needs integers or a mask with an axis, got {found.dtype} of shape {found.shape}")
    return found.bool() if found.dtype is dtypes.uint8 else found  # a mask, as in PyTorch


def _axes_taken(entry: Any) -> int:
    if isinstance(entry, Tensor):
        return entry.ndim if entry.dtype is dtypes.bool else 1
    return int(entry is not None and entry is not Ellipsis)


def _is_truth(key: Any) -> bool:
    """A mask with no axes, which adds an axis of one position or of none."""
    return isinstance(key, bool) or (isinstance(key, Tensor) and key.dtype is dtypes.bool and not key.ndim)


def _row(x: Tensor, index: int) -> Tensor:
    return strided(x, x.shape[1:], x.strides[1:], index * x.strides[0])


def get_item(x: Tensor, key: Any) -> Tensor:
    if type(key) is int and x.shape and 0 <= key < x.shape[0]:  # a dataset asks this for every example
        return sliced(x, lambda whole: _row(whole, key))
    entries = key if isinstance(key, tuple) else (key,)
    if all(map(is_basic, entries)):
        return sliced(x, lambda whole: cut(whole, entries))
    return get_item(x[None], as_tensor(key)[None]) if _is_truth(key) else Selection(x, entries).read()


def set_item(x: Tensor, key: Any, value: Any) -> None:
    entries = key if isinstance(key, tuple) else (key,)
    mask = as_tensor(entries[0]) if len(entries) == 1 and isinstance(entries[0], (Tensor, bool)) else None
    is_one_value = isinstance(value, numbers.Number) or (isinstance(value, Tensor) and not value.ndim)
    if all(map(is_basic, entries)):
        copy_(get_item(x, entries), value)
    elif mask is not None and mask.dtype is dtypes.bool and (is_one_value or not mask.ndim):
        if mask.shape != x.shape[: mask.ndim]:
            raise IndexError(f"index: a mask of shape {mask.shape} does not fit shape {x.shape}")
        x.masked_fill_(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), value)  # needs no count, so no wait
    else:
        Selection(x, entries).write(value)

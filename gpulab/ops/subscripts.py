"""`x[...]` for reading and assigning. Numbers, slices, None and the ellipsis give views."""

from __future__ import annotations

import numbers
from typing import Any

from gpulab.ops.inplace import copy_
from gpulab.ops.shapes import sliced
from gpulab.tensors.tensor import Tensor, method, strided


def is_basic(entry: Any) -> bool:
    whole = isinstance(entry, numbers.Integral) and not isinstance(entry, bool)
    return whole or entry is None or entry is Ellipsis or isinstance(entry, slice)


def cut(x: Tensor, key: tuple[Any, ...]) -> Tensor:
    """The view for a key of basic entries, with no history."""
    named = sum(entry is not None and entry is not Ellipsis for entry in key)
    if named > x.ndim or key.count(Ellipsis) > 1:
        raise IndexError(f"index: {key} has too many entries for shape {x.shape}")
    shape: list[int] = []
    strides: list[int] = []
    axis = shift = 0
    for entry in key if Ellipsis in key else (*key, Ellipsis):
        if entry is None:
            shape.append(1)
            strides.append(1)
        elif entry is Ellipsis:
            shape += x.shape[axis : axis + x.ndim - named]
            strides += x.strides[axis : axis + x.ndim - named]
            axis += x.ndim - named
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


def _get(x: Tensor, key: Any) -> Tensor:
    entries = key if isinstance(key, tuple) else (key,)
    if not all(map(is_basic, entries)):
        return x.take_by_key(entries)
    return sliced(x, lambda whole: cut(whole, entries))


def _set(x: Tensor, key: Any, value: Any) -> None:
    entries = key if isinstance(key, tuple) else (key,)
    if not all(map(is_basic, entries)):
        x.put_by_key(entries, value)
        return
    copy_(_get(x, entries), value)


method(_get, "__getitem__")
method(_set, "__setitem__")

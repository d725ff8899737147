"""Padding: with a constant, or with pixels from inside."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gpulab import dtypes
from gpulab.ops.creation import arange, as_tensor, full, integers
from gpulab.ops.indexing.gather_scatter import index_select
from gpulab.ops.windows import is_channels_last
from gpulab.tensors.tensor import Tensor

Sides = dict[int, tuple[int, ...]]  # how much goes before and after an axis

# Where position i of an axis of n takes its value from.
_SOURCES: dict[str, Callable[[Any, int], Any]] = {
    "reflect": lambda i, n: n - 1 - (n - 1 - i.abs()).abs(),
    "replicate": lambda i, n: i.clamp(0, n - 1),
    "circular": lambda i, n: i % n,
}


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pads the last axes: (before, after) for the last, then for the one before it. A negative amount cuts.

    `mode` is "constant", "reflect", "replicate" or "circular".
    """
    x, amounts = as_tensor(input), integers("pad", (pad,))
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim or mode not in ("constant", *_SOURCES):
        raise ValueError(f"pad: cannot pad shape {x.shape} by {amounts} in mode {mode!r}")
    if value and mode != "constant":
        raise ValueError(f"pad: mode {mode!r} takes no value, got {value}")
    sides = {x.ndim - 1 - i: amounts[2 * i : 2 * i + 2] for i in range(len(amounts) // 2)}
    for axis, (before, after) in sides.items():
        size = x.shape[axis]
        most = {"reflect": size - 1, "circular": size}.get(mode)
        if size + min(before, 0) + min(after, 0) < 0 or (most is not None and max(before, after) > most):
            raise ValueError(
                f"pad: ({before}, {after}) is too much for axis {axis} of shape {x.shape} in mode {mode!r}"
            )
    if x.ndim > 3 and is_channels_last(x):
        order = [0, *range(2, x.ndim), 1]
        return _padded(x.permute(order), {order.index(a): n for a, n in sides.items()}, mode, value).movedim(-1, 1)
    return _padded(x, sides, mode, value)


def _padded(x: Tensor, sides: Sides, mode: str, value: float | None) -> Tensor:
    if mode in ("constant", "circular"):  # the others may take pixels from what is cut off
        for axis, (before, after) in sides.items():
            if min(before, after) < 0:
                x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        sides = {axis: (max(before, 0), max(after, 0)) for axis, (before, after) in sides.items()}
    if mode != "constant":
        for axis, (before, after) in sides.items():
            wanted = arange(-before, x.shape[axis] + after, dtype=dtypes.int32)
            x = index_select(x, axis, _SOURCES[mode](wanted, x.shape[axis]))
        return x
    target = out = full([size + sum(sides.get(axis, ())) for axis, size in enumerate(x.shape)], value or 0, x.dtype)
    for axis, (before, _) in sides.items():
        target = target.narrow(axis, before, x.shape[axis])
    target.copy_(x)
    return out

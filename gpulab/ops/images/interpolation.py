"""Resizing images. Each mode is a rule for the taps along one axis; `resampling` applies them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence

import numpy as np

from gpulab import dtypes
from gpulab.errors import NeedsFloatsError
from gpulab.ops.creation import as_tensor
from gpulab.ops.images.resampling import AxisMap, Taps, resample
from gpulab.ops.windows import Sizes, per_axis
from gpulab.tensors.tensor import Tensor

Factors = float | Sequence[float]

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_ANY_RANK = "nearest", "nearest-exact", "area"


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes [batch, channels, ...], with one to three further axes, to `size` or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear" or "area". With `align_corners`
    the centres of the corner pixels stay in place, and otherwise their outer edges do. `antialias` widens the filter
    when it shrinks an image.
    """
    x = as_tensor(input)
    _check(x, mode, align_corners, antialias)
    old = x.shape[2:]
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give either size or scale_factor")
    if size is not None:
        if recompute_scale_factor:
            raise ValueError("interpolate: recompute_scale_factor needs a scale_factor, not a size")
        new, factors = per_axis("interpolate", "size", size, len(old), 1), None
    else:
        factors = _checked_factors(scale_factor, old)
        new = tuple(math.floor(length * factor) for length, factor in zip(old, factors, strict=True))
    maps = []
    for axis, (length, new_length) in enumerate(zip(old, new, strict=True)):
        step = length / new_length if factors is None or recompute_scale_factor else 1 / factors[axis]
        if align_corners:
            step = (length - 1) / (new_length - 1) if new_length > 1 else 0.0
        if mode == "area":
            maps.append(AxisMap(length, new_length, _area_taps))
        elif mode in _ANY_RANK:
            maps.append(AxisMap(length, new_length, _nearest_taps, (step, mode == "nearest-exact")))
        elif antialias:
            maps.append(AxisMap(length, new_length, _antialiased_taps, (step, mode == "bicubic")))
        else:
            maps.append(AxisMap(length, new_length, _polynomial_taps, (step, mode == "bicubic", bool(align_corners))))
    if x.dtype is dtypes.uint8:
        return resample("interpolate", x.float(), maps).round().clamp(0, 255).to(x.dtype)
    return resample("interpolate", x, maps)


def _check(x: Tensor, mode: str, align_corners: bool | None, antialias: bool) -> None:
    if mode not in (*_ANY_RANK, *_RANKS):
        raise ValueError(f"interpolate: mode must be one of {', '.join((*_ANY_RANK, *_RANKS))}; got {mode!r}")
    if x.ndim - 2 not in ((_RANKS[mode],) if mode in _RANKS else (1, 2, 3)) or 0 in x.shape[2:]:
        further = _RANKS.get(mode, "1 to 3")
        raise ValueError(f"interpolate: mode {mode!r} needs [batch, channels] and {further} more axes, got {x.shape}")
    if not x.dtype.is_floating_point and x.dtype is not dtypes.uint8:
        raise NeedsFloatsError("interpolate", x.dtype)
    if align_corners is not None and mode in _ANY_RANK:
        raise ValueError(f"interpolate: align_corners is for {', '.join(_RANKS)}; mode {mode!r} has no use for it")
    if antialias and _RANKS.get(mode) != 2:
        raise ValueError(f"interpolate: antialias is for bilinear and bicubic, not for mode {mode!r}")


def _checked_factors(given: Factors | None, sizes: Sequence[int]) -> list[float]:
    factors = list(given) if isinstance(given, (tuple, list)) else [given] * len(sizes)
    if len(factors) != len(sizes) or not all(
        isinstance(factor, numbers.Real) and 1 <= size * float(factor) < math.inf
        for size, factor in zip(sizes, factors, strict=True)
    ):
        raise ValueError(f"interpolate: scale_factor={given!r} must leave a pixel on each axis of {tuple(sizes)}")
    return [float(factor) for factor in factors]  # type: ignore[arg-type]


def _nearest_taps(size: int, new_size: int, step: float, from_centres: bool) -> Taps:
    # In float32, whose rounding decides the pixel where a position falls on an edge.
    positions = (np.arange(new_size, dtype=np.float32) + np.float32(from_centres / 2)) * np.float32(step)
    return np.minimum(positions.astype(np.int64), size - 1)[:, None], np.ones(1)


def _area_taps(size: int, new_size: int) -> Taps:
    index = np.arange(new_size)[:, None]
    start, end = index * size // new_size, -(-(index + 1) * size // new_size)
    sources = start + np.arange((end - start).max())
    return sources, (sources < end) / (end - start)


def _filter(distances: np.ndarray, cubic: bool, a: float) -> np.ndarray:
    """The triangle, or Keys' cubic convolution with slope `a` at distance 1."""
    d = np.abs(distances)
    if not cubic:
        return np.maximum(1 - d, 0)
    return np.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, (d < 2) * a * (((d - 5) * d + 8) * d - 4))


def _polynomial_taps(size: int, new_size: int, step: float, cubic: bool, align_corners: bool) -> Taps:
    index = np.arange(new_size)[:, None]
    if size == new_size and not cubic:
        step = 1.0  # as in PyTorch, even if the factor was a little over 1
    positions = index * step if align_corners else (index + 0.5) * step - 0.5
    sources = np.floor(positions).astype(np.int64) + (np.arange(-1, 3) if cubic else np.arange(2))
    return sources.clip(0, size - 1), _filter(sources - positions, cubic, -0.75)


def _antialiased_taps(size: int, new_size: int, step: float, cubic: bool) -> Taps:
    """As in Pillow: the filter is stretched over the step, cut off at the border, and scaled to sum to one."""
    positions, stretch = (np.arange(new_size)[:, None] + 0.5) * step - 0.5, max(step, 1.0)
    reach = math.ceil(stretch * (1 + cubic))
    sources = np.floor(positions).astype(np.int64) + np.arange(1 - reach, reach + 1)
    weights = _filter((sources - positions) / stretch, cubic, -0.5) * (sources >= 0) * (sources < size)
    return sources, weights / weights.sum(1, keepdims=True)

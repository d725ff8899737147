"""Draws from distributions whose parameters may be tensors. A bad probability raises at the next read."""

from __future__ import annotations

import math
from typing import Any

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.ops.creation import as_shape
from gpulab.ops.elementwise.operators import Operand, floating, operands, where
from gpulab.ops.indexing.lookup import require
from gpulab.ops.random import draw, rand, randint, randn
from gpulab.ops.sort.counting import searchsorted
from gpulab.ops.sort.scans import scan
from gpulab.tensors.generator import Generator
from gpulab.tensors.mapping import broadcast_shapes
from gpulab.tensors.tensor import Shape, Tensor


def _exponential(op: str, shape: Shape, generator: Generator | None) -> Tensor:
    """With mean one. Its uniform numbers are midpoints, so it is never zero or infinite."""
    return -(draw(op, "uniform", shape, dtypes.float32, generator, 23) + 2**-24).log()


def bernoulli(input: Tensor, p: Operand | None = None, *, generator: Generator | None = None) -> Tensor:
    """Ones with the probabilities in `input`, or with probability p, and otherwise zeros."""
    chance = input if p is None else p
    if isinstance(chance, Tensor):
        require("bernoulli", ((chance >= 0) & (chance <= 1)).all(), "probabilities must be between 0 and 1")
    elif not 0 <= chance <= 1:
        raise ValueError(f"bernoulli: p must be between 0 and 1, got {chance}")
    return (rand(input.shape, generator=generator) < chance).to(input.dtype)


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Positions of the last axis, drawn in proportion to its weights."""
    size = input.shape[-1] if input.ndim in (1, 2) else 0
    if not size or num_samples < 1 or (num_samples > size and not replacement):
        how = "with" if replacement else "without"
        raise ValueError(f"multinomial: cannot draw {num_samples} {how} replacement from shape {input.shape}")
    weights, rule = input.detach().float(), "weights must be finite and 0 or more, and not all 0"
    valid = (weights >= 0) & weights.isfinite()
    if replacement and num_samples > 1:
        # A scan rounds in no one order, so its sums are made to stand still over a weight of zero.
        ends = scan("multinomial", "amax", where(weights > 0, where(valid, weights, 0).cumsum(-1), 0), -1)
        require("multinomial", valid.all(-1) & (ends[..., -1] > 0), rule)
        darts = rand(*input.shape[:-1], num_samples, generator=generator) * ends[..., -1:]
        return searchsorted(ends, darts, right=True).clamp(max=size - 1)
    # Of exponential clocks that run at these rates, the order in which they ring is a draw without replacement.
    speeds = where(valid, weights / _exponential("multinomial", input.shape, generator), math.nan)
    best, order = speeds.max(-1, keepdim=True) if num_samples == 1 else speeds.topk(num_samples)
    require("multinomial", best[..., 0] > 0, rule)
    return order


def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Any = None,
    *,
    dtype: DType | None = None,
    requires_grad: bool = False,
    device: Any = None,
    generator: Generator | None = None,
) -> Tensor:
    """Normal numbers of these means and deviations. No gradient reaches those; `mean + std * randn` has one."""
    found, natural = operands("normal", mean, std)
    centre, spread = (x.detach() if isinstance(x, Tensor) else x for x in found)
    if isinstance(spread, Tensor):
        require("normal", (spread >= 0).all(), "std must be 0 or more")
    elif spread < 0:
        raise ValueError(f"normal: std must be 0 or more, got {spread}")
    shapes = [x.shape for x in found if isinstance(x, Tensor)] if size is None else [as_shape("normal", (size,))]
    noise = randn(broadcast_shapes("normal", *shapes), device=device, generator=generator)
    return (noise * spread + centre).to(dtype or floating(natural)).requires_grad_(requires_grad)


def bernoulli_(input: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fills the tensor with ones with probability p, and otherwise zeros."""
    return input.copy_(bernoulli(input, p, generator=generator))


def exponential_(input: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fills the tensor with exponential numbers, whose mean is 1 / lambd."""
    if lambd <= 0:
        raise ValueError(f"exponential_: the rate must be positive, got {lambd}")
    return input.copy_(_exponential("exponential_", input.shape, generator) / lambd)


def log_normal_(input: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None) -> Tensor:
    """Fills the tensor with numbers whose logarithms are normal."""
    return input.copy_(normal(mean, std, input.shape, generator=generator).exp())


def random_(
    input: Tensor, low: int | None = None, to: int | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Fills the tensor with whole numbers: `random_([low,] to)`, by default up to the last that its type holds."""
    dtype = input.dtype
    exact = (
        int(2 / dtypes.finfo(dtype).eps) if dtype.is_floating_point else min(int(dtypes.limits(dtype)[1]), 2**63 - 2)
    )
    ends = (low or 0, to) if to is not None else (0, exact + 1 if low is None else low)
    return input.copy_(randint(*ends, input.shape, dtype, generator=generator))

"""Weighted sums of pixels that tensors name: the op behind `grid_sample`."""

from __future__ import annotations

import math
from typing import Any

from gpulab import dtypes
from gpulab.arithmetic import ceil_div, power_of_two_above
from gpulab.graph import record
from gpulab.ops.creation import zeros
from gpulab.ops.images.padding import pad
from gpulab.ops.indexing.lookup import put_rows, take_rows
from gpulab.ops.sort.ordering import THREADS
from gpulab.ops.windows import bindable_parts
from gpulab.tensors.launch import launch
from gpulab.tensors.mapping import apply, copy, fill
from gpulab.tensors.tensor import Tensor, allocate, dense_strides, narrowed

_MOST_LANES = 32  # that share the channels of one position


def blend(op: str, x: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """[images, pixels, channels] at the `sources` of [images, taps, positions], weighted and summed over the taps.

    The source after the last pixel stands for zeros. The result, [images, positions, channels], lies in x's order.
    """
    (images, pixels, channels), (_, taps, positions) = x.shape, sources.shape
    shape = images, positions, channels
    out = _launch(op, x, sources, weights=weights, y=allocate(shape, x.dtype, dense_strides(shape, x.strides)))

    def backward(g: Tensor, x: Tensor, sources: Tensor, weights: Tensor) -> tuple[Any, ...]:
        def input_grad() -> Tensor:
            shares = allocate((images, taps, positions, channels), dtypes.float32)
            by_pixel = g if g.strides[2] == 1 else copy(g)
            apply("mul", by_pixel.unsqueeze(1), weights.unsqueeze(3), dtype=shares.dtype, out=shares, name=f"{op}_grad")
            sums = put_rows(
                f"{op}_grad", zeros(images, pixels + 1, channels), sources.flatten(1), shares.flatten(1, 2), True
            )
            return copy(narrowed(sums, 1, 0, pixels), out=allocate(x.shape, x.dtype, dense_strides(x.shape, x.strides)))

        return (
            input_grad,
            None,
            lambda: _launch(f"{op}_grad", x, sources, g=g, dweights=allocate(weights.shape, dtypes.float32)),
        )

    def twin(x: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
        values = take_rows(op, pad(x, (0, 0, 0, 1)), sources.flatten(1)).reshape(images, taps, positions, channels)
        return (values * weights.unsqueeze(3)).sum(1).to(x.dtype)

    return record(op, out, (x, sources, weights), backward, (x, sources, weights), twin=twin)


def _launch(name: str, x: Tensor, sources: Tensor, **others: Tensor) -> Tensor:
    """Gives the last of the `others`, which is the one that it fills."""
    (_, pixels, channels), (_, taps, positions), out = x.shape, sources.shape, [*others.values()][-1]
    if not x.numel():
        return fill(out, 0)
    team = min(power_of_two_above(ceil_div(channels, 4)), _MOST_LANES) if x.strides[2] == 1 else 1
    for parts in bindable_parts(x, sources, *others.values()):
        images = len(parts[0])
        launch(
            "images/blend",
            name,
            (ceil_div(images * positions * team, THREADS),),
            2 * math.prod((images, taps, positions, channels)),
            **dict(zip(("x", "sources", *others), parts, strict=True)),
            images=images,
            pixels=pixels,
            positions=positions,
            channels=channels,
            TAPS=taps,
            TEAM=team,
            THREADS=THREADS,
        )
    return out

"""The short causal convolution that Gated DeltaNet-2 runs over its queries, keys and values."""

from __future__ import annotations

import math
from typing import Any

from gpulab import dtypes
from gpulab.graph import needs_gradient, record
from gpulab.ops.joining import cat
from gpulab.ops.reductions import reduce
from gpulab.runtime import device as runtime
from gpulab.tensors.launch import fits_binding, launch
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor, allocate, permuted

_THREADS = 64


def short_convolution(
    x: Tensor, weight: Tensor, history: Tensor | None = None, lengths: Tensor | None = None
) -> Tensor:
    """Each channel of x [batch, tokens, channels] convolved causally with its row of weight [channels, taps].

    `history` [batch, taps - 1, channels] holds the tokens before the first, which are otherwise zero. It takes no
    gradient, and is moved on in place to the end of x, or to each sequence's true length in `lengths`.
    """
    batch, tokens, channels = x.shape
    taps = weight.shape[1]
    if batch > 1 and not fits_binding(x):
        halves = slice(batch // 2), slice(batch // 2, batch)
        parts = [[None if t is None else t[half] for t in (x, history, lengths)] for half in halves]
        return cat([short_convolution(part, weight, *rest) for part, *rest in parts])  # type: ignore[arg-type]
    if not x.numel():
        return x.clone()
    # Long segments read fewer tokens twice and leave fewer partial sums; short ones fill a device sooner.
    segment = 16 if x.numel() >= runtime.current().info.cores * 16384 else min(4, tokens)
    segments = math.ceil(tokens / segment)
    grid = (math.ceil(batch * segments * math.ceil(channels / 4) / _THREADS),)
    sizes = {"batch": batch, "tokens": tokens, "channels": channels, "segments": segments}
    sizes |= {"THREADS": _THREADS, "SEGMENT": segment, "TAPS": taps, "HISTORY": taps - 1}

    y = allocate(x.shape, x.dtype)
    latest = None if history is None else allocate(history.shape, history.dtype)
    launch(
        "delta/short_convolution",
        "short_convolution",
        grid,
        2 * taps * x.numel(),
        x=x,
        history=history,
        weight=permuted(weight, (1, 0)),
        lengths=lengths,
        y=y,
        latest=latest,
        **sizes,
    )
    before = copy(history) if history is not None and needs_gradient(x, weight) else None
    if latest is not None:
        copy(latest, out=history, name="short_convolution_history")

    def backward(g: Tensor, x: Tensor, weight: Tensor, before: Tensor | None) -> tuple[Any, ...]:
        dx, partials = allocate(x.shape, x.dtype), allocate((batch * segments, taps, channels), dtypes.float32)
        launch(
            "delta/short_convolution_grad",
            "short_convolution_grad",
            grid,
            4 * taps * x.numel(),
            x=x,
            history=before,
            weight=permuted(weight, (1, 0)),
            dy=g,
            dx=dx,
            partial_dweight=partials,
            **sizes,
        )
        total = allocate(weight.shape, dtypes.float32)
        reduce("sum", partials, [0], permuted(total, (1, 0)), "short_convolution_grad_weight")
        return dx, total

    return record("short_convolution", y, (x, weight), backward, (x, weight, before))

"""Fused attention never stores its weights. For each form of it: their shape, and a way to compute that makes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gpulab import dtypes
from gpulab.graph import autocast, mode, no_grad
from gpulab.ops.attention.cache import KeyValueCache, cached_attention
from gpulab.ops.attention.dot_product import attention, dropout_seeds, plain_attention
from gpulab.ops.attention.flash import Options
from gpulab.ops.attention.packed import self_attention, unpacked
from gpulab.ops.creation import arange
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Shape, Tensor

Fused = Callable[..., Tensor]
Plain = tuple[Shape, Callable[[], Tensor]]
Unfused = Callable[..., Plain]  # it takes the fused function, and then that one's arguments


def _plainly(q: Tensor, k: Tensor, v: Tensor, options: Options, mask: Tensor | None, lengths: Tensor | None) -> Tensor:
    """As in the shaders, the operands are rounded to one type, and the scores stay in float32."""
    dtype = mode.autocast or dtypes.promote(q.dtype, dtypes.promote(k.dtype, v.dtype))
    q, k, v = (x.to(dtype).float() for x in (q, k, v))
    with autocast(False, dtypes.float32):
        return plain_attention(q, k, v, mask, options, lengths, dropout_seeds(q, options)).to(dtype)


def _separate(
    fused: Fused, q: Tensor, k: Tensor, v: Tensor, options: Options, mask: Tensor | None, lengths: Tensor | None = None
) -> Plain:
    return (*q.shape[:3], k.shape[2]), lambda: _plainly(q, k, v, options, mask, lengths)


def _packed(
    fused: Fused,
    qkv: Tensor,
    heads: int,
    frequencies: Sequence[float] | None,
    options: Options,
    mask: Tensor | None,
    lengths: Tensor | None,
    cache: KeyValueCache | None = None,
) -> Plain:
    batch, tokens = qkv.shape[:2]

    def afresh() -> Tensor:
        q, k, v = unpacked(qkv, heads, frequencies)
        return _plainly(q, k, v, options, mask, lengths).transpose(1, 2).contiguous()

    def from_cache() -> Tensor:
        """The fused call fills the cache, and its result keeps the graph that refuses a gradient."""
        assert cache is not None
        starts = copy(cache.filled)
        out = fused(qkv, heads, frequencies, options, mask, lengths, cache)
        with no_grad():
            visible = mask
            if options.causal:
                past = arange(cache.max_tokens) <= arange(tokens).unsqueeze(1) + starts.reshape(batch, 1, 1, 1)
                visible = past if mask is None else mask.where(past, False if mask.dtype is dtypes.bool else -math.inf)
            q = unpacked(qkv, heads, frequencies, starts)[0]
            mixed = _plainly(q, cache.keys, cache.values, options._replace(causal=False), visible, cache.filled)
            return copy(mixed.transpose(1, 2), out=out)

    if cache is None:
        return (batch, heads, tokens, tokens), afresh
    return (batch, heads, tokens, cache.max_tokens), from_cache


UNFUSED: dict[Fused, Unfused] = {attention: _separate, self_attention: _packed, cached_attention: _packed}

"""Attention and RoPE as a program runs them. A constant operand is looked at once, for a faster kernel that fits it."""

from __future__ import annotations

import math
from typing import NamedTuple

from gpulab import dtypes
from gpulab.graph import record_linear
from gpulab.nn import functional as F
from gpulab.ops.attention.flash import LARGEST_HEAD
from gpulab.ops.creation import ones
from gpulab.ops.joining import cat
from gpulab.ops.rope import rotated
from gpulab.tensors.tensor import Tensor

_HIDDEN = -1e9  # a score this low has no weight in float32, beside any score that a model could learn


class Mask(NamedTuple):
    tensor: Tensor | None
    queries: int
    keys: int
    filled: Tensor | None = None  # where the source replaced the scores, rather than adding to them
    is_causal: bool = False
    total: Tensor | None = None  # of each query's weights in the source: 1, or NaN if every score is -inf

    def simplified(self) -> Mask:
        """Without its tensor, if that hides nothing or just the future. It waits for the device."""
        if self.total is not None and not self.total.isnan().any().item():
            return self._replace(total=None).simplified()
        mask = self.tensor
        assert mask is not None
        seen, hidden = (mask, ~mask) if mask.dtype is dtypes.bool else (mask == 0, mask.float() <= _HIDDEN)
        if seen.all().item():
            return self._replace(tensor=None, filled=None)
        past = ones(self.queries, self.keys, dtype=dtypes.bool).tril()
        if seen.where(past, hidden).all().item():
            return self._replace(tensor=None, filled=None, is_causal=True)
        return self if self.filled is None or self.filled.all(-1).any().item() else self._replace(filled=None)


def spelled_mask(bias: Tensor, queries: int, keys: int, filled: Tensor | None, may_be_infinite: bool) -> Mask:
    """A query that sees no key gets zeros from the kernel, but NaN from a softmax, and that must not be hidden."""
    total = bias.detach().amax(-1, keepdim=True).softmax(-1) if may_be_infinite and bias.numel() else None
    return Mask(bias, queries, keys, filled, total=total)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if isinstance(mask, Mask) and mask.total is not None:
        result = attention(query, key, value, mask._replace(total=None), dropout_p, is_causal, scale, enable_gqa)
        return result * mask.total.to(result.dtype)
    if isinstance(mask, Mask):
        if mask.filled is not None:  # a query whose every score was replaced, as padding's are, has no say
            query = query.masked_fill(mask.filled.all(-1, keepdim=True), 0)
        is_causal, mask = is_causal or mask.is_causal, mask.tensor
    if max(query.shape[-1], value.shape[-1]) <= LARGEST_HEAD:
        return F.scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = (query @ key.mT).float() * (query.shape[-1] ** -0.5 if scale is None else scale)
    for each in (mask, ones(scores.shape[-2:], dtype=dtypes.bool).tril() if is_causal else None):
        if each is not None:
            scores = scores.where(each, -math.inf) if each.dtype is dtypes.bool else scores + each
    return F.dropout(scores.softmax(-1), dropout_p).to(value.dtype) @ value


class Angles(NamedTuple):
    cos: Tensor
    sin: Tensor
    table: Tensor | None = None

    def simplified(self) -> Angles:
        """With the RoPE kernel's table, if each channel has its partner's angle. It waits for the device."""
        cos, sin = self.cos.chunk(2, -1), self.sin.chunk(2, -1)
        is_rope = cos[0].equal(cos[1]) and sin[0].equal(sin[1])
        return self._replace(table=cat([cos[0], sin[0]], -1).float()) if is_rope else self


def rotary(x: Tensor, angles: Angles) -> Tensor:
    if (table := angles.table) is not None:
        return record_linear("rope", x, lambda x: rotated(x, table), lambda g: rotated(g, table, -1.0, "rope_grad"))
    first, second = x.chunk(2, -1)
    return x * angles.cos + cat([-second, first], -1) * angles.sin

"""Multi-head self-attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpulab.dtypes import DType
from gpulab.errors import type_name
from gpulab.graph import mode
from gpulab.nn.linear import Linear
from gpulab.nn.parameters import Composite
from gpulab.ops.attention.cache import KeyValueCache, cached_attention
from gpulab.ops.attention.dot_product import attention_weights, checked_dropout, checked_mask
from gpulab.ops.attention.flash import LARGEST_HEAD, Options
from gpulab.ops.attention.packed import self_attention, unpacked
from gpulab.ops.creation import arange, as_tensor
from gpulab.ops.rope import frequencies_of
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor


class SelfAttention(Composite):
    """Multi-head self-attention on [batch, tokens, embed_dim]: causal and with RoPE, unless told otherwise.

    One matmul, `qkv`, makes the queries, the keys and the values, in that order; flash attention mixes the tokens;
    and `out` joins the heads. With fewer `num_kv_heads`, each key/value head serves several query heads. `bias` is for
    both matmuls, unless `out_bias` differs. `rope_frequencies` replaces `rope_base ** (-2i / head_dim)`. `dropout`
    drops attention weights in training.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        bias: bool = False,
        causal: bool = True,
        rope: bool = True,
        rope_base: float = 10000.0,
        dropout: float = 0.0,
        head_dim: int | None = None,
        scale: float | None = None,
        out_bias: bool | None = None,
        rope_frequencies: Sequence[float] | None = None,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        if min(num_heads, num_kv_heads) < 1 or num_heads % num_kv_heads:
            raise ValueError(f"SelfAttention: {num_heads} heads cannot be shared among {num_kv_heads} key/value heads")
        if head_dim is None and embed_dim % num_heads:
            raise ValueError(f"SelfAttention: {embed_dim} channels cannot be split into {num_heads} equal heads")
        head_dim = embed_dim // num_heads if head_dim is None else head_dim
        if not 0 < head_dim <= LARGEST_HEAD:
            raise ValueError(f"SelfAttention: a head has from 1 to {LARGEST_HEAD} channels, got {head_dim}")
        if scale is not None and not scale > 0:
            raise ValueError(f"SelfAttention: scale must be positive, got {scale}")
        if rope_frequencies is not None and 2 * len(rope_frequencies) != head_dim:
            raise ValueError(f"SelfAttention: {len(rope_frequencies)} frequencies do not fit heads of {head_dim}")
        self.embed_dim, self.num_heads, self.num_kv_heads, self.head_dim = embed_dim, num_heads, num_kv_heads, head_dim
        self.causal, self.rope, self.rope_base, self.scale = causal, rope, rope_base, scale
        self.dropout = checked_dropout("SelfAttention", dropout)
        self._given_frequencies = None if rope_frequencies is None else tuple(map(float, rope_frequencies))
        self._frequencies()  # refuses an odd head size now
        self.qkv = Linear(embed_dim, (num_heads + 2 * num_kv_heads) * head_dim, bias, device, dtype)
        self.out = Linear(num_heads * head_dim, embed_dim, bias if out_bias is None else out_bias, device, dtype)

    def new_cache(self, batch: int, max_tokens: int, dtype: DType | None = None) -> KeyValueCache:
        """An empty cache, by default in the type that the layer computes in."""
        dtype = dtype or mode.autocast or self.qkv.weight.dtype
        return KeyValueCache(batch, self.num_kv_heads, max_tokens, self.head_dim, dtype)

    def forward(
        self,
        x: Tensor,
        cache: KeyValueCache | None = None,
        lengths: Any = None,
        attn_mask: Any = None,
        need_weights: bool = False,
    ) -> Any:
        """With a `cache`, x follows the tokens that it holds, and joins them.

        `lengths` are the true lengths of right-padded sequences. `attn_mask` is as in
        `F.scaled_dot_product_attention`. With `need_weights` the result is a pair, whose second is the weights before
        dropout, as [batch, heads, tokens, keys]. With a cache, `keys` there and in the mask is its `max_tokens`.
        """
        x = as_tensor(x)
        if x.ndim != 3 or x.shape[2] != self.embed_dim:
            raise ValueError(f"SelfAttention: needs [batch, tokens, {self.embed_dim}], got shape {x.shape}")
        (batch, tokens, _), heads = x.shape, self.num_heads
        lengths = None if lengths is None else checked_lengths("SelfAttention", lengths, batch, tokens)
        keys = tokens if cache is None else self._checked(cache, batch, tokens).max_tokens
        mask = None if attn_mask is None else checked_mask("SelfAttention", attn_mask, (batch, heads, tokens, keys))
        options = Options(self.scale or self.head_dim**-0.5, self.causal, self.dropout * (self.training and not cache))
        starts = copy(cache.filled) if cache and need_weights else None

        qkv = self.qkv(x).reshape(batch, tokens, heads + 2 * self.num_kv_heads, self.head_dim)
        arguments = qkv, heads, self._frequencies(), options, mask, lengths
        mixed = self_attention(*arguments) if cache is None else cached_attention(*arguments, cache)
        y = self.out(mixed.reshape(batch, tokens, heads * self.head_dim))
        if not need_weights:
            return y

        q, k, _ = unpacked(qkv, heads, self._frequencies(), 0 if starts is None else starts)
        ends, first = lengths, 0 if starts is None else starts.reshape(batch, 1, 1, 1)
        if cache is not None:
            k, ends = cache.keys, cache.filled
        real = None if ends is None else arange(keys) < ends.reshape(batch, 1, 1, 1)
        past = arange(keys) <= arange(tokens).unsqueeze(1) + first if self.causal else None
        return y, attention_weights(q, k, options.scale, mask, real, past)

    def _frequencies(self) -> tuple[float, ...] | None:
        if not self.rope:
            return None
        return self._given_frequencies or frequencies_of("SelfAttention", self.head_dim, self.rope_base)

    def _checked(self, cache: KeyValueCache, batch: int, tokens: int) -> KeyValueCache:
        if not isinstance(cache, KeyValueCache):
            raise TypeError(f"SelfAttention: cache must come from new_cache(), got {type_name(cache)}")
        if cache.keys.shape != (batch, self.num_kv_heads, cache.max_tokens, self.head_dim) or tokens > cache.max_tokens:
            raise ValueError(f"SelfAttention: {batch} sequences of {tokens} tokens do not fit {cache}")
        return cache


def checked_lengths(layer: str, lengths: Any, batch: int, tokens: int) -> Tensor:
    """Lengths as a tensor. Those that come as one are not read here, and the shaders clamp them."""
    given, lengths = lengths, as_tensor(lengths)
    if not lengths.dtype.is_integer or lengths.shape != (batch,):
        raise ValueError(f"{layer}: lengths must be {batch} whole numbers, got {lengths.dtype} {lengths.shape}")
    if given is not lengths and not all(0 <= length <= tokens for length in given):
        raise ValueError(f"{layer}: lengths must be between 0 and {tokens}, got {[int(length) for length in given]}")
    return lengths

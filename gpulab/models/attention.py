"""What some families add to self-attention: a sliding window, and a norm for each query and key head."""

from __future__ import annotations

from typing import Any

from gpulab import dtypes, nn
from gpulab.ops.attention.cache import KeyValueCache
from gpulab.ops.creation import arange, as_tensor
from gpulab.ops.joining import cat
from gpulab.tensors.tensor import Tensor


class WindowedAttention(nn.SelfAttention):
    """Causal self-attention in which a token sees itself and the `window - 1` before it."""

    def __init__(self, *args: Any, window: int, **options: Any) -> None:
        super().__init__(*args, **options)
        if window < 1:
            raise ValueError(f"WindowedAttention: the window must hold at least one token, got {window}")
        self.window = window

    def forward(
        self,
        x: Tensor,
        cache: KeyValueCache | None = None,
        lengths: Any = None,
        attn_mask: Any = None,
        need_weights: bool = False,
    ) -> Any:
        tokens = x.shape[-2]
        if (keys := tokens if cache is None else cache.max_tokens) > self.window:
            places = arange(tokens, dtype=dtypes.int32).unsqueeze(1)
            places = places if cache is None else places + cache.filled.reshape(-1, 1, 1, 1)
            recent = arange(keys, dtype=dtypes.int32) > places - self.window
            given = None if attn_mask is None else as_tensor(attn_mask)
            hidden = False if given is None or given.dtype is dtypes.bool else -float("inf")
            attn_mask = recent if given is None else given.where(recent, hidden)
        return super().forward(x, cache, lengths, attn_mask, need_weights)


class NormedProjection(nn.Linear):
    """The `qkv` of an attention layer, followed by an RMS norm of each query head and each key head."""

    def __init__(self, attention: nn.SelfAttention, eps: float) -> None:
        plain = attention.qkv
        super().__init__(plain.in_features, plain.out_features, plain.bias is not None)
        self.heads = attention.num_heads, attention.num_kv_heads, attention.num_kv_heads
        self.q_norm, self.k_norm = nn.RMSNorm(attention.head_dim, eps), nn.RMSNorm(attention.head_dim, eps)

    def forward(self, input: Tensor) -> Tensor:
        q, k, v = super().forward(input).unflatten(-1, (sum(self.heads), -1)).split(self.heads, -2)
        return cat([self.q_norm(q), self.k_norm(k), v], -2).flatten(-2)

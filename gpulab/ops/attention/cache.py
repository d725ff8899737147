"""The keys and values of earlier tokens, and attention that carries on from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from gpulab import dtypes
from gpulab.arithmetic import ceil_div
from gpulab.dtypes import DType
from gpulab.graph import record
from gpulab.ops.attention import flash
from gpulab.ops.attention.flash import Operands, Options
from gpulab.ops.attention.packed import by_head, parts_of, rotated_together
from gpulab.ops.creation import zeros
from gpulab.ops.rope import angle_table
from gpulab.tensors.launch import launch
from gpulab.tensors.mapping import fill
from gpulab.tensors.tensor import Tensor, allocate

_THREADS = 128


class KeyValueCache:
    """`keys` (after RoPE) and `values` as [batch, kv_heads, max_tokens, dim], and `filled`, each sequence's count.

    All three change in place on the device. Going past `max_tokens` raises IndexError at the next read.
    """

    def __init__(self, batch: int, kv_heads: int, max_tokens: int, dim: int, dtype: DType) -> None:
        if max_tokens < 1:
            raise ValueError(f"KeyValueCache: max_tokens must be positive, got {max_tokens}")
        self.keys, self.values = (zeros(batch, kv_heads, max_tokens, dim, dtype=dtype) for _ in range(2))
        self.filled = zeros(batch, dtype=dtypes.int32)

    @property
    def max_tokens(self) -> int:
        return self.keys.shape[2]

    def reset(self) -> None:
        """Forgets every token."""
        fill(self.filled, 0)

    def __repr__(self) -> str:
        return f"KeyValueCache(shape={self.keys.shape}, dtype={self.keys.dtype})"


def cached_attention(
    qkv: Tensor,
    heads: int,
    frequencies: Sequence[float] | None,
    options: Options,
    mask: Tensor | None,
    lengths: Tensor | None,
    cache: KeyValueCache,
) -> Tensor:
    """`packed.self_attention` for tokens that follow those in the cache, and join them."""
    batches, tokens, _, dim = qkv.shape
    out = allocate((batches, tokens, heads, dim), qkv.dtype)
    if not out.numel():
        return out
    q, k, v = parts_of(qkv, heads)
    angles = None if frequencies is None else angle_table(frequencies, tokens, dtypes.float32, starts=cache.filled)
    places = {"starts": cache.filled, "lengths": lengths}
    caches = {"k_cache": cache.keys, "v_cache": cache.values}
    operands: Operands = {"k": cache.keys, "v": cache.values, "mask": mask, "result": by_head(out), **places}
    if tokens == 1:
        flash.decode(operands | caches | {"q": q, "new_k": k, "new_v": v, "angles": angles}, options)
    else:
        if angles is not None:
            q, k = rotated_together(qkv, heads, angles)
        for part in flash.parts({"k": k, "new_v": v, **places, **caches}):
            k = part.pop("k")
            launch(
                "attention/append",
                "cache_append",
                (ceil_div(tokens * ceil_div(dim, 4), _THREADS), k.shape[1], k.shape[0]),
                new_k=k,
                **part,
                batches=k.shape[0],
                heads=k.shape[1],
                tokens=tokens,
                capacity=cache.max_tokens,
                dim=dim,
                THREADS=_THREADS,
            )
        flash.forward(operands | {"q": q}, options, flash.variant_for(q, cache.keys, cache.values, options))
    launch(
        "attention/advance",
        "KeyValueCache",
        (ceil_div(batches, _THREADS),),
        filled=cache.filled,
        lengths=lengths,
        batches=batches,
        tokens=tokens,
        capacity=cache.max_tokens,
        THREADS=_THREADS,
    )
    return record("attention", out, (qkv,), _no_gradient)


def _no_gradient(g: Tensor) -> NoReturn:
    raise RuntimeError("backward: gradients do not flow through a key/value cache; call the layer without one to train")

"""Self-attention on the result of one q, k, v projection, with no copy on the way in or out.

`qkv` is [batch, tokens, heads + 2 * kv_heads, dim], and the result is [batch, tokens, heads, dim].
"""

from __future__ import annotations

from collections.abc import Sequence

from gpulab import dtypes
from gpulab.graph import needs_gradient, record
from gpulab.ops.attention import flash
from gpulab.ops.attention.dot_product import attention, dropout_seeds, plain_attention
from gpulab.ops.attention.flash import Operands, Options
from gpulab.ops.rope import angle_table, rope, rotated
from gpulab.tensors.tensor import Tensor, allocate, narrowed, permuted


def by_head(x: Tensor) -> Tensor:
    return permuted(x, (0, 2, 1, 3))


def parts_of(qkv: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of q, k and v as [batch, heads, tokens, dim], outside the autograd graph."""
    whole, kv_heads = by_head(qkv), (qkv.shape[2] - heads) // 2
    return (
        narrowed(whole, 1, 0, heads),
        narrowed(whole, 1, heads, kv_heads),
        narrowed(whole, 1, heads + kv_heads, kv_heads),
    )


def rotated_together(qkv: Tensor, heads: int, angles: Tensor) -> tuple[Tensor, Tensor]:
    """q and k after RoPE, from one dispatch, outside the autograd graph."""
    kv_heads = (qkv.shape[2] - heads) // 2
    both = rotated(narrowed(by_head(qkv), 1, 0, heads + kv_heads), angles)
    return narrowed(both, 1, 0, heads), narrowed(both, 1, heads, kv_heads)


def unpacked(qkv: Tensor, heads: int, frequencies: Sequence[float] | None, offset: int | Tensor = 0) -> list[Tensor]:
    """q and k after RoPE, and v, from plain ops that autograd records."""
    kv_heads = (qkv.shape[2] - heads) // 2
    q, k, v = qkv.transpose(1, 2).split([heads, kv_heads, kv_heads], 1)
    return [x if frequencies is None else rope(x, offset=offset, frequencies=frequencies) for x in (q, k)] + [v]


def self_attention(
    qkv: Tensor,
    heads: int,
    frequencies: Sequence[float] | None,
    options: Options,
    mask: Tensor | None,
    lengths: Tensor | None,
) -> Tensor:
    shape, dtype = qkv.shape, qkv.dtype
    batches, tokens, _, dim = shape
    # The shaders rotate whole groups of four channels.
    if (frequencies is not None and dim % 8) or needs_gradient(mask) or not qkv.numel():
        q, k, v = unpacked(qkv, heads, frequencies)
        return attention(q, k, v, options, mask, lengths).transpose(1, 2)

    q, k, v = parts_of(qkv, heads)
    variant = flash.variant_for(q, k, v, options)
    angles, rotates = None, frequencies is not None and variant.folds_rope(dim)
    if frequencies is not None:
        angles = angle_table(frequencies, tokens, dtype if rotates else dtypes.float32)
        if not rotates:
            q, k = rotated_together(qkv, heads, angles)
    out = allocate((batches, tokens, heads, dim), dtype)
    operands: Operands = {"q": q, "k": k, "v": v, "mask": mask, "lengths": lengths, "seeds": dropout_seeds(q, options)}
    operands |= {"result": by_head(out), "angles": angles}
    if needs_gradient(qkv):
        operands["softmax"] = allocate((batches, heads, 2, tokens), dtypes.float32)
    flash.attend(operands if rotates else operands | {"angles": None}, options, variant)
    names, seeds = list(operands), operands["seeds"]

    def backward(g: Tensor, *saved: Tensor) -> tuple[Tensor]:
        grad = allocate(shape, dtype)
        known: Operands = dict(zip(names, saved, strict=True))
        known |= dict(zip(("q_grad", "k_grad", "v_grad"), parts_of(grad, heads), strict=True))
        flash.backward(known | {"out_grad": by_head(g)}, options, variant, rotates)
        return (grad,)

    def twin(qkv: Tensor) -> Tensor:
        q, k, v = unpacked(qkv, heads, frequencies)
        return plain_attention(q, k, v, mask, options, lengths, seeds).transpose(1, 2)

    return record("attention", out, (qkv,), backward, list(operands.values()), twin=twin)

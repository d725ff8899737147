"""`scaled_dot_product_attention`, and the plain formula that it equals."""

from __future__ import annotations

import functools
import math
from typing import Any

from gpulab import dtypes
from gpulab.graph import StandIn, matmul_operands, needs_gradient, record
from gpulab.ops.attention import flash
from gpulab.ops.attention.flash import Operands, Options
from gpulab.ops.creation import arange, as_tensor, zeros
from gpulab.ops.elementwise.operators import where
from gpulab.ops.joining import repeat_interleave
from gpulab.ops.random import randint
from gpulab.tensors.mapping import apply, broadcast_shapes, positions
from gpulab.tensors.tensor import Shape, Tensor, allocate, dense_strides

_OP = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(scale * query @ key.mT + attn_mask) @ value, as flash attention: the scores are never stored.

    The shapes are [..., heads, tokens, dim], with heads of up to 256 channels. `scale` is dim ** -0.5 by default. A
    boolean mask is True where a query may look, and any other is added to the scores. With `is_causal`, query i sees
    keys up to i. With `enable_gqa`, each key/value head serves several query heads in a row. A query that sees no key
    gives zeros.
    """
    query, key, value = as_tensor(query), as_tensor(key), as_tensor(value)
    leading, kv_heads = _check_shapes(query, key, value, enable_gqa)
    batch, heads = (leading[:-1], leading[-1]) if leading else ((), 1)
    queries, keys = query.shape[-2], key.shape[-2]
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else float(scale)
    if not scale > 0:  # the shaders take the largest q . k for the largest score
        query, scale = query * scale, 1.0
    mask = None if attn_mask is None else checked_mask(_OP, attn_mask, (*leading, queries, keys))

    def four_axes(x: Tensor, heads: int) -> Tensor:
        shape = (math.prod(batch), heads, *x.shape[-2:])
        return x if x.shape == shape else x.expand(*batch, *shape[1:]).reshape(shape)

    out = attention(
        four_axes(query, heads),
        four_axes(key, kv_heads),
        four_axes(value, kv_heads),
        Options(scale, bool(is_causal), checked_dropout(_OP, dropout_p)),
        None if mask is None else four_axes(mask, heads),
    )
    return out if len(leading) == 2 else out.reshape(*leading, *out.shape[-2:])


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[Shape, int]:
    """The result's axes before the tokens, and the number of key/value heads."""
    shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ValueError(f"{_OP}: needs [..., tokens, dim], got {shapes}")
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(f"{_OP}: query and key need one head size, and key and value one length; got {shapes}")
    if not query.shape[-1] or max(query.shape[-1], value.shape[-1]) > flash.LARGEST_HEAD:
        raise ValueError(f"{_OP}: a head has from 1 to {flash.LARGEST_HEAD} channels, got {shapes}")
    shared = broadcast_shapes(_OP, key.shape[:-2], value.shape[:-2])
    heads, kv_heads = (1, *query.shape[:-2])[-1], (1, *shared)[-1]
    if 1 not in (heads, kv_heads) and heads != kv_heads:
        if not (grouped and kv_heads and heads % kv_heads == 0):
            hint = "the former must be a multiple of the latter" if grouped else "pass enable_gqa=True to group them"
            raise ValueError(f"{_OP}: {heads} query heads and {kv_heads} key/value heads: {hint}; got {shapes}")
        shared = (*shared[:-1], 1)
    return broadcast_shapes(_OP, query.shape[:-2], shared), kv_heads


def checked_mask(op: str, mask: Any, scores: Shape) -> Tensor:
    """The mask, expanded to the shape of the scores."""
    mask = as_tensor(mask)
    if mask.dtype.is_integer:
        raise TypeError(f"{op}: a mask is boolean, or floating-point to be added; convert this integer one with bool()")
    if mask.ndim > len(scores) or any(
        own not in (1, size) for own, size in zip(mask.shape[::-1], scores[::-1], strict=False)
    ):
        raise ValueError(f"{op}: a mask of shape {mask.shape} does not broadcast to the scores' shape {scores}")
    return mask.expand(scores)


def checked_dropout(op: str, probability: float) -> float:
    if not 0 <= probability <= 1:
        raise ValueError(f"{op}: the dropout probability must be between 0 and 1, got {probability}")
    return float(probability)


def dropout_seeds(q: Tensor, options: Options) -> Tensor | None:
    return randint(2**31 - 1, q.shape[:2]) if options.dropout else None


def attention(
    query: Tensor, key: Tensor, value: Tensor, options: Options, mask: Tensor | None, lengths: Tensor | None = None
) -> Tensor:
    """Attention on checked tensors of four axes. Results and gradients lie in memory as their inputs do."""
    q, k, v = matmul_operands(_OP, query, key, value)
    variant, wants_mask_grad = flash.variant_for(q, k, v, options), needs_gradient(mask)
    shape = (*q.shape[:3], v.shape[3])
    operands: Operands = {"q": q, "k": k, "v": v, "mask": mask, "lengths": lengths, "seeds": dropout_seeds(q, options)}
    operands["result"] = out = allocate(shape, q.dtype, dense_strides(shape, q.strides))
    if needs_gradient(query, key, value, mask):
        operands["softmax"] = allocate((*q.shape[:2], 2, q.shape[2]), dtypes.float32)
    flash.attend(operands, options, variant)
    names, empty = list(operands), not (out.numel() and k.numel())
    layouts = [(x.shape, x.dtype, dense_strides(x.shape, x.strides)) for x in (query, key, value)]

    def backward(g: Tensor, *saved: Tensor) -> tuple[Any, ...]:
        if empty:
            return *(zeros(shape) for shape, *_ in layouts), None
        known: Operands = dict(zip(names, saved, strict=True))
        grads: Operands = {f"{name}_grad": allocate(*layout) for name, layout in zip("qkv", layouts, strict=True)}
        grads["mask_grad"] = zeros(saved[names.index("mask")].shape) if wants_mask_grad else None
        flash.backward(known | grads | {"out_grad": g}, options, variant, rotates=False)
        return tuple(grads.values())

    saved = operands | {"q": StandIn(q, query), "k": StandIn(k, key), "v": StandIn(v, value)}
    twin = functools.partial(plain_attention, options=options, lengths=lengths, seeds=operands["seeds"])
    return record(_OP, out, (query, key, value, mask), backward, list(saved.values()), twin=twin)


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, lengths: Tensor | None, seeds: Tensor | None
) -> Tensor:
    """`attention` from plain ops. From the same `seeds` it drops the same weights as `dropout_factor` in flash.glsl."""
    keys = arange(k.shape[2])
    real = None if lengths is None else keys < lengths.reshape(-1, 1, 1, 1)
    past = keys <= arange(q.shape[2]).unsqueeze(1) if options.causal else None
    weights = attention_weights(q, k, options.scale, mask, real, past)
    if seeds is not None:
        key, query = (positions(weights.shape, strides) for strides in ((0, 0, 0, 1), (0, 0, 1, 0)))
        kinds = ("int",) * 4 + ("float",)
        draws = apply("uniform", key, seeds[..., None, None], query, 24, dtype=dtypes.float32, kinds=kinds)
        weights = where(draws < options.dropout, 0.0, weights / (1 - options.dropout or 1))
    return (weights @ repeat_interleave(v, q.shape[1] // v.shape[1], 1)).to(q.dtype)


def attention_weights(q: Tensor, k: Tensor, scale: float, *masks: Tensor | None) -> Tensor:
    """The [batch, heads, queries, keys] matrix that flash attention avoids, from plain ops in float32."""
    scores = (q @ repeat_interleave(k, q.shape[1] // k.shape[1], 1).mT).float() * scale
    for mask in masks:
        if mask is not None:
            scores = where(mask, scores, -math.inf) if mask.dtype is dtypes.bool else scores + mask
    sees_a_key = (scores != -math.inf).any(-1, keepdim=True)
    return where(sees_a_key, scores, 0.0).softmax(-1) * sees_a_key

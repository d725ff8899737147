"""PyTorch's multi-head attention: its projections and its masks, around flash attention."""

from __future__ import annotations

import functools
import math
from typing import Any

from gpulab import dtypes
from gpulab.ops.attention.dot_product import attention, attention_weights, checked_dropout
from gpulab.ops.attention.flash import LARGEST_HEAD, Options
from gpulab.ops.attention.packed import self_attention
from gpulab.ops.creation import arange, as_tensor
from gpulab.ops.dropout import dropout
from gpulab.ops.elementwise.operators import where
from gpulab.ops.images.padding import pad
from gpulab.ops.joining import cat
from gpulab.ops.matmul.linear import linear
from gpulab.tensors.tensor import Shape, Tensor

_OP = "multi_head_attention"


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """What `nn.MultiheadAttention` computes, on [tokens, batch, channels] or [tokens, channels]."""
    query, key, value = map_shared(as_tensor, query, key, value)
    _check(query, key, value, embed_dim_to_check, num_heads)
    is_batched, heads, dim = query.ndim == 3, num_heads, embed_dim_to_check // num_heads
    query, key, value = map_shared(lambda x: x.transpose(0, 1) if is_batched else x.unsqueeze(0), query, key, value)
    batch, queries, keys = *query.shape[:2], key.shape[1] if static_k is None else static_k.shape[1]
    added = (bias_k is not None) + add_zero_attn  # keys that every query sees
    is_flash, causal = not need_weights and dim <= LARGEST_HEAD, False
    attn_mask, key_padding_mask = _given_masks(attn_mask, key_padding_mask, (batch, heads, queries, keys), is_batched)
    if is_causal and is_flash and not added and (attn_mask is None or queries == keys):
        attn_mask, causal = None, True  # the shaders skip half of their tiles, and need not read it
    elif is_causal and attn_mask is None:
        attn_mask = arange(keys) > arange(queries).unsqueeze(1)
    masks = [each for each in (attn_mask, key_padding_mask) if each is not None]
    mask = _joined(masks, added, (batch, heads, queries, keys + added))
    options = Options(dim**-0.5, causal, checked_dropout(_OP, dropout_p) * training)

    weights = None
    is_plain = not (use_separate_proj_weight or added) and static_k is None and static_v is None
    if is_flash and is_plain and query is key is value and query.is_contiguous() and in_proj_weight is not None:
        qkv = linear(query, in_proj_weight, in_proj_bias).reshape(batch, queries, 3 * heads, dim)
        mixed = self_attention(qkv, heads, None, options, mask, None)
    else:
        separate = [q_proj_weight, k_proj_weight, v_proj_weight] if use_separate_proj_weight else None
        q, k, v = _projections(query, key, value, in_proj_weight, separate, in_proj_bias)
        q = _by_head(q, heads)
        k, v = (_extended(*each, heads, add_zero_attn) for each in ((k, bias_k, static_k), (v, bias_v, static_v)))
        if is_flash:
            mixed = attention(q, k, v, options, mask).transpose(1, 2)
        else:
            weights = dropout(attention_weights(q, k, options.scale, mask), options.dropout).to(q.dtype)
            mixed = (weights @ v).transpose(1, 2)
    out = _linear(mixed.flatten(2), out_proj_weight, out_proj_bias, tokens_first=_lies_tokens_first(query))
    out = out.transpose(0, 1) if is_batched else out.squeeze(0)
    if weights is None or not need_weights:
        return out, None
    weights = weights.mean(1) if average_attn_weights else weights
    return out, weights if is_batched else weights.squeeze(0)


def map_shared(function: Any, *values: Any) -> list[Tensor]:
    """`function` of each value. Values that are one object stay one, so that they share a projection."""
    distinct = {id(value): value for value in values}
    results = {key: function(value) for key, value in distinct.items()}
    return [results[id(value)] for value in values]


def _check(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int) -> None:
    if heads < 1 or width < 1 or width % heads:
        raise ValueError(f"{_OP}: {width} channels cannot be split into {heads} equal heads")
    if query.ndim not in (2, 3) or query.shape[-1] != width:
        raise ValueError(f"{_OP}: needs a query of two or three axes that ends in {width}, got {query.shape}")
    if key.ndim != query.ndim or key.shape[:-1] != value.shape[:-1] or key.shape[1:-1] != query.shape[1:-1]:
        raise ValueError(
            f"{_OP}: query, key and value need one batch size, and key and value one length; "
            f"as [tokens, batch, channels] they are {query.shape}, {key.shape} and {value.shape}"
        )


def _given_masks(attn_mask: Any, key_padding_mask: Any, scores: Shape, is_batched: bool) -> list[Tensor | None]:
    """The two masks in shapes that broadcast to the scores'."""
    batch, heads, queries, keys = scores
    fitting: dict[str, dict[Shape, Shape]] = {
        "attn_mask": {(queries, keys): (queries, keys), (batch * heads, queries, keys): scores},
        "key_padding_mask": {(batch, keys) if is_batched else (keys,): (batch, 1, 1, keys)},
    }
    masks = []
    for (name, shapes), given in zip(fitting.items(), (attn_mask, key_padding_mask), strict=True):
        mask = None if given is None else as_tensor(given)
        if mask is not None and mask.shape not in shapes:
            raise ValueError(f"{_OP}: {name} must have shape {' or '.join(map(str, shapes))}, got {mask.shape}")
        if mask is not None and mask.dtype.is_integer:
            raise TypeError(f"{_OP}: {name} is boolean, or floating-point to be added; convert this one with bool()")
        masks.append(None if mask is None else mask.reshape(shapes[mask.shape]))
    return masks


def _joined(masks: list[Tensor], added: int, scores: Shape) -> Tensor | None:
    """One mask as the shaders take it. Theirs is True where a query may look, and the layer's where it may not."""
    if not masks:
        return None
    if all(mask.dtype is dtypes.bool for mask in masks):
        mask, visible = ~functools.reduce(Tensor.logical_or, masks), True
    else:
        terms = [where(mask, -math.inf, 0.0) if mask.dtype is dtypes.bool else mask for mask in masks]
        mask, visible = functools.reduce(Tensor.add, terms), False
    return (pad(mask, (0, added), value=visible) if added else mask).expand(scores)


def _lies_tokens_first(x: Tensor) -> bool:
    return x.strides[0] < x.strides[1] and not x.is_contiguous()


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, tokens_first: bool | None = None) -> Tensor:
    """`linear` of [batch, tokens, channels]. The result lies in memory as x does, unless told."""
    if _lies_tokens_first(x) if tokens_first is None else tokens_first:
        return linear(x.transpose(0, 1), weight, bias).transpose(0, 1)
    return linear(x, weight, bias)


def _projections(
    query: Tensor, key: Tensor, value: Tensor, packed: Any, separate: list[Any] | None, bias: Tensor | None
) -> list[Tensor]:
    """Neighbours that have one input, and one matrix between them, take one matmul."""
    if any(weight is None for weight in separate or [packed]):
        raise ValueError(f"{_OP}: needs in_proj_weight, or use_separate_proj_weight and the three separate weights")
    runs = [(query, 1), (key, 1), (value, 1)]
    if key is value and not separate:
        runs = [(query, 3)] if query is key else [(query, 1), (key, 2)]
    sizes = [count * query.shape[-1] for _, count in runs]
    biases = [None] * len(runs) if bias is None else bias.split(sizes) if len(runs) > 1 else [bias]
    weights = separate or (packed.split(sizes) if len(runs) > 1 else [packed])
    results: list[Tensor] = []
    for (x, count), weight, own_bias in zip(runs, weights, biases, strict=True):
        projected = _linear(x, weight, own_bias)
        results += projected.chunk(count, -1) if count > 1 else [projected]
    return results


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(2, (heads, x.shape[2] // heads)).transpose(1, 2)


def _extended(x: Tensor, learned: Tensor | None, static: Tensor | None, heads: int, add_zeros: bool) -> Tensor:
    """Keys or values by head, with the learned token and the token of zeros after them."""
    if learned is not None and static is not None:
        raise ValueError(f"{_OP}: bias_k and bias_v cannot be added to static keys or values")
    x = x if learned is None else cat([x, learned.to(x.dtype).expand(len(x), 1, -1)], 1)
    x = _by_head(x, heads) if static is None else as_tensor(static).unflatten(0, (len(x), heads))
    return pad(x, (0, 0, 0, 1)) if add_zeros else x

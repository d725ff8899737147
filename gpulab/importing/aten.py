"""The table from ATen's ops to ours. Each entry takes the op's arguments in the order of its schema."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from gpulab.dtypes import DType
from gpulab.importing import shortcuts
from gpulab.importing.program import Literal
from gpulab.nn import functional as F
from gpulab.ops import creation, joining, products, random
from gpulab.ops.einsum import einsum
from gpulab.ops.elementwise import operators
from gpulab.ops.recurrent.cells import Weights
from gpulab.ops.recurrent.rnn import recurrent
from gpulab.ops.sort import counting
from gpulab.tensors.tensor import Tensor

Op = Callable[..., Any]

HAS_EFFECT = {"overwrite", "batch_norm", "instance_norm"}
_REDUCTIONS = "none", "mean", "sum"

# These take what ATen's op takes, as a method of a tensor or in `nn.functional`.
METHODS = """
    abs neg sign floor ceil round trunc exp expm1 log log1p log2 log10 sqrt rsqrt reciprocal square sin cos tan erf
    sigmoid tanh relu add sub mul div floor_divide remainder fmod maximum minimum atan2 clamp clamp_min clamp_max lerp
    eq ne lt le gt ge isnan isinf isfinite nan_to_num logical_and logical_or logical_xor logical_not masked_fill
    bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift
    clone contiguous detach reshape view expand permute narrow split chunk unbind flip roll repeat tril triu diagonal
    unfold gather scatter scatter_add scatter_reduce index_select index_add masked_select masked_scatter nonzero
    matmul addmm baddbmm argmax argmin topk item median kthvalue cummax cummin logcumsumexp count_nonzero bincount
    acos asin atan sinh cosh asinh acosh atanh erfc erfinv hypot copysign logaddexp xlogy frac sinc logit fmax fmin
    isneginf isposinf signbit index_fill index_copy histc take diag_embed multinomial
""".split()  # noqa: SIM905
FUNCTIONS = """
    linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d rms_norm gelu silu mish leaky_relu
    hardtanh relu6 hardswish hardsigmoid softplus prelu glu selu dropout pad one_hot pixel_shuffle pixel_unshuffle
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d cosine_similarity
""".split()  # noqa: SIM905


def _method(name: str) -> Op:
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)


def _first(count: int, function: Op) -> Op:
    """Without the arguments that only steer PyTorch's own kernels."""
    return lambda *args: function(*args[:count])


def _reduction(name: str) -> Op:
    """No axes at all mean every axis."""

    def reduce(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: DType | None = None, **options: Any) -> Any:
        return getattr(x.to(dtype or x.dtype), name)(None if dim == [] else dim, keepdim=keepdim, **options)

    return reduce


def _along_axis(name: str) -> Op:
    return lambda x, dim, dtype=None: getattr(x.to(dtype or x.dtype), name)(dim)


def _spread(name: str) -> dict[str, Op]:
    return {
        name: lambda x, unbiased: getattr(x, name)(unbiased=unbiased),
        f"{name}.dim": lambda x, dim, unbiased, keepdim: _reduction(name)(x, dim, keepdim, unbiased=unbiased),
        f"{name}.correction": _reduction(name),
    }


def _vector_norm(x: Tensor, order: float | None, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return x.to(dtype or x.dtype).norm(2 if order is None else order, dim or None, keepdim)


def _pooling(function: Op, **options: Any) -> Op:
    return lambda x, size, stride, *others: function(
        x, _per_axis(size), _per_axis(stride), *map(_per_axis, others), **options
    )


def _per_axis(sizes: Any) -> Any:
    return sizes if not isinstance(sizes, list) or len(sizes) > 1 else sizes[0] if sizes else None


def _resizing(mode: str, antialias: bool = False) -> Op:
    def resize(x: Tensor, size: Any, *others: Any) -> Tensor:
        corners, factors = others if len(others) == 2 else (None, others[0])
        return F.interpolate(x, size, factors, mode, corners, antialias=antialias)

    return resize


def _convolution(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, is_transposed: bool, *others: Any
) -> Tensor:
    extra, groups = others
    stride, padding, dilation, extra = map(_per_axis, (stride, padding, dilation, extra))
    if is_transposed:
        return OPS[f"conv_transpose{weight.ndim - 2}d"](x, weight, bias, stride, padding, extra, groups, dilation)
    return OPS[f"conv{weight.ndim - 2}d"](x, weight, bias, stride, padding, dilation, groups)


def _recurrent(kind: str, x: Tensor, state: Any, weights: list[Tensor], has_bias: bool, count: int, *rest: Any) -> Any:
    dropout, training, both_ways, batch_first = rest
    each = len(weights) // (count << both_ways)
    groups: list[list[Any]] = [weights[first : first + each] for first in range(0, len(weights), each)]
    cells = [Weights(*(group if has_bias else [*group[:2], None, None, *group[2:]])) for group in groups]
    layers = [cells[first : first + 1 + both_ways] for first in range(0, len(cells), 1 + both_ways)]
    return recurrent(kind, x, layers, state, batch_first, dropout * training)


def _loss(function: Op, position: int) -> Op:
    """ATen numbers the kinds of reduction. `position` is that argument's, and those after it go by name."""
    names = {"nll_loss": ["ignore_index"], "cross_entropy": ["ignore_index", "label_smoothing"]}.get(
        function.__name__, {"huber_loss": ["delta"], "smooth_l1_loss": ["beta"]}.get(function.__name__, [])
    )

    def loss(*args: Any, **options: Any) -> Tensor:
        options |= dict(zip(names, args[position + 1 :], strict=False))
        return function(*args[:position], reduction=_REDUCTIONS[args[position]], **options)

    return loss


def _slice(x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))]


def _as_strided(x: Tensor, shape: Any, strides: Any, offset: int | None, order: list[int]) -> Tensor:
    """`order` lists x's axes as they lay in PyTorch's memory, which the strides refer to."""
    x = x.permute(order).contiguous()
    return x.as_strided(shape, strides, x.storage_offset() + (offset or 0))


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _assigned(x: Tensor, key: Any, values: Tensor) -> Tensor:
    x = x.clone()
    x[key] = values
    return x


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    if accumulate:
        places = creation.arange(x.numel()).reshape(x.shape)[_key(indices)]
        return x.flatten().scatter_add(0, places.flatten(), values.expand(places.shape).flatten()).reshape(x.shape)
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype.name == "bool" and not values.ndim:
        return x.masked_fill(mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim)), values)  # needs no count
    return _assigned(x, _key(indices), values)


def _copy(source: Any, shape: Any, dtype: DType, reshapes: bool = False) -> Tensor:
    return creation.empty(shape, dtype=dtype).copy_(source.reshape(shape) if reshapes else source)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.is_floating_point and (min(a.ndim, b.ndim) < 2 or a.shape[-1] != 1):
        return a @ b
    # An outer product, as of positions and frequencies, must not be rounded by autocast.
    return a * b if min(a.ndim, b.ndim) > 1 and a.shape[-1] == 1 else (a.float() @ b.float()).to(a.dtype)


def _grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor, bias: Tensor | None = None, dtype: Any = None) -> Tensor:
    """Each run of rows times its own matrix, as for a mixture of experts. It waits for the runs' ends."""
    bounds = [0, *ends.tolist()]
    *runs, rest = x.split([b - a for a, b in itertools.pairwise([*bounds, len(x)])])
    biases = [None] * len(runs) if bias is None else bias.unbind()
    parts = [F.linear(run, weight.T, b) for run, weight, b in zip(runs, weights.unbind(), biases, strict=True)]
    out = joining.cat([*parts, parts[0].new_zeros(len(rest), weights.shape[-1])])
    return out.to(dtype or out.dtype)


def _elu(x: Tensor, scale: float, input_scale: float, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha) if scale == input_scale == 1 else x.where(x > 0, alpha * (x * input_scale).expm1()) * scale


def _channel_dropout(x: Tensor, p: float, training: bool) -> Tensor:
    return x * F.dropout(creation.ones(*x.shape[:2], *[1] * (x.ndim - 2), dtype=x.dtype), p, training)


def _weight_norm(direction: Tensor, length: Tensor, dim: int) -> Tensor:
    axes = [axis for axis in range(direction.ndim) if axis != dim]
    return direction * (length / direction.norm(2, axes, True))


def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    return F.grid_sample(
        x, grid, ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[padding], corners
    )


def _literal(literal: Literal) -> Tensor:
    return creation.tensor(literal.array, literal.dtype)


OPS: dict[str, Op] = {
    **{name: _method(name) for name in METHODS},
    **{name: getattr(F, name) for name in FUNCTIONS},
    **{name: _reduction(name) for name in ("sum", "mean", "prod", "amax", "amin", "any", "all", "logsumexp")},
    **{name: _along_axis(name) for name in ("softmax", "log_softmax", "cumsum", "cumprod")},
    **_spread("var"),
    **_spread("std"),
    # What a program has besides ATen's ops.
    "literal": _literal,
    "snapshot": _method("clone"),
    "overwrite": _method("copy_"),
    "swiglu": F.swiglu,
    "mask": shortcuts.Mask,
    "spelled_mask": shortcuts.spelled_mask,
    "angles": shortcuts.Angles,
    "rotary": shortcuts.rotary,
    # New tensors.
    "full": lambda shape, value, dtype: creation.full(shape, value, dtype=dtype),
    "arange": creation.arange,
    "linspace": creation.linspace,
    "eye": creation.eye,
    "rand": lambda shape, dtype: random.rand(shape, dtype=dtype),
    "randn": lambda shape, dtype: random.randn(shape, dtype=dtype),
    "randint": random.randint,
    "randperm": lambda n, dtype: random.randperm(n).to(dtype),
    "uniform": lambda x, low, high: creation.empty_like(x).uniform_(low, high),
    "normal_functional": lambda x, mean, std: creation.empty_like(x).normal_(mean, std),
    "normal": lambda mean, std, shape=None, dtype=None: (
        mean + std * random.randn(shape or (mean + std).shape, dtype=dtype)
    ),
    "bernoulli": lambda x: (random.rand(x.shape) < x).to(x.dtype),
    "bernoulli.p": lambda x, p: (random.rand(x.shape) < p).to(x.dtype),
    "bernoulli.Tensor": lambda x, p: (random.rand(x.shape) < p).to(x.dtype),
    # Element by element.
    "alias": lambda x: x.view(x.shape),
    "to": _method("to"),
    "copy": _copy,
    "pow": operators.pow,
    "where": operators.where,
    "where.default": lambda condition: condition.nonzero().unbind(1),
    "rsub": lambda x, other, alpha=1: operators.sub(other, x, alpha=alpha),
    "round.decimals": lambda x, decimals: (x * 10.0**decimals).round() / 10.0**decimals,
    "exp2": lambda x: (x * math.log(2)).exp(),
    "elu": _elu,
    "log_sigmoid": F.logsigmoid,
    "feature_dropout": _channel_dropout,
    # Reductions and order.
    "max": _method("max"),
    "min": _method("min"),
    "max.other": operators.maximum,
    "min.other": operators.minimum,
    "linalg_vector_norm": _vector_norm,
    "norm": _vector_norm,
    "sort": lambda x, dim, descending: x.sort(dim, descending),
    "sort.stable": lambda x, stable=None, dim=-1, descending=False: x.sort(dim, descending),
    "var_mean.correction": lambda x, dim, keepdim=False, **options: (
        _reduction("var")(x, dim, keepdim, **options),
        _reduction("mean")(x, dim, keepdim),
    ),
    "searchsorted": counting.searchsorted,
    "bucketize": counting.bucketize,
    "isin": counting.isin,
    "cdist": lambda a, b, p, mode: products.cdist(a, b, p),
    # Shapes and indices.
    "as_strided": _as_strided,
    "tril_indices": creation.tril_indices,
    "triu_indices": creation.triu_indices,
    "repeat_interleave.self_Tensor": lambda x, repeats, dim, **size: x.repeat_interleave(repeats, dim, **size),
    "slice": _slice,
    "select": lambda x, dim, index: x[(*[slice(None)] * (dim % x.ndim), index)],
    "cat": joining.cat,
    "stack": joining.stack,
    "index": lambda x, indices: x[_key(indices)],
    "index_put": _index_put,
    "slice_scatter": lambda x, new, dim, *cut: _assigned(x, (*[slice(None)] * (dim % x.ndim), slice(*cut)), new),
    "repeat_interleave.self_int": lambda x, repeats, dim, output_size=None: x.repeat_interleave(repeats, dim),
    "embedding": lambda weight, ids, padding, *_: F.embedding(ids, weight, None if padding < 0 else padding),
    "constant_pad_nd": lambda x, amounts, value: F.pad(x, amounts, value=value),
    "im2col": F.unfold,
    "col2im": F.fold,
    # Layers.
    "matmul": _matmul,
    "_grouped_mm": _grouped_matmul,
    "transformers::grouped_mm_fallback": _grouped_matmul,
    "einsum": lambda equation, operands, path=None: einsum(equation, *operands),
    "scaled_dot_product_attention": shortcuts.attention,
    "convolution": _convolution,
    "layer_norm": _first(5, F.layer_norm),
    "group_norm": _first(5, F.group_norm),
    "batch_norm": lambda x, weight, bias, mean, var, *others: F.batch_norm(x, mean, var, weight, bias, *others[:3]),
    "instance_norm": lambda x, weight, bias, mean, var, *rest: F.instance_norm(x, mean, var, weight, bias, *rest[:3]),
    "_weight_norm": _weight_norm,
    "max_pool1d": _pooling(F.max_pool1d),
    "max_pool2d": _pooling(F.max_pool2d),
    "max_pool3d": _pooling(F.max_pool3d),
    "max_pool1d_with_indices": _pooling(F.max_pool1d, return_indices=True),
    "max_pool2d_with_indices": _pooling(F.max_pool2d, return_indices=True),
    "max_pool3d_with_indices": _pooling(F.max_pool3d, return_indices=True),
    "avg_pool1d": _pooling(F.avg_pool1d),
    "avg_pool2d": _pooling(F.avg_pool2d),
    "avg_pool3d": _pooling(F.avg_pool3d),
    "bilinear": lambda a, b, weight, bias: einsum("...i,oij,...j->...o", a, weight, b) + (0 if bias is None else bias),
    "adaptive_max_pool1d": functools.partial(F.adaptive_max_pool1d, return_indices=True),
    "adaptive_max_pool2d": functools.partial(F.adaptive_max_pool2d, return_indices=True),
    "adaptive_max_pool3d": functools.partial(F.adaptive_max_pool3d, return_indices=True),
    **{f"upsample_nearest{rank}d.vec": _resizing("nearest") for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d.vec": _resizing("nearest-exact") for rank in (1, 2, 3)},
    "upsample_linear1d.vec": _resizing("linear"),
    "upsample_bilinear2d.vec": _resizing("bilinear"),
    "upsample_bicubic2d.vec": _resizing("bicubic"),
    "upsample_trilinear3d.vec": _resizing("trilinear"),
    "_upsample_bilinear2d_aa.vec": _resizing("bilinear", antialias=True),
    "_upsample_bicubic2d_aa.vec": _resizing("bicubic", antialias=True),
    "grid_sampler": _grid_sample,
    "gpulab::recurrent": _recurrent,
    # Losses.
    "cross_entropy": _loss(F.cross_entropy, 3),
    "nll_loss": _loss(F.nll_loss, 3),
    "mse_loss": _loss(F.mse_loss, 2),
    "l1_loss": _loss(F.l1_loss, 2),
    "smooth_l1_loss": _loss(F.smooth_l1_loss, 2),
    "huber_loss": _loss(F.huber_loss, 2),
    "kl_div": _loss(F.kl_div, 2),
    "binary_cross_entropy": _loss(F.binary_cross_entropy, 3),
    "binary_cross_entropy_with_logits": lambda x, target, weight, positive, reduction: (
        F.binary_cross_entropy_with_logits(x, target, weight, reduction=_REDUCTIONS[reduction], pos_weight=positive)
    ),
}

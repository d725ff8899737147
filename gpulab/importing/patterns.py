"""The table of patterns, which bring what the source spelled out by hand to our fused kernels."""

from __future__ import annotations

import re
from typing import Any

from gpulab import dtypes
from gpulab.importing.attention_patterns import attention, known_mask, shared_heads
from gpulab.importing.formulas import activation, norm
from gpulab.importing.matching import Match, Pattern
from gpulab.importing.program import Size, Value

_NONE, _IGNORED = 0, -100  # a loss's reduction, and its ignore_index


def einsum_as_matmul(match: Match) -> Value | None:
    """Two operands with one summed axis and one free axis each, as in `bhqd,bhkd->bhqk`."""
    if match.last.op != "einsum" or len(match.last.args[1]) != 2:
        return None
    found = re.fullmatch(r"((?:\.\.\.)?\w+),((?:\.\.\.)?\w+)->((?:\.\.\.)?\w+)", match.last.args[0].replace(" ", ""))
    if found is None:
        return None
    a, b = match.last.args[1]
    left, right, out = (
        [*range(len(x.shape) - len(term) + 3), *term[3:]] if term[0] == "." else list(term)
        for term, x in zip(found.groups(), (a, b, match.last.result), strict=True)
    )
    batch = [axis for axis in out if axis in left and axis in right]
    rows, columns = ([axis for axis in own if axis in out and axis not in batch] for own in (left, right))
    summed = [axis for axis in left if axis in right and axis not in out]
    if not (len(rows) == len(columns) == len(summed) == 1 and len(left) == len(right) == len(out) == len(batch) + 2):
        return None
    a = match.permute(a, [left.index(axis) for axis in batch + rows + summed])
    b = match.permute(b, [right.index(axis) for axis in batch + summed + columns])
    if a.shape[-1] != b.shape[-2]:
        return None
    shape = [match.last.result.shape[out.index(axis)] for axis in batch + rows + columns]
    return match.permute(match.add("matmul", a, b, shape=shape), [(batch + rows + columns).index(axis) for axis in out])


def linear(match: Match) -> Value | None:
    """`addmm(bias, x, weight)`, and `x @ weight + bias`."""
    last = match.last
    if last.kwargs or last.op not in ("addmm", "add"):
        return None
    for bias, other in (last.args[:2], last.args[1::-1]):
        product = match.maker(other, "matmul") if last.op == "add" else None
        x, weight = last.args[1:] if last.op == "addmm" else product.args if product else (None, None)
        fits = weight and isinstance(bias, Value) and len(weight.shape) == 2 and bias.shape == weight.shape[1:]
        if fits and weight and weight.dtype.is_floating_point and (last.op == "addmm" or match.take(other, "matmul")):
            return match.add("linear", x, match.swap(weight), bias, shape=last.result.shape)
        if last.op == "addmm":
            break
    return None


def norm_weights(match: Match) -> Value | None:
    """A norm's result times a vector, or a layer norm's plus one."""
    last = match.last
    if last.op not in ("mul", "add") or last.kwargs:
        return None
    for normed, vector in (last.args, last.args[::-1]):
        del match.taken[1:]
        step = match.take(match.through(normed, "to"), "layer_norm", "rms_norm")
        if step is None or not isinstance(vector, Value) or list(vector.shape) != list(step.args[1]):
            continue
        x, shape, weight, *others = step.args
        has_bias = step.op == "layer_norm" and others[0] is not None
        if last.op == "mul" and weight is None and not has_bias:
            return match.add(step.op, x, shape, vector, *others, shape=x.shape)
        if last.op == "add" and step.op == "layer_norm" and not has_bias:
            return match.add(step.op, x, shape, weight, vector, *others[1:], shape=x.shape)
    return None


def swiglu(match: Match) -> Value | None:
    for gated, up in (match.last.args, match.last.args[::-1]) if match.last.op == "mul" else ():
        if isinstance(up, Value) and up.dtype.is_floating_point and (step := match.take(gated, "silu")):
            return match.add("swiglu", step.args[0], up, shape=match.last.result.shape)
    return None


def _half(match: Match, value: Any, second: bool) -> Any:
    """The tensor whose last axis this is one half of."""
    step = match.take(value, "slice")
    if step is None:
        return None
    x, axis, start, _, stride = step.args
    size = x.shape[-1]
    is_half = isinstance(size, int) and axis in (-1, len(x.shape) - 1) and value.shape[-1] * 2 == size and stride == 1
    return x if is_half and (start or 0) == second * (size // 2) else None


def rope(match: Match) -> Value | None:
    """x * cos + cat(-second half, first half) * sin."""
    last = match.last
    if last.op != "add" or last.kwargs or len(last.result.shape) != 4:
        return None
    straight, turned = (match.take(term, "mul") for term in last.args)
    joined = straight and turned and match.take(turned.args[0], "cat")
    if not (straight and turned and joined and len(joined.args[0]) == 2 and joined.args[1] in (-1, 3)):
        return None
    (x, cos), sin, negated = straight.args, turned.args[1], match.take(joined.args[0][0], "neg")
    if not (
        isinstance(x, Value)
        and negated
        and _half(match, negated.args[0], True) is x
        and _half(match, joined.args[0][1], False) is x
    ):
        return None
    if not (isinstance(cos, Value) and isinstance(sin, Value) and cos.shape == sin.shape):
        return None
    if x.shape != last.result.shape or cos.shape[-1:] != x.shape[-1:] or isinstance(x.shape[-1], Size):
        return None
    return match.add("rotary", x, match.add("angles", cos, sin, shape=cos.shape), shape=x.shape)


def cross_entropy(match: Match) -> Value | None:
    """`nll_loss` of a log-softmax, and the label's entry of one, gathered or indexed."""
    last = match.last
    if last.op not in ("nll_loss", "gather", "index") or not (step := match.take(last.args[0], "log_softmax")):
        return None
    logits, axis = step.args
    rank, shape = len(logits.shape), last.result.shape
    if not rank:
        return None
    if last.op == "nll_loss":
        is_classes = axis % rank == min(1, rank - 1)
        return match.add("cross_entropy", logits, *last.args[1:], 0.0, shape=shape) if is_classes else None
    labels: Any
    if last.op == "gather":
        labels = last.args[2]
        fits = last.args[1] % rank == rank - 1 and labels.shape == (*logits.shape[:-1], 1)
    else:
        rows, labels = last.args[1] if len(last.args[1]) == 2 else (None, None)
        counting = match.maker(rows, "arange")
        is_each_row = counting is not None and counting.args in (logits.shape[:1], (0, logits.shape[0]))
        fits = is_each_row and rank == 2 and labels and labels.shape == logits.shape[:1] and labels.dtype.is_integer
        if fits:  # an index may count from the end
            is_negative = match.add("lt", labels, 0, shape=labels.shape, dtype=dtypes.bool)
            counted = match.add("add", labels, logits.shape[1], shape=labels.shape)
            labels = match.add("where", is_negative, counted, labels, shape=labels.shape, dtype=labels.dtype)
    if not fits or axis % rank != rank - 1:
        return None
    logits, labels = match.reshape(logits, (-1, logits.shape[-1])), match.reshape(labels, (-1,))
    losses = match.add("cross_entropy", logits, labels, None, _NONE, _IGNORED, 0.0, shape=(-1,), dtype=dtypes.float32)
    return match.add("reshape", match.add("neg", losses, shape=(-1,)), shape, shape=shape)


# Each goes over the whole program in turn. A norm's weights come twice: the scale, and then the shift.
PATTERNS: list[Pattern] = [
    einsum_as_matmul,
    attention,
    shared_heads,
    known_mask,
    rope,
    linear,
    activation,
    swiglu,
    norm,
    norm_weights,
    norm_weights,
    cross_entropy,
]

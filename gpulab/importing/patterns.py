"""The table of patterns, which bring what the source spelled out by hand to our fused kernels."""

from __future__ import annotations

import math
import re
from typing import Any

from gpulab import dtypes
from gpulab.importing.formulas import activation, norm
from gpulab.importing.matching import Match, Pattern
from gpulab.importing.program import Size, Step, Value

_ATTENTION = "scaled_dot_product_attention"
_NONE, _IGNORED = 0, -100  # a loss's reduction, and its ignore_index
_HIDING = -1e4  # the least drastic score that models fill in for a hidden key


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


def _factor(step: Step) -> tuple[Value, float] | None:
    """The tensor that a step scales by a number, and by how much."""
    x, number = step.args[:2]
    if step.kwargs or not isinstance(number, (int, float)) or not number or not x.dtype.is_floating_point:
        return None
    return x, number if step.op == "mul" else 1 / number


def _unscaled(match: Match, x: Value) -> tuple[Value, float]:
    step = match.maker(x, "mul", "div")
    found = step and _factor(step)
    return found if found and match.take(x, "mul", "div") else (x, 1.0)


def _is_regrouping(step: Step | None) -> bool:
    return step is not None and step.args[0].shape[-2:] == step.result.shape[-2:]


def _scores(match: Match, value: Value) -> list[Step] | None:
    """The steps from the matmul of queries and keys to this value, if each is one that attention can stand for."""
    step = match.take(value, "matmul", "baddbmm", "to", "reshape", "mul", "div", "add", "sub", "masked_fill", "where")
    if step is None or step.op in ("matmul", "baddbmm"):
        return step and [step]
    sources = step.args[:1]
    if step.op == "where":
        sources = [x for x, fill in (step.args[1:], step.args[:0:-1]) if _is_hiding(match, fill)]
    elif step.op == "add":
        sources = step.args
    is_plain = {
        "reshape": lambda: _is_regrouping(step),
        "mul": lambda: _factor(step) is not None,
        "div": lambda: _factor(step) is not None,
        "masked_fill": lambda: _is_hiding(match, step.args[2]),
    }.get(step.op, lambda: not step.kwargs)
    count = len(match.taken)
    for source in sources if is_plain() else ():
        del match.taken[count:]
        if isinstance(source, Value) and source.shape[-2:] == value.shape[-2:] and (found := _scores(match, source)):
            return [*found, step]
    return None


def _is_hiding(match: Match, fill: Any) -> bool:
    while step := match.maker(fill, "to", "detach", "full", "literal"):
        fill = step.args[1] if step.op == "full" else step.args[0]
        fill = fill.array.item() if step.op == "literal" and fill.array.size == 1 else fill
    return isinstance(fill, (int, float)) and fill <= _HIDING


def attention(match: Match) -> Value | None:
    """softmax(q @ k.mT, scaled and masked), perhaps dropped out, times v."""
    if match.last.op != "matmul":
        return None
    (weights, v), dropout = match.last.args, 0.0
    if len(v.shape) < 2 or v.shape[:-2] != weights.shape[:-2]:
        return None
    while not (softmax := match.take(weights, "softmax")):
        step = match.take(weights, "to", "alias", "reshape", "dropout")
        if step is None or not _is_regrouping(step) or (step.op == "dropout" and dropout):
            return None
        weights, dropout = step.args[0], step.args[1] * step.args[2] if step.op == "dropout" else dropout
    rank = len(weights.shape)
    if rank < 2 or softmax.args[1] not in (-1, rank - 1) or not (chain := _scores(match, softmax.args[0])):
        return None
    first = chain[0]
    q, keys = first.args[-2:]
    if min(len(q.shape), len(keys.shape)) < 2 or q.shape[:-2] != keys.shape[:-2]:
        return None
    (q, scale), (keys, more) = _unscaled(match, q), _unscaled(match, keys)
    scale, bias, scores = scale * more * first.kwargs.get("alpha", 1), None, first.result
    if first.op == "baddbmm" and (beta := first.kwargs.get("beta", 1)):
        bias = first.args[0] if beta == 1 else match.add("mul", first.args[0], beta, shape=first.args[0].shape)
    lead = scores.shape[:-2]
    for step in chain[1:]:
        if step.op != "reshape" and step.result.shape != scores.shape:
            return None
        if step.op in ("mul", "div"):
            factor = _factor(step)[1]  # type: ignore[index]
            scale, bias = scale * factor, bias and match.add("mul", bias, factor, shape=bias.shape)
        elif step.op == "reshape" and bias is not None:
            bias = match.reshape(match.add("expand", bias, scores.shape, shape=scores.shape), step.result.shape)
        elif step.op not in ("reshape", "to"):
            bias = _masked(match, step, scores, bias)
        if step.op not in ("reshape", "to", "mul", "div") or (step.op == "reshape" and bias is not None):
            lead = step.result.shape[:-2]
        scores = step.result
    if not isinstance(bias, (Value, type(None))) or not math.isfinite(scale):
        return None
    q, k, v = (match.reshape(x, (*lead, *x.shape[-2:])) for x in (q, match.swap(keys), v))
    shape = (*lead, q.shape[-2], v.shape[-1])
    return match.reshape(
        match.add(_ATTENTION, q, k, v, bias, dropout, False, shape=shape, scale=scale), match.last.result.shape
    )


def _masked(match: Match, step: Step, scores: Value, bias: Any) -> Any:
    """What is to be added to the scores after one more step. Its shape is noted as theirs, but it may be smaller."""
    full: Any = {"shape": scores.shape, "dtype": dtypes.float32}
    if step.op in ("add", "sub"):
        other = step.args[1] if step.args[0] is scores else step.args[0]
        if not isinstance(other, Value):  # softmax ignores a number
            return bias
        other = other if other.dtype.is_floating_point else match.add("to", other, dtypes.float32, **full)
        if bias is None:
            return other if step.op == "add" else match.add("neg", other, **full)
        return match.add(step.op, bias, other, **full)
    kept = 0.0 if bias is None else bias
    if step.op == "masked_fill":
        return match.add("where", step.args[1], step.args[2], kept, **full)
    return match.add("where", *(kept if each is scores else each for each in step.args), **full)


def _ungrouped(match: Match, x: Value) -> Value | None:
    """The key/value heads of which x has each several times in a row."""
    if (step := match.take(x, "repeat_interleave.self_int")) and step.args[2] in (-3, len(x.shape) - 3):
        return step.args[0]
    joined = match.take(x, "reshape")
    spread = joined and match.take(joined.args[0], "expand")
    if spread is None or len(x.shape) != 4:
        return None
    source, (batch, _, *rest) = spread.args[0], x.shape
    if len(source.shape) != 5 or source.shape != (batch, spread.result.shape[1], 1, *rest):
        return None
    step = match.maker(source, "reshape")
    return match.reshape(step.args[0] if step else source, (batch, source.shape[1], *rest))


def shared_heads(match: Match) -> Value | None:
    if match.last.op != _ATTENTION:
        return None
    q, k, v, *others = match.last.args
    if len(q.shape) < 3 or q.shape[:-2] != k.shape[:-2] or k is v:
        return None
    k, v = _ungrouped(match, k), _ungrouped(match, v)
    if k is None or v is None or k.shape[:-2] != v.shape[:-2]:
        return None
    options = match.last.kwargs | {"enable_gqa": True}
    return match.add(_ATTENTION, q, k, v, *others, shape=match.last.result.shape, **options)


def known_mask(match: Match) -> Value | None:
    """Gives the mask a step of its own, which is folded if the mask is constant."""
    if match.last.op != _ATTENTION or match.last.args[3] is None:
        return None
    q, k, v, mask, *others = match.last.args
    mask = match.add("mask", mask, q.shape[-2], k.shape[-2], shape=mask.shape)
    return match.add(_ATTENTION, q, k, v, mask, *others, shape=match.last.result.shape, **match.last.kwargs)


def _half(match: Match, value: Any, second: bool) -> Value | None:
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
    if not (negated and _half(match, negated.args[0], True) is x and _half(match, joined.args[0][1], False) is x):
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
    if last.op == "gather":
        labels = last.args[2]
        fits = last.args[1] % rank == rank - 1 and labels.shape == (*logits.shape[:-1], 1)
    else:
        rows, labels = [*last.args[1], None][:2]
        counting = match.maker(rows, "arange")
        is_each_row = counting is not None and counting.args in (logits.shape[:1], (0, logits.shape[0]))
        fits = is_each_row and rank == 2 and labels and labels.shape == logits.shape[:1] and labels.dtype.is_integer
        if fits:  # an index may count from the end
            labels = match.add("remainder", labels, logits.shape[1], shape=labels.shape)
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

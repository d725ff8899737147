"""The patterns that find attention, its shared key/value heads and its mask."""

from __future__ import annotations

import math
from typing import Any

from gpulab import dtypes
from gpulab.importing.matching import Match
from gpulab.importing.program import Step, Value

_ATTENTION = "scaled_dot_product_attention"
_HIDING = -1e4  # the least drastic score that models fill in for a hidden key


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
        return None if step is None else [step]
    sources = step.args[:1]
    if step.op == "where":
        sources = tuple(x for x, fill in (step.args[1:], step.args[:0:-1]) if _is_hiding(match, fill))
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


def _number(match: Match, fill: Any) -> float | None:
    while step := match.maker(fill, "to", "clone", "detach", "full", "literal"):
        fill = step.args[1] if step.op == "full" else step.args[0]
        fill = fill.array.item() if step.op == "literal" and fill.array.size == 1 else fill
    return fill if isinstance(fill, (int, float)) else None


def _is_hiding(match: Match, fill: Any) -> bool:
    return (_number(match, fill) or 0) <= _HIDING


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
    changes = _Changes(match, first, scale * more)
    if not all(map(changes.follow, chain[1:])) or not math.isfinite(changes.scale):
        return None
    q, k, v = (match.reshape(x, (*changes.lead, *x.shape[-2:])) for x in (q, match.swap(keys), v))
    mask = None
    if changes.bias is not None:
        sizes = q.shape[-2], k.shape[-2]
        mask = match.add("spelled_mask", changes.bias, *sizes, changes.filled, changes.may_be_infinite, shape=())
        match.added[-1].place = softmax.place  # where the source would make a NaN
    shape = (*changes.lead, q.shape[-2], v.shape[-1])
    result = match.add(_ATTENTION, q, k, v, mask, dropout, False, shape=shape, scale=changes.scale)
    return match.reshape(result, match.last.result.shape)


class _Changes:
    """What happens to the scores before the softmax, as one `scale` and one `bias` to add.

    `filled` is where they were replaced. Those two broadcast to scores whose first axes are `lead`.
    """

    def __init__(self, match: Match, product: Step, scale: float) -> None:
        self.match, self.scores, self.lead = match, product.result, product.result.shape[:-2]
        self.scale = scale * product.kwargs.get("alpha", 1)
        self.bias: Value | None = None
        self.filled: Value | None = None
        if product.op == "baddbmm" and (beta := product.kwargs.get("beta", 1)):
            self.bias = product.args[0] if beta == 1 else self._add("mul", product.args[0], beta)
        self.may_be_infinite = self.bias is not None

    def _add(self, op: str, *args: Any) -> Value:
        return self.match.add(op, *args, shape=self.scores.shape, dtype=dtypes.float32)

    def follow(self, step: Step) -> bool:
        if step.op != "reshape" and step.result.shape != self.scores.shape:
            return False
        if step.op in ("mul", "div") and (found := _factor(step)):
            self.scale, self.bias = self.scale * found[1], self.bias and self._add("mul", self.bias, found[1])
        elif step.op in ("add", "sub"):
            self._shift(step.op, step.args[1] if step.args[0] is self.scores else step.args[0])
        elif step.op == "masked_fill":
            self._fill(*step.args[1:])
        elif step.op == "where":
            condition, a, b = step.args
            self._fill(*((self._add("logical_not", condition), b) if a is self.scores else (condition, a)))
        elif step.op == "reshape" and self.bias is not None:
            self.bias, self.filled = (
                x and self.match.reshape(self._add("expand", x, self.scores.shape), step.result.shape)
                for x in (self.bias, self.filled)
            )
        self.scores = step.result
        self.lead = self.lead if self.bias is None else self.scores.shape[:-2]
        return True

    def _shift(self, op: str, other: Any) -> None:
        if isinstance(other, Value):  # softmax ignores a number
            other = other if other.dtype.is_floating_point else self._add("to", other, dtypes.float32)
            self.bias = other if self.bias is None and op == "add" else self._add(op, self.bias or 0.0, other)
            self.may_be_infinite = True

    def _fill(self, condition: Value, value: Any) -> None:
        self.may_be_infinite |= _number(self.match, value) == -math.inf
        self.bias = self._add("where", condition, value, self.bias or 0.0)
        self.filled = condition if self.filled is None else self._add("logical_or", self.filled, condition)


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
    if match.last.op != _ATTENTION:
        return None
    q, k, v, mask, *others = match.last.args
    if mask is None or match.maker(mask, "mask", "spelled_mask"):
        return None
    mask = match.add("mask", mask, q.shape[-2], k.shape[-2], shape=mask.shape)
    return match.add(_ATTENTION, q, k, v, mask, *others, shape=match.last.result.shape, **match.last.kwargs)

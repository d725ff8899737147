"""Knows a hand-written GELU or norm by its values: there are too many ways to spell one to list them.

The ops below are analytic, so a formula of them that equals ours on the probes equals it everywhere.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpulab.importing.matching import Match
from gpulab.importing.program import Size, Step, Value, map_values, reads_of

_MOST_STEPS = 20
_erf = np.vectorize(math.erf)

_POINTWISE: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "mul": np.multiply,
    "div": lambda a, b: np.divide(a, b),
    "pow": np.float_power,
    "neg": np.negative,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: np.float_power(x, -0.5),
    "reciprocal": lambda x: 1 / x,
    "exp": np.exp,
    "tanh": np.tanh,
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "to": lambda x, dtype: x if dtype.is_floating_point else x * np.nan,
    "clone": lambda x: x,
    "literal": lambda literal: literal.array.item() if literal.array.size == 1 else np.nan,
    "detach": lambda x: x if np.isscalar(x) else x * np.nan,  # of a literal; elsewhere it changes the gradient
}
_OVER_ROWS: dict[str, Callable[..., Any]] = {
    "mean": lambda x, dim, keepdim: x.mean(-1, keepdims=True),
    "sum": lambda x, dim, keepdim: x.sum(-1, keepdims=True),
    "var.dim": lambda x, dim, unbiased, keepdim: x.var(-1, ddof=unbiased, keepdims=True),
    "var.correction": lambda x, dim, correction=1, keepdim=False: x.var(-1, ddof=correction, keepdims=True),
    "linalg_vector_norm": lambda x, order, dim, keepdim: np.linalg.norm(x, order, -1, True),
}
_ACTIVATIONS: list[tuple[str, dict[str, str], Callable[[Any], Any]]] = [
    ("gelu", {}, lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2),
    ("gelu", {"approximate": "tanh"}, lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2),
    ("silu", {}, lambda x: x / (1 + np.exp(-x))),
]


def _formulas(match: Match, ops: dict[str, Any]) -> Iterator[tuple[Value, list[Step]]]:
    """Each tensor from which alone these ops make the last step's result, with the steps, the largest formula first."""
    steps, found = [match.last], []
    sources = set(reads_of(match.last)) if match.last.op in ops else set()
    while sources and len(steps) < _MOST_STEPS:
        makers = [
            step for value in sources if (step := match.maker(value, *ops)) and match.are_only_users(value, steps)
        ]
        if not makers:
            break
        step = min(makers, key=lambda each: bool(each.result.shape))  # numbers first
        steps.append(step)
        sources = (sources - {step.result}) | set(reads_of(step))
        if len(sources) == 1 and next(iter(sources)).shape == match.last.result.shape:
            found.append((next(iter(sources)), steps[::-1]))
    return (each for each in reversed(found) if each[0].dtype.is_floating_point)


def _equals(x: Value, steps: list[Step], probe: np.ndarray, wanted: np.ndarray) -> bool:
    values = {x: probe}
    with np.errstate(all="ignore"):
        for step in steps:
            if any(isinstance(each, Size) for each in step.args) or step.kwargs.keys() & {"rounding_mode", "dtype"}:
                return False
            values[step.result] = (_POINTWISE | _OVER_ROWS)[step.op](*map_values(values.get, step.args), **step.kwargs)
    return bool(np.allclose(values[steps[-1].result], wanted, rtol=1e-6, atol=1e-6))


def activation(match: Match) -> Value | None:
    for x, steps in _formulas(match, _POINTWISE):
        if any(step.op in ("tanh", "erf", "sigmoid", "exp") for step in steps):
            probe = np.linspace(-7, 7, 38)
            for op, options, formula in _ACTIVATIONS:
                if _equals(x, steps, probe, formula(probe)):
                    match.taken = steps
                    return match.add(op, x, shape=x.shape, **options)
    return None


def _reduced_axis(x: Value, steps: list[Step]) -> int | None:
    """The one axis, of a fixed size, that every reduction among the steps takes down to one element."""
    axes = set()
    for step in steps:
        if step.op in _OVER_ROWS:
            if len(step.result.shape) != len(x.shape) or step.args[0].shape != x.shape:
                return None
            axes |= {axis for axis, size in enumerate(x.shape) if step.result.shape[axis] != size} or {-1, -2}
    return axes.pop() if len(axes) == 1 and isinstance(x.shape[min(axes)], int) else None


def norm(match: Match) -> Value | None:
    for x, steps in _formulas(match, _POINTWISE | _OVER_ROWS):
        if (axis := _reduced_axis(x, steps)) is None:
            continue
        size: Any = x.shape[axis]
        for eps in {
            each for step in steps if step.op == "add" for each in step.args if type(each) is float and each > 0
        }:
            probe = np.random.default_rng(0).normal(0.5, 1, (3, size)) * [[1], [math.sqrt(eps)], [30]]
            for op, centred in (("rms_norm", probe), ("layer_norm", probe - probe.mean(-1, keepdims=True))):
                if _equals(x, steps, probe, centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + eps)):
                    match.taken, order = steps, [*(each for each in range(len(x.shape)) if each != axis), axis]
                    rows = match.permute(x, order)
                    normed = match.add(op, rows, [size], *[None] * (1 + (op == "layer_norm")), eps, shape=rows.shape)
                    return match.permute(normed, [order.index(each) for each in range(len(order))])
    return None

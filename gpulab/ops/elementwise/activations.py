"""Activation functions. The maths is in `shaders_glsl/functions/activations.glsl`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gpulab.graph import record
from gpulab.ops.elementwise.operators import flat, floating, gradient, operands, unary, where
from gpulab.tensors.mapping import apply
from gpulab.tensors.tensor import Tensor


def relu(x: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0)."""
    out = unary("relu", x, uses="output", on_integers=True, curvature=flat)
    return x.copy_(out) if inplace else out


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """x above zero and `negative_slope * x` below."""
    return unary("leaky_relu", x, negative_slope, curvature=flat)


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return unary("sigmoid", x, uses="output", curvature=lambda y: 1 - 2 * y)


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return unary("tanh", x, uses="output", curvature=lambda y: -2 * y)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """x times the normal distribution function of x, or with `approximate="tanh"` its common stand-in."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    if approximate == "tanh":
        return unary("gelu_tanh", x, curvature=_gelu_tanh_curvature)
    return unary("gelu", x, curvature=lambda x: (2 - x.square()) * (-x.square() / 2).exp() / math.sqrt(2 * math.pi))


def _gated_curvature(x: Tensor, u: Tensor, slope: Tensor | float = 1, curvature: Tensor | float = 0) -> Tensor:
    """The second derivative of x * sigmoid(u), from u and its first two derivatives."""
    s = sigmoid(u)
    return s * (1 - s) * (2 * slope + x * (curvature + (1 - 2 * s) * slope * slope))


def _gelu_tanh_curvature(x: Tensor) -> Tensor:
    linear = 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715 * linear
    return _gated_curvature(x, x * (linear + cubic * x.square()), linear + 3 * cubic * x.square(), 6 * cubic * x)


def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return unary("silu", x, curvature=lambda x: _gated_curvature(x, x))


def softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta x)) / beta, or x itself once `beta * x` passes the threshold."""
    return unary("softplus", x, beta, threshold, curvature=_softplus_curvature)


def _softplus_curvature(x: Tensor, beta: float, threshold: float) -> Tensor:
    return where(beta * x > threshold, 0, beta * sigmoid(beta * x) * sigmoid(-beta * x))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up."""

    def backward(g: Tensor, gate: Tensor, up: Tensor) -> tuple[Any, ...]:
        return lambda: gradient("swiglu_gate_grad", g, gate, up), lambda: apply("swiglu", gate, g, dtype=g.dtype)

    (gate, up), dtype = operands("swiglu", gate, up)
    out = apply("swiglu", gate, up, dtype=floating(dtype))
    return record("swiglu", out, (gate, up), backward, (gate, up), twin=lambda gate, up: silu(gate) * up)


def by_name(layer: str, name: str | None) -> Callable[[Tensor], Tensor]:
    """The function for a layer's `activation=` option. Fusion runs it in the dispatch that makes its input."""
    known: dict[str, Any] = {op.__name__: op for op in (relu, leaky_relu, sigmoid, tanh, gelu, silu)}
    if name is None or name == "none":
        return lambda x: x
    if name not in known:
        raise ValueError(f"{layer}: activation must be one of none, {', '.join(known)}; got {name!r}")
    return known[name]

"""Activation functions. The maths is in `shaders_glsl/functions/activations.glsl`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpulab.graph import record
from gpulab.ops.elementwise.operators import floating, gradient, operands, unary
from gpulab.tensors.mapping import apply
from gpulab.tensors.tensor import Tensor


def relu(x: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0)."""
    out = unary("relu", x, uses="output", on_integers=True)
    return x.copy_(out) if inplace else out


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """x above zero and `negative_slope * x` below."""
    return unary("leaky_relu", x, negative_slope)


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return unary("sigmoid", x, uses="output")


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return unary("tanh", x, uses="output")


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """x times the normal distribution function of x, or with `approximate="tanh"` its common stand-in."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return unary("gelu" if approximate == "none" else "gelu_tanh", x)


def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return unary("silu", x)


def softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta x)) / beta, or x itself once `beta * x` passes the threshold."""
    return unary("softplus", x, beta, threshold)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up."""

    def backward(g: Tensor, gate: Tensor, up: Tensor) -> tuple[Any, ...]:
        return lambda: gradient("swiglu_gate_grad", g, gate, up), lambda: apply("swiglu", gate, g, dtype=g.dtype)

    (gate, up), dtype = operands("swiglu", gate, up)
    return record("swiglu", apply("swiglu", gate, up, dtype=floating(dtype)), (gate, up), backward, (gate, up))


def by_name(layer: str, name: str | None) -> Callable[[Tensor], Tensor]:
    """The function for a layer's `activation=` option. Fusion runs it in the dispatch that makes its input."""
    known: dict[str, Any] = {op.__name__: op for op in (relu, leaky_relu, sigmoid, tanh, gelu, silu)}
    if name is None or name == "none":
        return lambda x: x
    if name not in known:
        raise ValueError(f"{layer}: activation must be one of none, {', '.join(known)}; got {name!r}")
    return known[name]

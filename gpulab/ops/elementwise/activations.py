"""Activation functions. The maths is in `shaders_glsl/functions/activations.glsl`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gpulab.graph import needs_gradient, record
from gpulab.ops.creation import as_tensor
from gpulab.ops.elementwise.operators import Curvature, flat, floating, gradient, operands, unary, where
from gpulab.tensors.mapping import apply
from gpulab.tensors.tensor import Tensor, axis_index

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _activation(
    name: str,
    input: Tensor,
    *settings: float,
    curvature: Curvature,
    uses: str = "input",
    on_integers: bool = False,
    inplace: bool = False,
) -> Tensor:
    """`unary`, or with `inplace` the same written over its input, with no more stores than backward needs."""
    x = source = as_tensor(input)
    if inplace and not (x.dtype.is_floating_point or on_integers):
        raise TypeError(f"{name}: a floating-point result cannot be stored in place in a {x.dtype} tensor")
    if inplace and needs_gradient(x):
        if uses == "output" and x.base is None and not x.is_leaf:

            def backward(g: Tensor, y: Tensor) -> tuple[Tensor]:
                return (gradient(f"{name}_grad", g, y, *settings, curvatures=[curvature]),)

            apply(name, x, *settings, dtype=x.dtype, out=x)
            return record(name, x, (x,), backward, (x,), differentiable=True)
        source = record("clone", apply("copy", x, dtype=x.dtype), (x,), lambda g: (g,), differentiable=True)
    out = unary(name, source, *settings, uses=uses, on_integers=on_integers, curvature=curvature)
    return x.copy_(out) if inplace else out


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0)."""
    return _activation("relu", input, curvature=flat, uses="output", on_integers=True, inplace=inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x above zero and `negative_slope * x` below."""
    uses = "output" if inplace and negative_slope >= 0 else "input"  # the two then have the same sign
    return _activation("leaky_relu", input, negative_slope, curvature=flat, uses=uses, inplace=inplace)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with a learned slope: one for all, or one for each channel of [batch, channels, ...]."""
    x, weight = as_tensor(input), as_tensor(weight)
    if weight.ndim > 1 or weight.numel() not in (1, *x.shape[1:2]):
        raise ValueError(f"prelu: needs one slope, or one for each channel of shape {x.shape}; got {weight.shape}")
    slope = weight.reshape(() if weight.numel() == 1 else (len(weight), *[1] * (x.ndim - 2)))

    def backward(g: Tensor, x: Tensor, slope: Tensor) -> tuple[Any, ...]:
        return lambda: where(x > 0, g, g * slope), lambda: where(x > 0, 0.0, g.float() * x)

    out = apply("leaky_relu", x, slope, dtype=floating(x.dtype), name="prelu")
    return record("prelu", out, (x, slope), backward, (x, slope), differentiable=True)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """x limited to [min_val, max_val]. Unlike `clamp`'s, its gradient at the bounds is zero."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val={min_val} is above max_val={max_val}")
    if (x := as_tensor(input)).dtype.is_integer:
        return (x.clamp_ if inplace else x.clamp)(int(min_val), int(max_val))
    return _activation("hardtanh", x, min_val, max_val, curvature=flat, inplace=inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """x limited to [0, 6]."""
    return hardtanh(input, 0, 6, inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """x / 6 + 1 / 2, limited to [0, 1]."""
    return _activation("hardsigmoid", input, curvature=flat, inplace=inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * hardsigmoid(x)."""
    return _activation("hardswish", input, curvature=lambda x: (x.abs() < 3) / 3, inplace=inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above zero and `alpha * (exp(x) - 1)` below."""
    return _activation("elu", input, alpha, 1.0, curvature=_elu_curvature, inplace=inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, scaled so that it keeps mean 0 and variance 1."""
    return _activation("elu", input, _SELU_ALPHA, _SELU_SCALE, curvature=_elu_curvature, inplace=inplace)


def _elu_curvature(x: Tensor, alpha: float, scale: float) -> Tensor:
    return where(x > 0, -math.inf, x).exp() * (alpha * scale)


def sigmoid(input: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return _activation("sigmoid", input, uses="output", curvature=lambda y: 1 - 2 * y)


def logsigmoid(input: Tensor) -> Tensor:
    """The logarithm of `sigmoid`, without its underflow."""
    return _activation("logsigmoid", input, curvature=lambda x: -sigmoid(x) * sigmoid(-x))


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _activation("tanh", input, uses="output", curvature=lambda y: -2 * y)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x times the normal distribution function of x, or with `approximate="tanh"` its common stand-in."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    if approximate == "tanh":
        return _activation("gelu_tanh", input, curvature=_gelu_tanh_curvature)
    return _activation("gelu", input, curvature=_gelu_curvature)


def _gelu_curvature(x: Tensor) -> Tensor:
    return (2 - x.square()) * (-x.square() / 2).exp() / math.sqrt(2 * math.pi)


def _gated_curvature(x: Tensor, u: Tensor, slope: Tensor | float = 1, curvature: Tensor | float = 0) -> Tensor:
    """The second derivative of x * sigmoid(u), from u and its first two derivatives."""
    s = sigmoid(u)
    return s * (1 - s) * (2 * slope + x * (curvature + (1 - 2 * s) * slope * slope))


def _gelu_tanh_curvature(x: Tensor) -> Tensor:
    linear = 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715 * linear
    return _gated_curvature(x, x * (linear + cubic * x.square()), linear + 3 * cubic * x.square(), 6 * cubic * x)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x * sigmoid(x)."""
    return _activation("silu", input, curvature=lambda x: _gated_curvature(x, x), inplace=inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * tanh(softplus(x))."""
    return _activation("mish", input, curvature=_mish_curvature, inplace=inplace)


def _mish_curvature(x: Tensor) -> Tensor:
    s, t = sigmoid(x), tanh(softplus(x))
    return s * (1 - t.square()) * (2 + x * (1 - s - 2 * s * t))


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta x)) / beta, or x itself once `beta * x` passes the threshold."""
    return _activation("softplus", input, beta, threshold, curvature=_softplus_curvature)


def _softplus_curvature(x: Tensor, beta: float, threshold: float) -> Tensor:
    return where(beta * x > threshold, 0, beta * sigmoid(beta * x) * sigmoid(-beta * x))


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of an axis times the sigmoid of its second half."""
    x = as_tensor(input)
    if not x.ndim or x.shape[axis_index("glu", dim, x.shape)] % 2:
        raise ValueError(f"glu: cannot halve axis {dim} of shape {x.shape}")
    values, gates = x.split([x.shape[dim] // 2] * 2, dim)
    return values * sigmoid(gates)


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

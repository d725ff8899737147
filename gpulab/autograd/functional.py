"""Derivatives of a function as whole tensors, from one backward pass for each element of its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gpulab.autograd.engine import grad
from gpulab.graph import enable_grad
from gpulab.ops.creation import zeros, zeros_like
from gpulab.ops.joining import stack
from gpulab.tensors.tensor import Tensor

Inputs = Tensor | Sequence[Tensor]


def _variables(inputs: Inputs, create_graph: bool) -> list[Tensor]:
    tensors = [inputs] if isinstance(inputs, Tensor) else inputs
    return [x.reshape(x.shape) if create_graph and x.requires_grad else x.detach().requires_grad_() for x in tensors]


def _gradients(y: Tensor, variables: list[Tensor], create_graph: bool) -> Sequence[Tensor]:
    if not y.requires_grad:
        return [zeros_like(x) for x in variables]
    return grad(y, variables, retain_graph=True, create_graph=create_graph, materialize_grads=True)


@enable_grad()
def jacobian(func: Callable[..., Any], inputs: Inputs, create_graph: bool = False) -> Any:
    """d func / d inputs, of shape [*output, *input]. Several outputs or inputs give tuples, the outputs' outermost."""
    variables = _variables(inputs, create_graph)

    def of(output: Tensor) -> Any:
        rows = [_gradients(y, variables, create_graph) for y in output.reshape(output.numel())]
        blocks = [
            stack([row[i] for row in rows]).reshape(output.shape + x.shape) if rows else zeros(output.shape + x.shape)
            for i, x in enumerate(variables)
        ]
        return blocks[0] if isinstance(inputs, Tensor) else tuple(blocks)

    outputs = func(*variables)
    return of(outputs) if isinstance(outputs, Tensor) else tuple(map(of, outputs))


def hessian(func: Callable[..., Tensor], inputs: Inputs, create_graph: bool = False) -> Any:
    """The second derivatives of a function with one number for a result, of shape [*input, *input]."""

    def slopes(*variables: Tensor) -> Any:
        if (value := func(*variables)).numel() != 1:
            raise ValueError(f"hessian: the function must give one number, but gave shape {value.shape}")
        gradients = _gradients(value, list(variables), create_graph=True)
        return gradients[0] if isinstance(inputs, Tensor) else gradients

    return jacobian(slopes, inputs, create_graph)


def Variable(data: Tensor, requires_grad: bool = False) -> Tensor:
    """A new leaf on the same memory. Older PyTorch programs wrap their tensors in it."""
    return data.detach().requires_grad_(requires_grad)

"""All parameters as one vector, and back."""

from __future__ import annotations

from collections.abc import Iterable

from gpulab.ops.creation import as_tensor
from gpulab.ops.joining import cat
from gpulab.tensors.tensor import Tensor


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The elements of all the tensors, one after another."""
    return cat([x.reshape(-1) for x in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copies a vector into the parameters, in order."""
    parameters, vec = list(parameters), as_tensor(vec).detach()
    sizes = [x.numel() for x in parameters]
    if vec.shape != (sum(sizes),):
        raise ValueError(f"vector_to_parameters: the parameters need shape ({sum(sizes)},), got {vec.shape}")
    for x, part in zip(parameters, vec.split(sizes), strict=True):
        x.detach().copy_(part.reshape(x.shape))

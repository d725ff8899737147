"""Gradient clipping. It stays on the device, so it works under capture."""

from __future__ import annotations

from collections.abc import Iterable

from gpulab.ops.creation import zeros
from gpulab.ops.joining import stack
from gpulab.runtime import origin
from gpulab.tensors import packing
from gpulab.tensors.tensor import Tensor


def _with_gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    return [parameter for parameter in {id(x): x for x in listed}.values() if parameter.grad is not None]


def _write_back(gradients: Tensor, parameters: list[Tensor]) -> None:
    packing.scatter(gradients, [parameter.grad for parameter in parameters if parameter.grad is not None])


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scales the gradients down together, so that their joint norm is at most `max_norm`. Returns the norm before."""
    if not norm_type > 0 or not max_norm >= 0:
        raise ValueError(f"clip_grad_norm_: needs max_norm >= 0 and norm_type > 0, got {max_norm} and {norm_type}")
    with origin.phase("optimizer"):
        # Packed as the optimiser wants them anyway, so that all of them take one reduction and one scaling.
        batches = packing.batches(_with_gradients(parameters))
        packs = [packing.pack_gradients(batch) for batch in batches]
        norms = [gradients.float().norm(norm_type) for gradients in map(packing.unpadded, packs, batches)] or [zeros()]
        total = norms[0] if len(norms) == 1 else stack(norms).norm(norm_type)
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
        for batch, gradients in zip(batches, packs, strict=True):
            _write_back(gradients.mul_(factor), batch)
    return total


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limits every element of the gradients to [-clip_value, clip_value]."""
    with origin.phase("optimizer"):
        for batch in packing.batches(_with_gradients(parameters)):
            gradients = packing.pack_gradients(batch)
            # An overflow under loss scaling must stay visible, so that the optimiser skips the step.
            scaled = any(parameter.grad is not None and parameter.grad.loss_scaled for parameter in batch)
            clipped = gradients.clamp(-clip_value, clip_value)
            gradients.copy_(clipped.where(gradients.isfinite(), gradients) if scaled else clipped)
            _write_back(gradients, batch)

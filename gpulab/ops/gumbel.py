"""Drawing a class in a way that has a gradient."""

from __future__ import annotations

from gpulab.ops.creation import as_tensor, zeros_like
from gpulab.ops.norm.normalising import softmax
from gpulab.ops.random import rand
from gpulab.tensors.tensor import Tensor

_HALF_STEP = 2**-25  # of `rand`, which gives zero but never one


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """The softmax, at temperature `tau`, of the logits plus Gumbel noise. `eps` has no effect, as in PyTorch.

    With `hard` the result is a one-hot draw from softmax(logits), with the soft result's gradient.
    """
    logits = as_tensor(logits)
    noise = -(-rand(logits.shape).clamp(min=_HALF_STEP).log()).log()
    soft = softmax((logits + noise) / tau, dim).to(logits.dtype)
    return zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0) + (soft - soft.detach()) if hard else soft

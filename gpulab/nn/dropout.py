"""Dropout."""

from __future__ import annotations

from gpulab.nn.module import Module
from gpulab.ops.random import dropout
from gpulab.tensors.tensor import Tensor


class Dropout(Module):
    """While training, zeroes each element with probability p and scales up the rest."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"Dropout: p must be between 0 and 1, got {p}")
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)

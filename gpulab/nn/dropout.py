"""Dropout."""

from __future__ import annotations

from gpulab.nn.module import Module
from gpulab.ops import dropout
from gpulab.tensors.tensor import Tensor


class _Dropout(Module):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        dropout.check_probability(type(self).__name__, p)
        self.p, self.inplace = p, inplace


class Dropout(_Dropout):
    """While training, zeroes each element with probability p and scales up the rest."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout.dropout(input, self.p, self.training, self.inplace)


class Dropout1d(_Dropout):
    """Dropout of whole channels of [batch, channels, length]."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout.dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(_Dropout):
    """Dropout of whole channels of [batch, channels, height, width]."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout.dropout2d(input, self.p, self.training, self.inplace)


class Dropout3d(_Dropout):
    """Dropout of whole channels of [batch, channels, depth, height, width]."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout.dropout3d(input, self.p, self.training, self.inplace)

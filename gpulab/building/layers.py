"""The two layers that blocks need beyond `nn`. An exported network carries a copy of those that it uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpulab import nn


class Chain(nn.Sequential):
    """A Sequential that passes on only the first item of a tuple, such as an LSTM's output without its state."""

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
            x = x[0] if isinstance(x, tuple) else x
        return x


class Apply(nn.Module):
    """A function as a layer."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Any) -> Any:
        return self.function(x)

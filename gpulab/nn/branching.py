"""Layers whose input takes more than one path."""

from __future__ import annotations

import functools
from typing import Any

from gpulab.dtypes import DType
from gpulab.nn.containers import ModuleList, Sequential
from gpulab.nn.linear import Linear
from gpulab.nn.module import Module
from gpulab.nn.parameters import Composite
from gpulab.ops.creation import as_tensor
from gpulab.ops.elementwise.activations import swiglu
from gpulab.ops.elementwise.operators import add
from gpulab.ops.joining import cat
from gpulab.tensors.tensor import Tensor


class Residual(Module):
    """x + inner(x). Several layers run one after another as the inner one."""

    def __init__(self, inner: Module, *more: Module) -> None:
        super().__init__()
        self.add_module("inner", Sequential(inner, *more) if more else inner)

    def forward(self, x: Tensor) -> Tensor:
        x = as_tensor(x)
        change = self.inner(x)
        if change.shape != x.shape:
            raise ValueError(f"Residual: the inner layers turn shape {x.shape} into {change.shape}")
        return x + change


class Parallel(ModuleList):
    """Gives every branch the input, and combines their results by "concat", "add" or "avg".

    "concat" joins along `dim`. By default that is the channels of images and of what convolutions give, and otherwise
    the last axis, the features.
    """

    def __init__(self, *branches: Module, combine: str = "concat", dim: int | None = None) -> None:
        super().__init__(branches)
        if combine not in ("concat", "add", "avg") or not branches:
            raise ValueError(f"Parallel: needs branches, and combine='concat', 'add' or 'avg', got {combine!r}")
        self.combine, self.dim = combine, dim

    def forward(self, x: Tensor) -> Tensor:
        results = [branch(x) for branch in self]
        if self.combine == "concat":
            channels = results[0].ndim > 3 or any(hasattr(layer, "kernel_size") for layer in self.modules())
            return cat(results, self.dim if self.dim is not None else 1 if channels else -1)
        if len({result.shape for result in results}) > 1:
            raise ValueError(f"Parallel: cannot {self.combine} the shapes {[result.shape for result in results]}")
        total = functools.reduce(add, results)
        return total / len(results) if self.combine == "avg" else total


class SwiGLU(Composite):
    """down(silu(gate(x)) * up(x)), the feed-forward half of a Llama block."""

    def __init__(
        self, in_features: int, hidden_features: int, bias: bool = False, device: Any = None, dtype: DType | None = None
    ) -> None:
        super().__init__()
        self.in_features, self.hidden_features = in_features, hidden_features
        self.gate = Linear(in_features, hidden_features, bias, device, dtype)
        self.up = Linear(in_features, hidden_features, bias, device, dtype)
        self.down = Linear(hidden_features, in_features, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(swiglu(self.gate(x), self.up(x)))

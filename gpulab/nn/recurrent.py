"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpulab.nn.linear import uniform_parameter
from gpulab.nn.module import Module
from gpulab.ops.creation import as_tensor
from gpulab.ops.recurrent.rnn import Weights, recurrent
from gpulab.tensors.tensor import Tensor


class _Recurrent(Module):
    _gates: int

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        super().__init__()
        name, sizes = type(self).__name__, (input_size, hidden_size, num_layers)
        if min(sizes) < 1:
            raise ValueError(f"{name}: input_size, hidden_size and num_layers must be at least 1, got {sizes}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"{name}: dropout must be between 0 and 1, got {dropout}")
        self.input_size, self.hidden_size, self.num_layers = sizes
        self.bias, self.batch_first, self.dropout, self.bidirectional = bias, batch_first, dropout, bidirectional
        width = self._gates * hidden_size
        for layer in range(num_layers):
            features = hidden_size * len(self._directions) if layer else input_size
            shapes = [(width, features), (width, hidden_size), (width,), (width,)]
            for reverse in self._directions:
                for key, shape in zip(self._keys(layer, reverse), shapes, strict=False):
                    self.register_parameter(key, uniform_parameter(shape, hidden_size))

    @property
    def _directions(self) -> tuple[bool, ...]:
        return (False, True) if self.bidirectional else (False,)

    def _keys(self, layer: int, reverse: bool) -> list[str]:
        return [f"{field}_l{layer}{'_reverse' * reverse}" for field in Weights._fields[: 4 if self.bias else 2]]

    def flatten_parameters(self) -> None:
        """Does nothing. Code written for PyTorch calls it."""

    def _run(self, kind: str, x: Tensor, state: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        x = as_tensor(x)
        self._check(x, state)
        layers = [
            [Weights(*(getattr(self, key) for key in self._keys(layer, reverse))) for reverse in self._directions]
            for layer in range(self.num_layers)
        ]
        dropout = self.dropout if self.training else 0.0
        if x.ndim == 3:
            return recurrent(kind, x, layers, state, self.batch_first, dropout)
        state = [each if each is None else each.unsqueeze(1) for each in state]
        return tuple(each.squeeze(1) for each in recurrent(kind, x.unsqueeze(1), layers, state, False, dropout))

    def _check(self, x: Tensor, state: Sequence[Tensor | None]) -> None:
        name, axes = type(self).__name__, "batch, time" if self.batch_first else "time, batch"
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            size = self.input_size
            raise ValueError(f"{name}: needs an input of shape [{axes}, {size}] or [time, {size}], got {x.shape}")
        time_axis = int(self.batch_first and x.ndim == 3)
        if not x.shape[time_axis]:
            raise ValueError(f"{name}: an input of shape {x.shape} has no time steps")
        batch = (x.shape[1 - time_axis],) if x.ndim == 3 else ()
        shape = (self.num_layers * len(self._directions), *batch, self.hidden_size)
        for each in state:
            if each is not None and not (isinstance(each, Tensor) and each.shape == shape):
                got = each.shape if isinstance(each, Tensor) else type(each).__name__
                raise ValueError(f"{name}: an input of shape {x.shape} needs a state of shape {shape}, got {got}")


class RNN(_Recurrent):
    """h = tanh(x W_ih^T + b_ih + h W_hh^T + b_hh) at each time, or "relu" as the `nonlinearity`.

    `output, h_n = rnn(x, h_0)`. x is [time, batch, input_size], or [batch, time, input_size] with `batch_first`.
    States are [num_layers * directions, batch, hidden_size], and start as zeros unless given.
    """

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"RNN: nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        self.nonlinearity = nonlinearity

    def forward(self, x: Tensor, hx: Tensor | None = None) -> tuple[Tensor, ...]:
        return self._run(self.nonlinearity, x, (hx,))


class LSTM(_Recurrent):
    """Long short-term memory, with the gates in the order i, f, g, o.

    `output, (h_n, c_n) = lstm(x, (h_0, c_0))`. x is [time, batch, input_size], or [batch, time, input_size] with
    `batch_first`. States are [num_layers * directions, batch, hidden_size], and start as zeros unless given.
    """

    _gates = 4

    def forward(self, x: Tensor, hx: Sequence[Tensor] | None = None) -> tuple[Tensor, Any]:
        if hx is not None and not (isinstance(hx, (tuple, list)) and len(hx) == 2):
            raise ValueError(f"LSTM: the state must be a pair (h, c), got {type(hx).__name__}")
        output, h, c = self._run("lstm", x, (None, None) if hx is None else hx)
        return output, (h, c)

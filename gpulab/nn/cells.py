"""Recurrent cells, which take one step at a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpulab.dtypes import DType
from gpulab.errors import type_name
from gpulab.nn.module import Module
from gpulab.nn.parameters import empty_parameter, fill_uniform
from gpulab.ops.creation import as_tensor
from gpulab.ops.recurrent.cells import GATES, Weights, step
from gpulab.tensors.tensor import Shape, Tensor


def checked_nonlinearity(layer: str, nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"{layer}: nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
    return nonlinearity


def checked_state(layer: str, x: Tensor, state: Any, shape: Shape) -> Tensor | None:
    if state is not None and getattr(state, "shape", None) != shape:
        got = tuple(state.shape) if hasattr(state, "shape") else type_name(state)
        raise ValueError(f"{layer}: an input of shape {x.shape} needs a state of shape {shape}, got {got}")
    return None if state is None else as_tensor(state)


def state_pair(layer: str, hx: Sequence[Tensor] | None) -> Sequence[Tensor | None]:
    if hx is not None and not (isinstance(hx, (tuple, list)) and len(hx) == 2):
        raise ValueError(f"{layer}: the state must be a pair (h, c), got {type_name(hx)}")
    return (None, None) if hx is None else hx


class _Cell(Module):
    _kind: str

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: DType | None = None
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        width = GATES[self._kind] * hidden_size
        self.weight_ih, self.weight_hh = (empty_parameter((width, n), device, dtype) for n in (input_size, hidden_size))
        self.bias_ih, self.bias_hh = (empty_parameter(width, device, dtype) if bias else None for _ in range(2))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill_uniform(list(self.parameters()), self.hidden_size)

    def _step(self, kind: str, input: Tensor, state: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        x, name, size = as_tensor(input), type(self).__name__, self.input_size
        if x.ndim not in (1, 2) or x.shape[-1] != size:
            raise ValueError(f"{name}: needs an input of shape [batch, {size}] or [{size}], got {x.shape}")
        state = [checked_state(name, x, each, (*x.shape[:-1], self.hidden_size)) for each in state]
        return step(kind, x, Weights(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh), state)


class RNNCell(_Cell):
    """One step of an RNN: `h = cell(x, h)`, for x of [batch, input_size]. The state starts as zeros unless given."""

    _kind = "tanh"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.nonlinearity = checked_nonlinearity("RNNCell", nonlinearity)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._step(self.nonlinearity, input, (hx,))[0]


class GRUCell(_Cell):
    """One step of a GRU: `h = cell(x, h)`, for x of [batch, input_size]. The state starts as zeros unless given."""

    _kind = "gru"

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._step("gru", input, (hx,))[0]


class LSTMCell(_Cell):
    """One step of an LSTM: `h, c = cell(x, (h, c))`, for x of [batch, input_size]. States start as zeros."""

    _kind = "lstm"

    def forward(self, input: Tensor, hx: Sequence[Tensor] | None = None) -> tuple[Tensor, ...]:
        return self._step("lstm", input, state_pair("LSTMCell", hx))

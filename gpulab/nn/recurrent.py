"""Recurrent layers, over whole sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpulab.dtypes import DType
from gpulab.nn.cells import checked_nonlinearity, checked_state, state_pair
from gpulab.nn.module import Module
from gpulab.nn.packed import PackedSequence, recurrent_packed
from gpulab.nn.parameters import empty_parameter, fill_uniform
from gpulab.ops.creation import as_tensor
from gpulab.ops.recurrent.cells import GATES, Weights
from gpulab.ops.recurrent.rnn import recurrent
from gpulab.tensors.tensor import Tensor


class _Recurrent(Module):
    _kind: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        name, sizes = type(self).__name__, (input_size, hidden_size, num_layers)
        if min(sizes) < 1:
            raise ValueError(f"{name}: input_size, hidden_size and num_layers must be at least 1, got {sizes}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"{name}: dropout must be between 0 and 1, got {dropout}")
        if proj_size and not (self._kind == "lstm" and 0 < proj_size < hidden_size):
            raise ValueError(f"{name}: proj_size is for an LSTM, and smaller than its hidden_size; got {proj_size}")
        self.input_size, self.hidden_size, self.num_layers = sizes
        self.bias, self.batch_first, self.dropout, self.bidirectional = bias, batch_first, dropout, bidirectional
        self.proj_size = proj_size
        width, outputs = GATES[self._kind] * hidden_size, proj_size or hidden_size
        for layer in range(num_layers):
            features = outputs * len(self._directions) if layer else input_size
            shapes = [(width, features), (width, outputs), (width,), (width,), (proj_size, hidden_size)]
            for reverse in self._directions:
                for field, key in self._keys(layer, reverse).items():
                    self.register_parameter(key, empty_parameter(shapes[Weights._fields.index(field)], device, dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill_uniform(list(self.parameters()), self.hidden_size)

    def flatten_parameters(self) -> None:
        """Does nothing. Code written for PyTorch calls it."""

    def extra_repr(self) -> str:
        return super().extra_repr().replace(", proj_size=0", "")

    @property
    def _directions(self) -> tuple[bool, ...]:
        return (False, True) if self.bidirectional else (False,)

    def _keys(self, layer: int, reverse: bool) -> dict[str, str]:
        present = True, True, self.bias, self.bias, self.proj_size
        fields = [field for field, is_there in zip(Weights._fields, present, strict=True) if is_there]
        return {field: f"{field}_l{layer}{'_reverse' * reverse}" for field in fields}

    def _weights(self, layer: int, reverse: bool) -> Weights:
        return Weights(**{field: getattr(self, key) for field, key in self._keys(layer, reverse).items()})

    def _run(self, kind: str, input: Tensor | PackedSequence, state: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        layers = [[self._weights(layer, reverse) for reverse in self._directions] for layer in range(self.num_layers)]
        dropout = self.dropout if self.training else 0.0
        if isinstance(input, PackedSequence):
            first_step = input.data[: input.batch_sizes[0]].unsqueeze(int(self.batch_first))
            return recurrent_packed(kind, input, layers, self._checked(first_step, state), dropout)
        state = self._checked(x := as_tensor(input), state)
        if x.ndim == 3:
            return recurrent(kind, x, layers, state, self.batch_first, dropout)
        state = [each if each is None else each.unsqueeze(1) for each in state]
        return tuple(each.squeeze(1) for each in recurrent(kind, x.unsqueeze(1), layers, state, False, dropout))

    def _checked(self, x: Tensor, state: Sequence[Tensor | None]) -> list[Tensor | None]:
        name, axes = type(self).__name__, "batch, time" if self.batch_first else "time, batch"
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            size = self.input_size
            raise ValueError(f"{name}: needs an input of shape [{axes}, {size}] or [time, {size}], got {x.shape}")
        time_axis = int(self.batch_first and x.ndim == 3)
        if not x.shape[time_axis]:
            raise ValueError(f"{name}: an input of shape {x.shape} has no time steps")
        lead = (self.num_layers * len(self._directions), *((x.shape[1 - time_axis],) if x.ndim == 3 else ()))
        widths = self.proj_size or self.hidden_size, self.hidden_size
        return [checked_state(name, x, each, (*lead, width)) for each, width in zip(state, widths, strict=False)]


class RNN(_Recurrent):
    """h = tanh(x W_ih^T + b_ih + h W_hh^T + b_hh) at each time, or "relu" as the `nonlinearity`.

    `output, h_n = rnn(x, h_0)`. x is [time, batch, input_size], or [batch, time, input_size] with `batch_first`.
    States are [num_layers * directions, batch, hidden_size], and start as zeros unless given.
    """

    _kind = "tanh"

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
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        checked_nonlinearity("RNN", nonlinearity)
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype
        )
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, ...]:
        return self._run(self.nonlinearity, input, (hx,))


class GRU(_Recurrent):
    """A gated recurrent unit, with the gates in the order reset, update, candidate. It is called as RNN is."""

    _kind = "gru"

    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, ...]:
        return self._run("gru", input, (hx,))


class LSTM(_Recurrent):
    """Long short-term memory, with the gates in the order i, f, g, o.

    `output, (h_n, c_n) = lstm(x, (h_0, c_0))`. x is [time, batch, input_size], or [batch, time, input_size] with
    `batch_first`. States are [num_layers * directions, batch, hidden_size], and start as zeros unless given. With
    `proj_size`, a matmul narrows h to that width at every step.
    """

    _kind = "lstm"

    def forward(self, input: Tensor, hx: Sequence[Tensor] | None = None) -> tuple[Tensor, Any]:
        output, h, c = self._run("lstm", input, state_pair("LSTM", hx))
        return output, (h, c)

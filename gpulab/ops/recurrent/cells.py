"""One step of a recurrent layer in plain ops. The cells are this, and the shaders of `rnn` equal a loop over it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpulab.ops.joining import stack
from gpulab.ops.matmul.linear import linear
from gpulab.tensors.tensor import Tensor

GATES = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}


class Weights(NamedTuple):
    """A layer's parameters, in PyTorch's order and layout: the gates follow each other along the first axis."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None  # an LSTM's projection


def step(kind: str, x: Tensor, weights: Weights, state: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """The next state: h, and c for an LSTM. None stands for zeros."""
    return _advance(kind, linear(x, weights.weight_ih, weights.bias_ih), weights, state)


def unrolled(
    kind: str, x: Tensor, weights: Weights, state: Sequence[Tensor | None], reverse: bool
) -> tuple[Tensor, ...]:
    """h at every time of [times, samples, features], then the final state."""
    times, outputs = linear(x, weights.weight_ih, weights.bias_ih).unbind(0), []
    for from_input in times[::-1] if reverse else times:
        state = latest = _advance(kind, from_input, weights, state)
        outputs.append(latest[0])
    return stack(outputs[::-1] if reverse else outputs), *latest


def _advance(kind: str, from_input: Tensor, weights: Weights, state: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    h = from_input.new_zeros((*from_input.shape[:-1], weights.weight_hh.shape[1])) if state[0] is None else state[0]
    from_state = linear(h, weights.weight_hh, weights.bias_hh)
    if kind == "gru":
        (r, u, n), (state_r, state_u, state_n) = from_input.chunk(3, -1), from_state.chunk(3, -1)
        candidate = (n + (r + state_r).sigmoid() * state_n).tanh()
        return (candidate + (u + state_u).sigmoid() * (h - candidate),)
    z = from_input + from_state
    if kind != "lstm":
        return (z.tanh() if kind == "tanh" else z.relu(),)
    i, f, g, o = z.chunk(4, -1)
    c = i.sigmoid() * g.tanh() + f.sigmoid() * (0.0 if state[1] is None else state[1])
    h = o.sigmoid() * c.tanh()
    return h if weights.weight_hr is None else linear(h, weights.weight_hr), c

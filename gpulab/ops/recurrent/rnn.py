"""Recurrent layers. Only the matmul with the hidden state goes step by step; all others cover every time at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpulab import dtypes
from gpulab.graph import matmul_operands, needs_gradient, record
from gpulab.ops import dropout as dropouts
from gpulab.ops.joining import cat, stack
from gpulab.ops.matmul.linear import multiply, swapped
from gpulab.ops.recurrent import time_steps
from gpulab.ops.recurrent.cells import Weights, unrolled
from gpulab.ops.recurrent.time_steps import set_slot
from gpulab.ops.reductions import reduce
from gpulab.ops.shapes import concatenated, reshaped
from gpulab.tensors.launch import fits_binding
from gpulab.tensors.mapping import apply, copy, fill
from gpulab.tensors.tensor import Tensor, allocate, narrowed, permuted

# Which of a unit's four sums each gate of a GRU goes to. The candidate's two parts stay apart, so one place in each
# matrix holds zeros.
_GRU_PLACES = {"ih": (0, 1, 2), "hh": (0, 1, 3)}


def recurrent(
    kind: str,
    x: Tensor,
    layers: Sequence[Sequence[Weights]],
    state: Sequence[Tensor | None],
    batch_first: bool = False,
    dropout: float = 0.0,
) -> tuple[Tensor, ...]:
    """Runs an "lstm", a "gru", or an RNN of "tanh" or "relu". Gives h at every time, then the final state.

    Each layer has weights for one direction or for two. `state` is h, and c for an LSTM, each of shape
    [layers * directions, samples, units] or None for zeros. The caller has checked the shapes.
    """
    x, count = x.transpose(0, 1) if batch_first else x, sum(map(len, layers))
    starts, finals = zip(*([None] * count if each is None else each.unbind(0) for each in state), strict=True), []
    for depth, directions in enumerate(layers):
        x = dropouts.dropout(x, dropout) if depth and dropout else x
        turned, outputs = batch_first and depth == len(layers) - 1, []
        for reverse, weights in enumerate(directions):
            if weights.weight_hr is None:
                y, *final = _one_direction(kind, x, weights, next(starts), bool(reverse), turned)
            else:  # a projection is a second matmul in each step, which the shaders do not have
                y, *final = unrolled(kind, x, weights, next(starts), bool(reverse))
            outputs.append(y.transpose(0, 1) if turned else y)
            finals.append(final)
        x = cat(outputs, 2) if len(outputs) > 1 else outputs[0]
    return x, *(stack(each) if count > 1 else each[0].unsqueeze(0) for each in zip(*finals, strict=True))


def _one_direction(
    kind: str, x: Tensor, weights: Weights, state: tuple[Tensor | None, ...], reverse: bool, batch_first: bool
) -> tuple[Tensor, ...]:
    """x and the output are [times, samples, features]; `batch_first` says only how the output lies in memory."""
    op, gates = (kind, 4) if kind in ("lstm", "gru") else ("rnn", 1)
    (times, samples, features), units = x.shape, weights.weight_hh.shape[1]
    rows, width = times * samples, units * gates
    cell = {"units": units, "GATES": gates, "RELU": kind == "relu", "GRU": kind == "gru"}
    inputs, input_weights, hidden_weights = matmul_operands(op, x, weights.weight_ih, weights.weight_hh)
    dtype, inputs = inputs.dtype, reshaped(inputs, (rows, features))
    input_weights, hidden_weights = _by_unit(op, "ih", input_weights), _by_unit(op, "hh", hidden_weights)

    z = multiply(inputs, swapped(input_weights), dtypes.float32, f"{op}_input")
    if weights.bias_ih is not None and weights.bias_hh is not None:
        biases = _by_unit(op, "ih", weights.bias_ih), _by_unit(op, "hh", weights.bias_hh)
        z = apply("add", z, apply("add", *biases, dtype=dtypes.float32, name="bias"), dtype=dtypes.float32, name="bias")
    z, y = reshaped(z, (times, samples, width)), allocate((times, samples, units), dtype)
    if batch_first and fits_binding(y):
        y = permuted(allocate((samples, times, units), dtype), (1, 0, 2))
    cells = allocate((times + 1, samples, units), dtypes.float32) if gates == 4 else None
    if cells is not None:
        set_slot(cells, times * reverse, state[-1])
    hidden = time_steps.run(
        op,
        copy(swapped(hidden_weights)),
        state[0],
        reverse,
        {"gates": z, "cells": cells, "y": y},
        BACKWARD=False,
        **cell,
    )
    finals = [
        copy(_slots(each, times * (not reverse), 1), dtype)
        for each in (hidden, cells)[: len(state)]
        if each is not None
    ]
    wanted, x_dtype = [needs_gradient(each) for each in weights[:4]], x.dtype

    def backward(dy: Tensor | None, final_dh: Tensor | None, *others: Any) -> tuple[Any, ...]:
        *final_dc, inputs, input_weights, hidden_weights, z, cells, hidden = others
        dc = allocate((samples, units), dtypes.float32) if gates == 4 else None
        if dc is not None:
            fill(dc, 0) if not final_dc or final_dc[0] is None else copy(final_dc[0], out=dc)
        timed = {"saved_gates": z, "saved_cells": cells, "dy": dy if dy is None or fits_binding(dy) else copy(dy)}
        carried = time_steps.run(
            f"{op}_grad", hidden_weights, None, not reverse, timed, final_dh=final_dh, dc=dc, BACKWARD=True, **cell
        )
        dz, first_dz = _slots(carried, int(reverse), times), _slots(carried, times * reverse, 1)
        previous = _slots(hidden, int(reverse), times) if wanted[1] else None
        gradients = _weight_gradients(op, dz, inputs, previous, wanted)

        def state_grad() -> Tensor:
            through_weights = multiply(first_dz, hidden_weights, dtypes.float32, f"{op}_grad_state")
            return through_weights + dc if kind == "gru" else through_weights

        return (
            lambda: reshaped(multiply(dz, input_weights, x_dtype, f"{op}_grad_input"), (times, samples, features)),
            *gradients,
            state_grad,
            *[dc for _ in final_dc],
        )

    def twin(x: Tensor, *others: Any) -> list[Tensor]:
        return [each.to(dtype) for each in unrolled(kind, x, Weights(*others[:4]), others[4:], reverse)]

    saved = inputs if wanted[0] else None, input_weights, hidden_weights, z, cells, hidden
    return record(op, (y, *finals), (x, *weights[:4], *state), backward, saved, twin=twin)


def _weight_gradients(
    op: str, dz: Tensor, inputs: Tensor | None, previous: Tensor | None, wanted: list[bool]
) -> list[Tensor | None]:
    """Those of the four weights, each one GEMM over all times. The two biases share one sum."""
    bias = allocate(dz.shape[1:], dtypes.float32) if any(wanted[2:]) else None
    if bias is not None and inputs is None:
        reduce("sum", dz, [0], bias, f"{op}_grad_bias")
    input_grad = None if inputs is None else multiply(swapped(dz), inputs, dtypes.float32, f"{op}_grad_weight_ih", bias)
    hidden_grad = None if previous is None else multiply(swapped(dz), previous, dtypes.float32, f"{op}_grad_weight_hh")
    found = zip(("ih", "hh") * 2, (input_grad, hidden_grad, bias, bias), strict=True)
    return [each if each is None else _by_gate(op, side, each) for side, each in found]


def _by_unit(op: str, side: str, x: Tensor) -> Tensor:
    """A weight or a bias as the shaders take it, with each unit's gates together."""
    if op != "gru":
        return _regrouped(x, 4 if op == "lstm" else 1)
    gates = reshaped(x, (3, len(x) // 3, 1, *x.shape[1:]))
    parts = {place: narrowed(gates, 0, gate, 1) for gate, place in enumerate(_GRU_PLACES[side])}
    out = allocate((1, len(x) // 3, 4, *x.shape[1:]), x.dtype)
    return reshaped(
        concatenated([parts.get(place) for place in range(4)], [1] * 4, 2, out), (len(x) // 3 * 4, *x.shape[1:])
    )


def _by_gate(op: str, side: str, x: Tensor) -> Tensor:
    """The inverse of `_by_unit`."""
    if op != "gru":
        return _regrouped(x, len(x) // (4 if op == "lstm" else 1))
    units = len(x) // 4
    places = permuted(reshaped(x, (units, 4, *x.shape[1:])), (1, 0, *range(2, x.ndim + 1)))
    parts = [narrowed(places, 0, place, 1) for place in _GRU_PLACES[side]]
    out = concatenated(parts, [1] * 3, 0, allocate((3, *places.shape[1:]), x.dtype))
    return reshaped(out, (3 * units, *x.shape[1:]))


def _regrouped(x: Tensor, outer: int) -> Tensor:
    """Reorders a first axis that counts (outer, inner) to count (inner, outer): gate by gate, or unit by unit."""
    split = reshaped(x, (outer, x.shape[0] // outer, *x.shape[1:]))
    return reshaped(permuted(split, (1, 0, *range(2, split.ndim))), x.shape)


def _slots(states: Tensor, first: int, count: int) -> Tensor:
    """Some slots of [slots, samples, width] as one matrix."""
    return reshaped(narrowed(states, 0, first, count), (count * states.shape[1], states.shape[2]))

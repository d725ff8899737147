"""Both ways through time, a dispatch a step and weights held on chip, and what the layers refuse."""

from types import SimpleNamespace

import pytest
import torch

import gpulab as gl
from gpulab import nn
from gpulab.arithmetic import round_up
from gpulab.bench.cases.recurrent import network
from gpulab.ops.recurrent import time_steps
from gpulab.tuning.tile import Tile
from tests.helpers import assert_close, recorded_steps, weaker_device
from tests.ops.test_table import check


def shaders_of(case):
    with recorded_steps() as steps:
        check(case)
    return {step.shader for step in steps if step.shader.startswith("recurrent/")}


def hold(monkeypatch, threads, samples, vectors):
    def choose(kernel, problem):
        slices = threads // vectors
        return Tile(samples, 4 * vectors, round_up(problem.k, 4 * slices), thread=(samples, 4), slices=slices)

    monkeypatch.setattr(time_steps, "chooser", SimpleNamespace(choose=choose))


@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
def test_a_dispatch_a_step(monkeypatch, kind):
    monkeypatch.setattr(time_steps, "chooser", SimpleNamespace(choose=lambda *_: time_steps.STEPPED))
    assert shaders_of(network(kind, kind, (3, 5, 7, 9), None)) == {"recurrent/step"}


@pytest.mark.parametrize("kind", ["lstm", "gru", "relu"])
def test_weights_held_by_one_workgroup(monkeypatch, kind):
    hold(monkeypatch, 128, 2, 16)
    monkeypatch.setattr(time_steps, "_MOST_STEPS", 3)
    assert shaders_of(network(kind, kind, (3, 5, 7, 13), None)) == {"recurrent/resident"}


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_weights_shared_among_workgroups(monkeypatch, kind):
    hold(monkeypatch, 64, 2, 2)
    if not time_steps.runs_side_by_side(gl.device_info()):
        monkeypatch.setattr(time_steps, "_MOST_STEPS", 1)  # then none has to wait for another
    assert shaders_of(network(kind, kind, (3, 6, 7, 19), None)) == {"recurrent/resident"}


def test_a_sequence_longer_than_a_binding():
    with weaker_device(binding_bytes=1 << 13):
        check(network("lstm", "lstm", (3, 30, 7, 9), None))


def test_a_nan_stays_in_its_sample_and_follows_it_through_time():
    layer, twin, x = nn.LSTM(7, 200), torch.nn.LSTM(7, 200), torch.randn(5, 3, 7)
    layer.load_state_dict(twin.state_dict())
    x[2, 1, 0] = torch.tensor(-1, dtype=torch.int32).view(torch.float32)  # the very bits that mean "not written yet"
    assert_close(layer(gl.tensor(x))[0], twin(x)[0])


def test_pieces_that_pass_their_state_on_equal_the_whole():
    layer, x = nn.LSTM(7, 9), gl.randn(6, 3, 7, requires_grad=True)
    whole = layer(x)[1][1]
    pieces = layer(x[3:], layer(x[:3])[1])[1][1]
    assert_close(pieces, whole)
    assert_close(*(gl.autograd.grad(each.square().sum(), x)[0] for each in (pieces, whole)))


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_a_cell_in_a_loop_equals_the_layer(name):
    layer, cell, x, state = getattr(nn, name)(4, 4), getattr(nn, f"{name}Cell")(4, 4), gl.randn(2, 3, 4), None
    cell.load_state_dict({key.removesuffix("_l0"): value for key, value in layer.state_dict().items()})
    for step in x:
        state = cell(step, state)
    assert_close(state[0] if name == "LSTM" else state, layer(x)[0][-1])


def test_dropout_acts_between_layers_in_training_only():
    layer, x = nn.RNN(7, 9, 2, dropout=1.0), gl.randn(2, 3, 7)
    assert_close(layer(x)[0], layer(-x)[0])
    assert (layer.eval()(x)[0] != layer(-x)[0]).all().item()


def test_an_empty_batch_has_zero_gradients():
    layer = nn.LSTM(3, 4)
    out, (h, c) = layer(gl.zeros(5, 0, 3))
    out.sum().backward()
    assert (out.shape, h.shape, c.shape) == ((5, 0, 4), (1, 0, 4), (1, 0, 4))
    assert not any(weight.grad.numpy().any() for weight in layer.parameters())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LSTM(3, 4)(gl.zeros(5, 2, 7)), r"LSTM: needs .*\[time, batch, 3\].* got \(5, 2, 7\)"),
        (lambda: nn.RNN(3, 4)(gl.zeros(0, 2, 3)), "no time steps"),
        (lambda: nn.RNN(3, 4, 2)(gl.zeros(5, 2, 3), gl.zeros(1, 2, 4)), r"state of shape \(2, 2, 4\), got \(1, 2, 4\)"),
        (lambda: nn.LSTM(3, 4)(gl.zeros(5, 2, 3), gl.zeros(1, 2, 4)), r"a pair \(h, c\)"),
        (lambda: nn.LSTM(3, 4)(gl.zeros(5, 2, 3, dtype=gl.int32)), "lstm: needs floating-point"),
        (lambda: nn.GRU(3, 4, proj_size=2), "proj_size is for an LSTM"),
        (lambda: nn.GRUCell(3, 4)(gl.zeros(2, 3), gl.zeros(1, 4)), r"state of shape \(2, 4\), got \(1, 4\)"),
        (lambda: nn.LSTMCell(3, 4)(gl.zeros(5, 2, 3)), r"LSTMCell: needs .*\[batch, 3\]"),
        (lambda: nn.LSTM(3, 0), "must be at least 1"),
        (lambda: nn.RNN(3, 4, nonlinearity="gelu"), "'tanh' or 'relu'"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

import copy
import gc

import pytest

import gpulab as gl
from gpulab import nn
from gpulab.runtime.compiler import fusion
from gpulab.utils.checkpoint import checkpoint, checkpoint_sequential
from tests.helpers import assert_close, recorded_steps


def plainly(function, *args, **kwargs):
    return function(*args, **kwargs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.Tanh(), nn.Dropout(), nn.Linear(16, 8))

    def forward(self, x, call, scale=1.0):
        change = call(self.inner, x)[gl.randperm(len(x))]
        return {"x": x + gl.nn.functional.dropout(change, 0.25) * scale, "size": change.square().mean(), "text": "a"}


@pytest.mark.parametrize("way", ["plain", "captured", "float16", "second derivative"])
def test_training_is_the_same_with_it(way):
    first, x, results = nn.ModuleList([Block(), Block()]), gl.randn(6, 8), []
    for call in (plainly, checkpoint):
        model = copy.deepcopy(first)
        optimizer = gl.optim.SGD(model.parameters(), 0.05)

        def step(x, model=model, optimizer=optimizer, call=call):
            optimizer.zero_grad()
            hidden = start = x.detach().requires_grad_() if way == "second derivative" else x
            with gl.autocast(enabled=way == "float16", dtype=gl.float16):
                for block in model:
                    hidden = (out := call(block, hidden, call, scale=0.5))["x"]
                loss = hidden.square().mean() + out["size"]
            if way == "second derivative":
                loss = gl.autograd.grad(loss, start, create_graph=True)[0].square().sum()
            loss.backward()
            optimizer.step()
            return loss

        gl.manual_seed(1)
        step = gl.capture(step) if way == "captured" else step
        losses = gl.stack([step(x).detach() for _ in range(4)])
        results.append([losses, gl.rand(2), nn.utils.parameters_to_vector(model.parameters())])
        assert way != "captured" or step.replays >= 2
    for pair in zip(*results, strict=True):
        assert_close(*pair, 2e-3 if way == "float16" else 2e-5)


def deep():
    return nn.Sequential(*[layer for _ in range(24) for layer in (nn.Linear(16, 16), nn.Tanh())])


def test_forward_keeps_only_the_arguments():
    model, x, held = deep(), gl.randn(1024, 16), []
    for forward in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
        gl.synchronize()
        gc.collect()
        before = gl.memory_stats().live
        out = forward(x)
        gl.synchronize()
        held.append((gl.memory_stats().live - before) / x.nbytes)
        del out
    assert held[0] >= 24 and held[1] < 2


def test_a_captured_step_needs_less_memory(monkeypatch):
    # The scheduler lets this much run early, so only larger steps than a test can afford would show a gain.
    monkeypatch.setattr(fusion, "_MOST_OVERTAKEN", 1 << 17)
    monkeypatch.setattr(fusion, "_LARGE_BYTES", 1 << 12)
    model, x, peaks = deep(), gl.randn(1000, 16), []
    for forward in (model, lambda x: checkpoint_sequential(model, 6, x)):
        model.zero_grad()
        gl.synchronize()
        gc.collect()
        gl.reset_peak_memory_stats()
        before = gl.memory_stats().live
        gl.capture(lambda x, forward=forward: forward(x).sum().backward())(x)
        gl.synchronize()
        peaks.append(gl.memory_stats().peak - before)
    assert peaks[1] < 0.6 * peaks[0]


def test_backward_twice_recomputes_once_and_never_without_gradients():
    x, calls = gl.ones(2, requires_grad=True), []

    def cube(x):
        calls.append(1)
        return x * x * x

    with gl.no_grad():
        checkpoint(cube, x)
    total = checkpoint(cube, x).sum()
    total.backward(retain_graph=True)
    total.backward()
    assert (x.grad.tolist(), len(calls)) == ([6, 6], 3)


def test_the_second_call_stops_at_the_last_value_that_backward_needs():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), gl.ones(2, 4)
    with recorded_steps() as steps:
        checkpoint(model, x).sum().backward()
    assert [step.name for step in steps].count("linear") == 3


def test_a_second_call_that_cannot_be_the_same_is_refused():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()), gl.ones(2, 4)
    for change, message in [(model.eval, "other ops"), (model.train, "more random"), (x.zero_, "changed in place")]:
        loss = checkpoint(model, x).sum()
        change()
        with pytest.raises(RuntimeError, match=message):
            loss.backward()

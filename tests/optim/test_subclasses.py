"""Optimisers that users write, with a `step` of their own."""

import pytest
import torch

import gpulab as gl
from gpulab import nn
from gpulab.runtime import device as runtime
from tests.helpers import assert_close


def lion(lib):
    class Lion(lib.optim.Optimizer):
        def __init__(self, params, lr=0.1, beta=0.9, counts=False):
            super().__init__(params, {"lr": lr, "beta": beta, "counts": counts})

        @lib.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    state = self.state[p]
                    if not state:
                        state.update(average=lib.zeros_like(p), step=1)
                    state["average"].mul_(group["beta"]).add_(p.grad, alpha=1 - group["beta"])
                    p.sub_(state["average"].tanh(), alpha=group["lr"] / state["step"])
                    if group["counts"]:
                        state["step"] += 1

    return Lion


@pytest.mark.filterwarnings("ignore:.*runs plainly")
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("counts", [False, True])
def test_follows_pytorch_through_schedules_clearing_and_a_file(counts, captured, tmp_path):
    def story(lib):
        x = lib.nn.Parameter(lib.arange(4.0))
        optimizer = lion(lib)([("x", x)], counts=counts)
        scheduler = lib.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)

        def step():
            optimizer.zero_grad()
            (x * x).sum().backward()
            optimizer.step()

        step = gl.capture(step) if captured and lib is gl else step
        for i in range(16):
            step(), scheduler.step()
            if i == 3:
                gl.save(optimizer.state_dict(), tmp_path / "state")
            elif i == 7:
                optimizer.state.clear()
            elif i == 11:
                saved = gl.load(tmp_path / "state", numpy=True)
                if lib is torch:
                    saved["state"][0]["average"] = torch.tensor(saved["state"][0]["average"])
                optimizer.load_state_dict(saved)
        assert optimizer.param_groups[0]["param_names"] == ["x"]
        assert lib is torch or not captured or counts or step.replays >= 5
        return x

    assert_close(story(gl), story(torch))


@pytest.mark.filterwarnings("ignore::UserWarning")  # it runs plainly, and PyTorch dislikes the order
def test_sees_a_rate_that_moved_earlier_in_the_same_captured_step():
    def story(lib):
        x = lib.nn.Parameter(lib.arange(4.0))
        optimizer, x.grad = lion(lib)([x]), lib.ones(4)
        scheduler = lib.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)

        def step():
            scheduler.step()
            optimizer.step()

        step = gl.capture(step) if lib is gl else step
        for _ in range(7):
            step()
        return x

    assert_close(story(gl), story(torch))


def test_an_overflow_in_float16_skips_the_step():
    layer = nn.Linear(4, 1)
    optimizer, before = lion(gl)(layer.parameters()), layer.weight.numpy()
    for size in (1e9, 1.0):
        optimizer.zero_grad()
        with gl.autocast(dtype=gl.float16):
            loss = layer(gl.ones(1, 4)).float().sum() * size
        loss.backward()
        optimizer.step()
        assert_close(layer.weight, before - (size == 1) * 0.1 * torch.tensor(0.1).tanh().item())


def test_its_work_is_in_the_optimisers_phase():
    x = nn.Parameter(gl.ones(3))
    optimizer, x.grad = lion(gl)([x]), gl.ones(3)
    gl.synchronize()
    optimizer.step()
    origins = [dispatch.origin for dispatch in runtime.current().stream.pending]
    assert {origin.phase for origin in origins} == {"optimizer"} and len({origin.line for origin in origins}) == 3

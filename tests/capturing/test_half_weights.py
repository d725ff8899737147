"""A captured optimiser writes the half copies of weights that its next step needs, and those are never stale."""

import copy

import numpy as np
import pytest

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn, optim
from gpulab.capturing import recording
from tests.helpers import poison_free_memory, recorded_steps, weaker_device


class Training:
    def __init__(self, dtype=gl.bfloat16, after_update=lambda training: None):
        gl.manual_seed(0)
        self.model = nn.Sequential(nn.Embedding(500, 24), nn.Linear(24, 37), nn.Tanh(), nn.Linear(37, 10))
        self.optimizer = optim.AdamW(self.model.parameters(), 0.05)
        self.x, self.y, self.weight = gl.randint(500, (32,)), gl.randint(10, (32,)), self.model[1].weight
        model, optimizer = self.model, self.optimizer

        def step(x, y, scale=1.0):
            optimizer.zero_grad()
            with gl.autocast(dtype=dtype):
                loss = F.cross_entropy(model(x), y)
            (loss * scale).backward()
            optimizer.step()
            return loss, after_update(self)

        self.captured = gl.capture(step)

    def step(self, rows=32):
        return [each.item() for each in self.captured(self.x[:rows], self.y[:rows]) if each is not None]

    def copies(self):
        return {half for each in self.captured._recordings.values() for one in each for half in one.half_weights}


def assert_as_with_casts(monkeypatch, run):
    poison_free_memory()
    ours = run()
    monkeypatch.setattr(recording, "keep_half_weights", lambda dispatches, swapped: (dispatches, []))
    np.testing.assert_array_equal(ours, run())


def test_a_replay_casts_no_weight_and_only_cast_weights_are_kept():
    training = Training()
    training.step(), training.step(rows=20)
    with recorded_steps() as steps:
        training.step()
    assert [step.name for step in steps if step.name == "cast"] == []
    (shared,) = training.copies()
    assert shared.halves.numel() <= 3 * 1024  # and the table has 12,000


def by_a_kernel(training):
    gl.Kernel("inout float w[n]; w[i] *= 0.5;")(w=training.weight.detach())


def by_another_optimiser(training):
    optim.SGD(training.model.parameters(), 1.0).step()


def by_a_plain_step(training):
    training.captured.function(training.x, training.y)


def by_a_fault(training):
    with pytest.raises(IndexError):
        training.captured(training.x, training.y + 10)[0].item()


def by_loading(training):
    training.model.load_state_dict({name: x * 0.5 for name, x in training.model.state_dict().items()})
    training.optimizer.load_state_dict(copy.deepcopy(training.optimizer.state_dict()))


CHANGES = {
    "in place": lambda training: training.weight.detach()[3].zero_(),
    "data": lambda training: setattr(training.weight, "data", training.weight.detach() * 0.5),
    "captured": lambda training: gl.capture(lambda: training.weight.data.mul_(0.5).sum())(),
    "as an argument": lambda training: gl.capture(lambda w: w.mul_(0.5).sum())(training.weight.detach()),
    "another shape": lambda training: training.step(rows=20),
    "overflow": lambda training: training.captured(training.x, training.y, 1e30),
    **{each.__name__: each for each in (by_a_kernel, by_another_optimiser, by_a_plain_step, by_a_fault, by_loading)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_replays_is_seen(change, monkeypatch):
    def run():
        gl.autograd.scaling.loss_scale.renew()
        training = Training(gl.float16)
        before = training.step() + training.step()
        CHANGES[change](training)
        return before + training.step() + training.step()

    assert_as_with_casts(monkeypatch, run)


def clamp(training):
    training.weight.data.clamp_(-0.1, 0.1)


def evaluate(training):
    with gl.no_grad(), gl.autocast():
        return training.model(training.x).float().sum()


@pytest.mark.parametrize("after_update", [clamp, evaluate, lambda training: training.optimizer.step()])
def test_a_step_may_go_on_after_its_update(after_update, monkeypatch):
    def run():
        training = Training(after_update=after_update)
        losses = [training.step() for _ in range(4)]
        assert training.captured.replays >= 2
        return losses

    assert_as_with_casts(monkeypatch, run)


def test_a_backward_after_the_update_has_the_weights_of_its_forward(monkeypatch):
    def run():
        gl.manual_seed(0)
        layer, x = nn.Linear(16, 16), gl.randn(32, 16)
        optimizer = optim.SGD(layer.parameters(), 0.5)

        @gl.capture
        def step(x):
            optimizer.zero_grad()
            x = (x * 1).requires_grad_()
            with gl.autocast():
                loss = layer(x).float().square().mean()
            loss.backward(retain_graph=True, inputs=list(layer.parameters()))
            optimizer.step()
            return gl.autograd.grad(loss, x)[0]

        gradients = [step(x).numpy() for _ in range(3)]
        assert step.replays
        return gradients

    assert_as_with_casts(monkeypatch, run)


def test_tied_sliced_transposed_and_frozen_weights_on_a_gpu(monkeypatch):
    def run():
        gl.manual_seed(0)
        layers = nn.ModuleList([nn.Embedding(50, 32), nn.Conv1d(32, 32, 1), nn.MultiheadAttention(32, 2)])
        embed, conv, attend = layers
        attend.out_proj.weight.requires_grad_(False)
        optimizer, tokens = optim.SGD(layers.parameters(), 0.1, momentum=0.9), gl.randint(50, (4, 16))

        @gl.capture
        def step(tokens):
            optimizer.zero_grad()
            with gl.autocast():
                x = conv(embed(tokens).mT).mT
                logits = attend(x, x * 2, x * 3)[0] @ embed.weight.T
                loss = F.cross_entropy(logits.flatten(0, 1), tokens.flatten())
            loss.backward()
            optimizer.step()
            return loss

        losses = [step(tokens).item() for _ in range(4)]
        ((made,),) = step._recordings.values()
        kept.append(sum(len(half.starts) for half in made.half_weights))
        return losses

    kept = []
    with weaker_device(kind="discrete", cores=132):
        assert_as_with_casts(monkeypatch, run)
    assert kept[0] >= 3

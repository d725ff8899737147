"""A captured step gives what the plain one gives, whatever changes between calls."""

import copy

import numpy as np
import pytest

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn, optim
from tests.helpers import assert_close


def small_model():
    return nn.Sequential(nn.Linear(6, 8, activation="tanh"), nn.Dropout(0.25), nn.Linear(8, 3))


def batch(size=5, seed=0):
    rng = np.random.default_rng(seed)
    return gl.tensor(rng.standard_normal((size, 6))), gl.tensor(rng.integers(3, size=size))


class Trainer:
    def __init__(self, model, wrap):
        self.model, self.optimizer = model, optim.AdamW(model.parameters(), lr=0.01)
        self.schedule = optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.step, self.losses = wrap(self.train), []

    def train(self, x, y, scale=1.0):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(x * scale), y)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.schedule.step()
        return loss

    def steps(self, count=3, size=5, **options):
        self.losses += [self.step(*batch(size, len(self.losses) + i), **options) for i in range(count)]


def set_rate(trainer):
    trainer.schedule.base_lrs = [0.5]


CHANGES = {
    "nothing": lambda trainer: None,
    "shape": lambda trainer: trainer.steps(size=4),
    "argument": lambda trainer: trainer.steps(scale=3.0),
    "eval": lambda trainer: trainer.model.eval(),
    "layer": lambda trainer: trainer.model.__setitem__(1, nn.ReLU()),
    "appended layer": lambda trainer: trainer.model.append(nn.Tanh()),
    "attribute": lambda trainer: setattr(trainer.model[1], "p", 0.75),
    "rate": set_rate,
    "frozen": lambda trainer: trainer.model[0].requires_grad_(False),
    "weights": lambda trainer: nn.init.constant_(trainer.model[2].weight, 0.1),
    "hook": lambda trainer: trainer.model[0].register_forward_hook(lambda module, args, out: out * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_captured_training_follows_plain_training(change):
    model, trainers = small_model(), []
    for wrap in (lambda function: function, gl.capture):
        gl.manual_seed(1)
        trainers.append(trainer := Trainer(copy.deepcopy(model), wrap))
        trainer.steps()
        CHANGES[change](trainer)
        trainer.steps(4)
    plain, captured = trainers
    assert_close(gl.stack(captured.losses), gl.stack(plain.losses))
    for ours, theirs in zip(captured.model.parameters(), plain.model.parameters(), strict=True):
        assert_close(ours, theirs, 1e-4)
    assert captured.step.traces <= 4 < len(captured.losses)


def test_results_that_are_kept_stay():
    double = gl.capture(lambda x: {"twice": x * 2, "same": x, "label": "text"})
    results = [double(np.full(3, i, np.float32)) for i in range(12)]
    assert [(r["twice"].tolist()[0], r["same"].tolist()[0], r["label"]) for r in results] == [
        (2 * i, i, "text") for i in range(12)
    ]
    assert double.traces == 1


@pytest.mark.parametrize("read", [gl.Tensor.item, gl.Tensor.numpy, bool, lambda x: gl.synchronize()])
def test_reading_inside_is_an_error_and_changes_nothing(read):
    total = gl.zeros(())
    with pytest.raises(gl.CaptureError, match="read it outside"):
        gl.capture(lambda: read(total.add_(1)))()
    assert total.item() == 0


def test_views_as_arguments_are_read_and_written():
    x = gl.arange(512.0).reshape(8, 64)
    bump = gl.capture(lambda part: part.add_(1000).sum())
    sums = [bump(part).item() for part in (x[1], x[2], x[3:, 1::2][:2].reshape(2, 32)[0], x[3:, 5])]
    expected = np.arange(512.0).reshape(8, 64)
    for part, total in zip((expected[1], expected[2], expected[3, 1::2], expected[3:, 5]), sums, strict=True):
        part += 1000
        assert total == part.sum()
    assert_close(x, expected, 0)


def test_an_argument_that_aliases_written_state_runs_right():
    state = gl.arange(4.0)
    shift = gl.capture(lambda x: (state.add_(1), x * 1)[1])
    assert shift(gl.zeros(4)).tolist() == [0, 0, 0, 0]
    assert shift(state).tolist() == [2, 3, 4, 5]


def test_gradients_accumulate_across_calls():
    weight = nn.Parameter(gl.ones(3))
    accumulate = gl.capture(lambda x: (weight * x).sum().backward())
    for _ in range(3):
        for _ in range(4):
            accumulate(gl.arange(3.0))
        assert weight.grad.tolist() == [0, 4, 8]
        weight.grad = None


def test_state_made_on_first_use_is_not_made_again():
    state = {}

    @gl.capture
    def count():
        if not state:
            state["calls"] = gl.zeros(())
        return state["calls"].add_(1)

    assert [count().item() for _ in range(5)] == [1, 2, 3, 4, 5]
    assert count.traces == 2


def test_state_that_is_rebound_is_never_stale():
    state = {"x": gl.ones(())}
    grow = gl.capture(lambda: state.update(x=state["x"] * 2))
    for _ in range(32):
        grow()
    assert grow.traces == 1
    assert state["x"].item() == 2.0**32


def test_a_model_that_is_rebuilt_under_its_name_is_used():
    model = nn.Identity()
    run = gl.capture(lambda x: model(x))
    assert [run(-gl.ones(())).item() for _ in range(2)] == [-1, -1]
    model = nn.ReLU()
    assert run(-gl.ones(())).item() == 0


def test_a_kept_argument_holds_its_value():
    seen = {}
    run = gl.capture(lambda x: seen.update(x=x))
    for value in (1.0, 2.0, 3.0):
        run(gl.full((2,), value))
        assert seen["x"].tolist() == [value] * 2


def test_dropout_draws_a_fresh_mask_on_each_replay():
    drop = gl.capture(lambda x: F.dropout(x, 0.25))
    masks = np.array([drop(gl.ones(4000)).numpy() for _ in range(4)])
    assert set(np.unique(masks)) == {0, np.float32(1 / 0.75)}
    assert np.abs((masks == 0).mean(1) - 0.25).max() < 0.03
    assert np.abs(np.corrcoef(masks) - np.eye(4)).max() < 0.06


def test_a_replay_counts_as_a_change_in_place():
    x, scale = gl.ones(2, requires_grad=True), gl.ones(2)
    bump = gl.capture(lambda: scale.add_(1))
    bump()
    y = (x * scale).sum()
    bump()
    with pytest.raises(RuntimeError, match="changed in place"):
        y.backward()


def test_a_freed_tensor_is_not_replayed():
    state = {"x": gl.ones(2)}
    run = gl.capture(lambda: state["x"] + 1)
    run()
    state["x"].free()
    with pytest.raises(gl.ReleasedError):
        run()


def test_a_result_is_copied_only_if_something_else_holds_it():
    seen = {}

    @gl.capture
    def join(x):
        both, seen["last"] = gl.cat([x, x * 2]), x + 1
        return both, both, seen["last"], x

    results = [join(gl.full((2,), float(i))) for i in range(4)]
    for i, (both, again, last, x) in enumerate(results):
        both.zero_()
        assert (again.tolist(), last.tolist(), x.tolist()) == ([i, i, 2 * i, 2 * i], [i + 1] * 2, [i] * 2)
    assert seen["last"].tolist() == [4, 4]

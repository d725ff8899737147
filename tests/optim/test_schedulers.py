import copy
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab import nn, optim
from gpulab.optim import lr_scheduler
from tests.helpers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, about the order of steps
seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)

share, length = st.sampled_from([0.1, 0.5, 0.9, 1.0]), st.integers(1, 6)


def spec(name, **arguments):
    return st.tuples(st.just(name), st.fixed_dictionaries(arguments))


RELATIVE = st.one_of(
    spec("StepLR", step_size=length, gamma=share),
    spec("MultiStepLR", milestones=st.lists(st.integers(0, 8), max_size=4), gamma=share),
    spec("ExponentialLR", gamma=share),
    spec("ConstantLR", factor=share, total_iters=length),
    spec("LinearLR", start_factor=share, end_factor=share | st.just(0.0), total_iters=length),
    spec("PolynomialLR", total_iters=length, power=share),
    spec("CosineAnnealingLR", T_max=length, eta_min=st.sampled_from([0.0, 1e-3])),
)
LAMBDA = spec("LambdaLR", lr_lambda=st.sampled_from([lambda i: 1 / (i + 1), [lambda i: i, lambda i: 0.5**i]]))
RESTARTS = spec("CosineAnnealingWarmRestarts", T_0=length, T_mult=st.integers(1, 3), eta_min=st.just(1e-3))
ONE_CYCLE = spec(
    "OneCycleLR",
    max_lr=st.sampled_from([0.3, [0.2, 1.0]]),
    total_steps=st.integers(21, 24),
    pct_start=st.sampled_from([0.15, 0.3]),
    anneal_strategy=st.sampled_from(["cos", "linear"]),
    three_phase=st.booleans(),
    cycle_momentum=st.booleans(),
)
CYCLIC = spec(
    "CyclicLR",
    base_lr=st.just(0.01),
    max_lr=st.sampled_from([0.3, [0.2, 1.0]]),
    step_size_up=length,
    step_size_down=length | st.none(),
    mode=st.sampled_from(["triangular", "triangular2", "exp_range"]),
    gamma=share,
    scale_fn=st.sampled_from([None, None, lambda cycle: 1 / cycle]),
    cycle_momentum=st.booleans(),
)
PART = RELATIVE | LAMBDA | RESTARTS
COMBINED = spec("ChainedScheduler", schedulers=st.lists(RELATIVE, min_size=1, max_size=3)) | spec(
    "SequentialLR", schedulers=st.lists(PART, min_size=3, max_size=3), milestones=st.sampled_from([[1, 4], [3, 5]])
)


def make_optimizer(lib, name="SGD"):
    a, b = (lib.nn.Parameter(lib.ones(1)) for _ in range(2))
    return getattr(lib.optim, name)([{"params": [a]}, {"params": [b], "lr": 0.5}], lr=0.1)


def build(lib, optimizer, name, arguments):
    if "schedulers" in arguments:
        arguments = arguments | {"schedulers": [build(lib, optimizer, *part) for part in arguments["schedulers"]]}
    return getattr(lib.optim.lr_scheduler, name)(optimizer=optimizer, **arguments)


def options(optimizer):
    return [x for g in optimizer.param_groups for x in (g["lr"], g["betas"][0] if "betas" in g else g["momentum"])]


def assert_same_in_both(story):
    assert story(gl) == pytest.approx(story(torch), rel=1e-9, abs=1e-13)


@seeded
@given(
    st.lists(PART | ONE_CYCLE | CYCLIC | COMBINED, min_size=1, max_size=2),
    st.lists(st.sampled_from(["step"] * 4 + ["set by hand", "reload"]), min_size=8, max_size=20),
    st.sampled_from(["SGD", "Adam"]),
)
def test_schedulers_together_with_changes_by_hand_and_reloading(specs, actions, name):
    def story(lib):
        optimizer, seen = make_optimizer(lib, name), []
        schedulers = [build(lib, optimizer, *each) for each in specs]
        for action in actions:
            seen += options(optimizer) + [rate for scheduler in schedulers for rate in scheduler.get_last_lr()]
            if action == "step":
                for scheduler in schedulers:
                    scheduler.step()
            elif action == "set by hand":
                optimizer.param_groups[0]["lr"] = 0.03
            else:
                states = copy.deepcopy([x.state_dict() for x in (optimizer, *schedulers)])
                optimizer = make_optimizer(lib, name)
                schedulers = [build(lib, optimizer, *each) for each in specs]
                for x, state in zip((optimizer, *schedulers), states, strict=True):
                    x.load_state_dict(state)
        return seen

    assert_same_in_both(story)


def later_options(scheduler, steps=8):
    return [x for _ in range(steps) for x in (scheduler.step(), options(scheduler.optimizer))[1]]


@seeded
@given(RELATIVE | LAMBDA | ONE_CYCLE, st.integers(0, 8))
def test_last_epoch(which, steps):
    def story(lib):
        optimizer = make_optimizer(lib)
        later_options(build(lib, optimizer, *which), steps)
        resumed = build(lib, optimizer, which[0], which[1] | {"last_epoch": steps})
        return [resumed.last_epoch, *options(optimizer), *later_options(resumed)]

    assert_same_in_both(story)


@seeded
@given(st.tuples(PART, st.integers(0, 20)) | st.tuples(RESTARTS, st.sampled_from([0.5, 3.25, 17.75])))
def test_jumping_to_an_epoch(case):
    def story(lib):
        scheduler = build(lib, make_optimizer(lib), *case[0])
        scheduler.step(case[1])
        return scheduler.get_last_lr() + later_options(scheduler)

    assert_same_in_both(story)


@seeded
@given(PART | ONE_CYCLE | COMBINED, st.integers(0, 8))
def test_takes_over_from_pytorch(which, steps):
    theirs, ours = (build(lib, make_optimizer(lib), *which) for lib in (torch, gl))
    later_options(theirs, steps)
    ours.optimizer.load_state_dict(theirs.optimizer.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert later_options(ours) == pytest.approx(later_options(theirs), rel=1e-9, abs=1e-13)


@seeded
@given(
    spec(
        "ReduceLROnPlateau",
        mode=st.sampled_from(["min", "max"]),
        threshold_mode=st.sampled_from(["rel", "abs"]),
        threshold=st.sampled_from([1e-4, 0.3]),
        patience=st.integers(0, 2),
        cooldown=st.integers(0, 2),
        min_lr=st.sampled_from([0, [0.02, 1e-3]]),
        eps=st.sampled_from([1e-8, 1e-2]),
    ),
    st.lists(st.sampled_from([-2, -1, 0, 1, 1.2, 2, 4, float("nan")]), min_size=10, max_size=20),
)
def test_plateau(which, metrics):
    def story(lib):
        optimizer, seen = make_optimizer(lib), []
        state = build(lib, optimizer, *which).state_dict()
        for metric in metrics:
            scheduler = build(lib, optimizer, *which)
            scheduler.load_state_dict(state)
            scheduler.step(metric)
            seen, state = seen + scheduler.get_last_lr(), scheduler.state_dict()
        return seen

    assert_same_in_both(story)


def test_a_subclass_and_a_callable_object_keep_their_state_in_a_file(tmp_path):
    class Countdown:
        left = 20

        def __call__(self, step):
            self.left -= 1
            return self.left / 20

    def story(lib):
        class Halving(lib.optim.lr_scheduler._LRScheduler):
            divisor = 1

            def get_lr(self):
                self.divisor *= 2
                return [base / self.divisor + self.last_epoch for base in self.base_lrs]

        seen = []
        for make in (Halving, lambda optimizer: lib.optim.lr_scheduler.LambdaLR(optimizer, Countdown())):
            first, second = make(make_optimizer(lib)), make(make_optimizer(lib))
            seen += later_options(first, 3)
            gl.save(first.state_dict(), tmp_path / "state")
            second.load_state_dict(gl.load(tmp_path / "state"))
            seen += later_options(second)
        return seen

    assert_same_in_both(story)


def test_states_of_format_1_go_on_as_they_would_have():
    stored = gl.load(Path(__file__).with_name("format_1.safetensors"))

    def make(name, optimizer):
        if name != "SequentialLR":
            return getattr(lr_scheduler, name)(optimizer, *stored[name]["arguments"])
        parts = [make(part, optimizer) for part in ("LinearLR", "CosineAnnealingLR", "StepLR")]
        return lr_scheduler.SequentialLR(optimizer, parts, [3, 7])

    assert len(stored) == 7
    for name, saved in stored.items():
        weights, rates = nn.Parameter(saved["weights"]), []
        optimizer = optim.AdamW([weights])
        optimizer.load_state_dict(saved["optimizer"])
        scheduler = make(name, optimizer)
        scheduler.load_state_dict(saved["scheduler"])
        for _ in saved["later rates"]:
            weights.grad = weights.detach() * gl.tensor([1.0, -2, 3]) + 1
            optimizer.step(), scheduler.step()
            rates += scheduler.get_last_lr()
        assert rates == pytest.approx(saved["later rates"], rel=1e-9), name
        assert_close(weights, saved["later weights"], what=name)


@pytest.mark.parametrize("reads_the_rate", [False, True])
@pytest.mark.parametrize(
    "which",
    [
        ("OneCycleLR", {"max_lr": 1.0, "total_steps": 10}),
        (
            "SequentialLR",
            {"schedulers": [("LinearLR", {}), ("ExponentialLR", {"gamma": 0.5})], "milestones": [3]},
        ),
    ],
)
def test_moves_at_every_replay(which, reads_the_rate):
    def story(lib):
        optimizer = make_optimizer(lib)
        scheduler, weights = build(lib, optimizer, *which), optimizer.param_groups[0]["params"][0]

        def step(x):
            optimizer.zero_grad()
            (weights * x).sum().backward()
            optimizer.step()
            scheduler.step()
            return weights.detach() * (scheduler.get_last_lr()[0] if reads_the_rate else 1)

        step = gl.capture(step) if lib is gl else step
        seen = [step(lib.ones(1)).item() for _ in range(8)]
        assert lib is torch or reads_the_rate or step.traces <= 2
        return seen

    assert_close(story(gl), story(torch))


def rates_of(make, steps=6):
    scheduler = make(optim.SGD([nn.Parameter(gl.ones(1))], lr=1))
    return [(scheduler.get_last_lr()[0], scheduler.step())[0] for _ in range(steps)]


def test_schedules_that_pytorch_lacks_or_cannot_start():
    def no_warm_up(optimizer):
        parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=0), lr_scheduler.ExponentialLR(optimizer, 0.5)]
        return lr_scheduler.SequentialLR(optimizer, parts, [0])

    assert_close(rates_of(lambda x: lr_scheduler.WarmupCosineLR(x, 2, 4, 0.2)), [0.5, 1, 1, 0.6, 0.2, 0.2])
    assert_close(rates_of(lambda x: lr_scheduler.LinearLR(x, 0, total_iters=4)), [0, 0.25, 0.5, 0.75, 1, 1])
    assert_close(rates_of(no_warm_up, 3), [1, 0.5, 0.25])


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("StepLR", {"step_size": 0}, "positive step_size"),
        ("StepLR", {"step_size": 1, "last_epoch": 3}, "initial_lr"),
        ("LambdaLR", {"lr_lambda": [abs]}, "each of the 2 groups"),
        ("OneCycleLR", {"max_lr": 1, "epochs": 3}, "steps_per_epoch"),
        ("ReduceLROnPlateau", {"mode": "least"}, "min or max"),
        ("ChainedScheduler", {"schedulers": [("ReduceLROnPlateau", {})]}, "no metric"),
    ],
)
def test_bad_arguments_are_named_and_leave_the_rates(name, arguments, message):
    optimizer = make_optimizer(gl)
    with pytest.raises((ValueError, KeyError), match=message):
        build(gl, optimizer, name, arguments)
    assert options(optimizer) == [0.1, 0, 0.5, 0]

"""Whatever Python a step reads or changes, the captured call gives what the plain call gives."""

import collections
import cProfile
import dataclasses
import functools
import gc
import itertools
import random
import sys
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn, optim
from gpulab.capturing import capture_if_possible

SCALE = 1.0


def plain(function):
    return function


def scaled(x):
    return x * SCALE


def run_cells(*cells):
    """A step that a notebook defines in its first cell, and the change that running the second one makes."""
    namespace = {"gl": gl, "nn": nn}
    exec(cells[0], namespace)
    return namespace["step"], lambda: exec(cells[1], namespace)


class Scale(nn.Module):
    factor = 1.0

    def forward(self, x):
        return x * self.factor

    def logits(self, x):
        return self.forward(x) + 1


@dataclasses.dataclass(slots=True)
class Slotted:
    factor: float = 1.0

    def __call__(self, x):
        return x * self.factor


def attribute_of(owner, step):
    return functools.partial(step, owner), lambda: setattr(owner, "factor", 3.0)


def entry_of(container, key, step):
    return functools.partial(step, container), lambda: container.__setitem__(key, 3.0)


def closure():
    factor = 1.0

    def change():
        nonlocal factor
        factor = 3.0

    return lambda x: x * factor, change


def hook_with_a_closure():
    (function, change), layer = closure(), nn.Identity()
    layer.register_forward_hook(lambda module, args, out: function(out))
    return layer, change


def hidden_closure():
    function, change = closure()
    return gl.no_grad()(function), change


def tensor_hook():
    weight = nn.Parameter(gl.ones(2))

    def step(x):
        weight.grad = None
        (weight * x).sum().backward()
        return weight.grad

    return step, lambda: weight.register_hook(lambda g: g * 3)


def changing(owner, step, change):
    return functools.partial(step, owner), functools.partial(change, owner)


CHANGES = {
    "global": lambda: run_cells("k = 1.0\ndef step(x): return x * k", "k = 3.0"),
    "zero's sign": lambda: run_cells("k = 0.0\ndef step(x): return 1 / (x * k)", "k = -0.0"),
    "branch": lambda: run_cells("on = False\ndef step(x): return -x if on else x", "on = True"),
    "helper": lambda: run_cells("def f(x): return x\ndef step(x): return f(x)", "def f(x): return -x"),
    "reloaded code": lambda: run_cells(
        "def f(x): return x\ndef step(x): return f(x)", "f.__code__ = (lambda x: -x).__code__"
    ),
    "model behind a helper": lambda: run_cells(
        "m = nn.Identity()\nf = lambda x: m(x)\nstep = lambda x: f(x)", "m = nn.Tanh()"
    ),
    "shadowed builtin": lambda: run_cells("def step(x): return abs(x)", "abs = lambda x: -x"),
    "comprehension": lambda: run_cells("k = 1\ndef step(x): return sum(x * k for _ in range(2))", "k = 3"),
    "returned object": lambda: run_cells("class C: k = 1\nget = lambda: C\nstep = lambda x: x * get().k", "C.k = 3"),
    "tensor": lambda: run_cells("t = gl.ones(2)\nstep = lambda x: x * t", "t = gl.zeros(2)"),
    "length": lambda: run_cells("words = [0] * 10**6\nstep = lambda x: x / len(words)", "words.append(0)"),
    "default": lambda: run_cells("def step(x, k=[1]): return x * k[0]", "step.__defaults__[0][0] = 3"),
    "forward": lambda: run_cells(
        "class M(nn.Module):\n def forward(self, x): return x\nstep = M()", "M.forward = lambda s, x: -x"
    ),
    "instance's forward": lambda: run_cells("step = nn.Identity()", "step.forward = lambda x: -x"),
    "Function": lambda: run_cells(
        "class Op(gl.autograd.Function):\n forward = staticmethod(lambda ctx, x: x * 1)\nstep = lambda x: Op.apply(x)",
        "Op.forward = staticmethod(lambda ctx, x: -x)",
    ),
    "closure": closure,
    "closure in a hook": hook_with_a_closure,
    "closure behind a decorator": hidden_closure,
    "tensor hook": tensor_hook,
    "method": lambda: attribute_of(Scale(), lambda model, x: model.logits(x)),
    "namespace": lambda: attribute_of(types.SimpleNamespace(factor=1.0), lambda config, x: x * config.factor),
    "slots": lambda: attribute_of(Slotted(), lambda function, x: function(x)),
    "asdict": lambda: attribute_of(Slotted(), lambda config, x: x * dataclasses.asdict(config)["factor"]),
    "getattr": lambda: attribute_of(types.SimpleNamespace(), lambda config, x: x * getattr(config, "factor", 1.0)),
    "dict": lambda: entry_of({"k": 1.0}, "k", lambda config, x: x * config["k"]),
    "missing key": lambda: entry_of({}, "k", lambda config, x: x * config.get("k", 1.0)),
    "UserDict": lambda: entry_of(collections.UserDict(k=1.0), "k", lambda config, x: x * config["k"]),
    "list": lambda: entry_of([1.0, 2.0], 0, lambda weights, x: x * sum(weights)),
    "array": lambda: entry_of(np.ones(2), 0, lambda weights, x: x * gl.tensor(weights / 2)),
    "PyTorch tensor": lambda: entry_of(torch.ones(2), 0, lambda weights, x: x * gl.tensor(weights)),
    "eval through forward": lambda: changing(nn.Dropout(1.0), lambda layer, x: layer.forward(x), nn.Module.eval),
    "appended": lambda: changing(nn.ModuleList(), lambda layers, x: x * len(layers), lambda m: m.append(nn.Tanh())),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls_is_followed_and_replayed(name):
    results = []
    for wrap in (plain, gl.capture):
        function, change = CHANGES[name]()
        step, x = wrap(function), gl.tensor([1.0, 2.0])
        before = [step(x).tolist() for _ in range(3)]
        change()
        results.append((before, [step(x).tolist() for _ in range(3)]))
    assert results[0] == results[1]
    assert results[0][0] != results[0][1]
    assert (step.traces, step.replays) == (2, 4), step.why_plain


def test_what_a_step_does_not_read_may_change():
    config, model, log = {"scale": 2.0, "step": 0}, Scale(), []

    @gl.capture
    def step(x):
        parts = [model(x)]
        parts.append(x * config["scale"])
        return gl.stack(parts, **types.SimpleNamespace(options={"dim": 0}).options)

    for model.epoch in range(5):
        config["step"] += 1
        log.append(step(gl.ones(1)).tolist())
    assert log == [[[1], [2]]] * 5
    assert step.traces == 1


class Counter:
    steps = 0

    def __call__(self, x):
        self.steps += 1
        return x * self.steps


def with_state(state, step):
    return functools.partial(step, state)


def seeded(seed, step):
    seed(0)
    return step


UNREPEATABLE = {
    "changes `Counter.steps`": Counter,
    "changes `log`": lambda: with_state([], lambda log, x: (log.append(x + 1), sum(log))[1]),
    "on the host, by `np.random.rand`": lambda: seeded(np.random.seed, lambda x: x + np.random.rand()),
    "on the host, by `rng`": lambda: with_state(np.random.default_rng(0), lambda rng, x: x + rng.random()),
    "on the host, by `torch`": lambda: seeded(torch.manual_seed, lambda x: x + gl.tensor(torch.rand(2))),
    "draws random numbers": lambda: seeded(random.seed, lambda x: -x if random.uniform(0, 1) > 0.5 else x),
    "the iterator `numbers`": lambda: with_state(itertools.count(), lambda numbers, x: x * next(numbers)),
    "the random state": lambda: lambda x: (gl.manual_seed(3), x + gl.rand(2))[1],
    "the clock": lambda: lambda x: x * (time.time() > 0),
    "changes `counts`": lambda: with_state(np.zeros(1), lambda counts, x: x * float(np.add(counts, 1, out=counts)[0])),
    "too large to compare": lambda: with_state(np.ones(2**21), lambda table, x: x * table.sum()),
    "needs a value from the GPU": lambda: lambda x: x.add_(1) / (x + 1).max().item(),
}


@pytest.mark.parametrize("cause", UNREPEATABLE)
def test_a_step_that_cannot_be_replayed_runs_plainly_and_says_why_once(cause):
    results = []
    for wrap in (plain, capture_if_possible):
        step, x = wrap(UNREPEATABLE[cause]()), gl.tensor([1.0, 2.0])
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            results.append([step(x).tolist() for _ in range(8)])
    assert results[0] == results[1]
    assert [cause in str(warning.message) for warning in said] == [True], [str(each.message) for each in said]


def test_printing_happens_at_every_call(capsys):
    step = gl.capture(lambda x: print("step"))
    with pytest.warns(UserWarning, match="because it prints"):
        for _ in range(5):
            step(gl.ones(1))
    assert capsys.readouterr().out.count("step") == 5


@pytest.mark.filterwarnings("ignore:.*runs plainly")
@pytest.mark.parametrize("kind", ["counter", "argument", "every twentieth call"])
def test_a_number_that_keeps_changing_compiles_nothing(kind):
    step = gl.capture(Counter() if kind == "counter" else lambda x, k: x * k)
    x, numbers = gl.ones(5), [1 + (i // 20 if kind.startswith("every") else i) for i in range(300)]
    for i, k in enumerate(numbers):
        assert (step(x) if kind == "counter" else step(x, k + 0.0)).tolist() == [k] * 5
        if i == 120:
            compiled = gl.counters().pipelines
    assert gl.counters().pipelines == compiled
    assert step.replays > 250 if kind.startswith("every") else step.traces <= 10


def test_a_step_that_settles_is_replayed_again():
    counter = Counter()
    step = gl.capture(lambda x: counter(x) if counter.steps < 20 else x * 2)
    with pytest.warns(UserWarning, match="runs plainly"):
        for _ in range(1200):
            step(gl.ones(1))
    assert step.replays > 100


def test_state_that_is_rebound_is_carried_and_what_was_kept_stays():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.state = self.last = None

        def forward(self, x):
            total, count = self.state or (gl.zeros(2), gl.zeros(()))
            self.state, self.last = (total + x, count + 1), x * 2
            return self.state[0] / self.state[1]

    results = []
    for wrap in (plain, gl.capture):
        step, kept = wrap(model := Running()), []
        for i in range(12):
            kept += step(gl.full((2,), float(i))), *model.state, model.last
            model.state = None if i == 7 else model.state
        results.append([x.tolist() for x in kept])
    assert results[0] == results[1]
    assert step.traces == 3


@dataclasses.dataclass
class Pair:
    first: object
    second: object = None


@pytest.mark.parametrize(
    "make",
    [Pair, types.SimpleNamespace, collections.UserDict, collections.OrderedDict, collections.namedtuple("N", "first")],
)
def test_records_are_arguments_and_results(make):
    def first(record):
        return record["first"] if hasattr(record, "keys") else record.first

    double = gl.capture(lambda record: make(first=first(record) * 2))
    results = [double(make(first=gl.full((), float(i)))) for i in range(4)]
    assert [(type(result), first(result).item()) for result in results] == [(make, 2 * i) for i in range(4)]
    assert double.traces == 1


@pytest.mark.filterwarnings("ignore:.*runs plainly")
def test_changes_to_arguments_reach_the_caller():
    step = gl.capture(lambda batch, log: (log.append(len(log)), batch.update(y=batch["x"] * 2))[1])
    log = []
    for i in range(5):
        step(batch := {"x": (x := gl.full((), float(i)))}, log)
        assert batch["x"] is x and batch["y"].item() == 2 * i
    assert log == [0, 1, 2, 3, 4]


def test_objects_and_pytorch_tensors_as_arguments():
    step, config, batch = gl.capture(lambda x, config: config(x)), Scale(), torch.zeros(1)
    assert [step(batch.fill_(i), config).item() for i in range(3)] == [0, 1, 2]
    config.factor = 5.0
    assert (step(batch, config).item(), step.traces) == (10, 2)


def test_backward_through_a_result_is_refused():
    weight = nn.Parameter(gl.ones(1))
    forward = gl.capture(lambda x: x * weight)
    for _ in range(2):
        with pytest.raises(gl.CaptureError, match="cannot go back through"):
            (forward(gl.ones(1)) + weight).backward()
    weight.grad = None
    gl.capture(lambda x: x * 2)(weight * 3).backward()  # an argument with history makes it a plain call
    assert weight.grad.item() == 6


ACTIONS = ["backward", "backward", "plain backward", "step", "plain step", "clip", "none", "zero", "keep", "whole"]


@pytest.mark.filterwarnings("ignore:.*runs plainly")
@settings(max_examples=25)
@given(st.lists(st.sampled_from(ACTIONS), min_size=2, max_size=6))
def test_gradients_are_right_whichever_parts_of_a_loop_are_captured(actions):
    def train(wrap):
        a, b = nn.Parameter(gl.ones(3)), nn.Parameter(gl.ones(2))
        optimizer, kept = optim.SGD([a, b], 0.125), []

        def backward(x):
            ((a * x).sum() + (b * x * 2).sum()).backward()

        def whole(x):
            optimizer.zero_grad()
            backward(x)
            optimizer.step()

        does = {
            "backward": wrap(backward),
            "plain backward": backward,
            "step": wrap(lambda x: optimizer.step()),
            "plain step": lambda x: optimizer.step(),
            "clip": lambda x: nn.utils.clip_grad_value_([b, a], 4.0),
            "none": lambda x: optimizer.zero_grad(),
            "zero": wrap(lambda x: optimizer.zero_grad(set_to_none=False)),
            "keep": lambda x: kept.append(None if a.grad is None else a.grad[1:]),
            "whole": wrap(whole),
        }
        for i, action in enumerate(actions * 4):
            does[action](gl.full((1,), i + 1.0))
        return [None if x is None else x.tolist() for x in (a, b, a.grad, b.grad, *kept)]

    assert train(gl.capture) == train(plain)


def test_accumulation_with_the_optimiser_outside_is_replayed():
    model = nn.Linear(3, 2)
    optimizer = optim.SGD(model.parameters(), 0.1)
    backward = gl.capture(lambda x: F.mse_loss(model(x), gl.ones(4, 2)).backward())
    for i in range(30):
        backward(gl.randn(4, 3))
        if i % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
    assert backward.traces == 2


def test_the_garbage_collector_s_callbacks_are_no_part_of_a_step():
    phases, threshold = [], gc.get_threshold()
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(8)))
    step = gl.capture(lambda x: model(x))
    gc.callbacks.append(lambda phase, info: phases.append(phase))
    gc.set_threshold(1)
    try:
        for _ in range(4):
            step(gl.ones(2))
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*threshold)
    assert phases and gc.isenabled() and step.traces == 1


def test_accumulation_with_the_optimiser_inside_is_replayed():
    weight = nn.Parameter(gl.zeros(1))
    optimizer = optim.SGD([weight], 1.0)

    @gl.capture
    def step(x, update):
        (weight * x).sum().backward()
        if update:
            optimizer.step()
            optimizer.zero_grad()

    for i in range(30):
        step(gl.full((1,), i + 1.0), i % 3 == 2)
    assert (weight.item(), step.traces) == (-465, 3)


def test_freezing_between_two_steps_needs_no_new_recordings():
    model = nn.Linear(2, 2)
    steps = [gl.capture(lambda x: model(x).requires_grad) for _ in range(2)]
    for _ in range(4):
        for step, wanted in zip(steps, (True, False), strict=True):
            model.requires_grad_(wanted)
            assert step(gl.ones(2)) is wanted
    assert [step.traces for step in steps] == [1, 1]


def test_a_replaced_model_is_let_go():
    model = nn.Linear(2, 2)
    step = gl.capture(lambda x: model(x))
    step(gl.ones(2))
    old, model = weakref.ref(model.weight), nn.Linear(2, 2)
    gc.disable()
    try:
        step(gl.ones(2))
        assert old() is None
    finally:
        gc.enable()


def test_a_profiler_goes_on_after_a_recording():
    with cProfile.Profile() as profiler:
        gl.capture(scaled)(gl.ones(1))
        closure()
    assert closure.__code__ in [entry.code for entry in profiler.getstats()]


def test_an_import_inside_the_step_is_no_part_of_it(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("import time\nstarted, scale = time.time(), 3\n")
    monkeypatch.syspath_prepend(tmp_path)

    @gl.capture
    def step(x):
        import imported_late

        return x * imported_late.scale

    with warnings.catch_warnings(action="error"):
        assert [step(gl.ones(1)).item() for _ in range(3)] == [3, 3, 3]
        sys.modules["imported_late"].scale = 4
        assert step(gl.ones(1)).item() == 4
    del sys.modules["imported_late"]

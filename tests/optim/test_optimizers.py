import inspect
import operator

import numpy as np
import pytest
import torch

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn, optim
from tests.helpers import assert_close, recorded_steps, weaker_device

SHAPES = [(13, 11), (5,), (), (128, 3)]
SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", {"weight_decay": 0.1, "betas": (0.8, 0.99)}),
    ("SGD", {"weight_decay": 0.1, "maximize": True, "foreach": False}),
    ("Adam", {"amsgrad": True, "betas": (0.8, 0.5), "maximize": True, "weight_decay": 0.1}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {}),
    ("Adamax", {"betas": (0.8, 0.9), "weight_decay": 0.1}),
    ("NAdam", {"momentum_decay": 0.5, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", {"betas": (0.9, 0.9999), "maximize": True}),
    ("RAdam", {"betas": (0.9, 0.85)}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "alpha": 0.9, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ("Adadelta", {"rho": 0.8, "eps": 0.01, "maximize": True}),
]


def train(lib, parameters, optimizer, steps):
    """The second parameter sits out every other step."""
    for step in steps:
        rng = np.random.default_rng(step)
        for i, parameter in enumerate(parameters):
            gradient = lib.tensor(rng.standard_normal(tuple(parameter.shape), np.float32))
            parameter.grad = None if i == 1 and step % 2 else gradient
        optimizer.step()


def make(lib, name, options, shapes=SHAPES):
    rng = np.random.default_rng(99)
    parameters = [lib.nn.Parameter(lib.tensor(rng.standard_normal(shape, np.float32))) for shape in shapes]
    groups = [{"params": parameters[:3]}, {"params": parameters[3:], "lr": 0.05}]
    return parameters, getattr(lib.optim, name)(groups, lr=0.01, **options)


def assert_same(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        assert_close(mine, other, 2e-6)


@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_follows_pytorch_and_takes_over_its_state(name, options):
    (ours, optimizer), (theirs, reference) = make(gl, name, options), make(torch, name, options)
    train(gl, ours, optimizer, range(6))
    train(torch, theirs, reference, range(6))
    assert_same(ours, theirs)
    resumed = getattr(optim, name)([{"params": ours[:3]}, {"params": ours[3:]}])
    resumed.load_state_dict(reference.state_dict())
    train(gl, ours, resumed, range(6, 9))
    train(torch, theirs, reference, range(6, 9))
    assert_same(ours, theirs)
    for mine, other in zip(ours, theirs, strict=True):
        for key, value in reference.state[other].items():
            if key != "mu_product":  # NAdam's shader works that out from the step
                assert_close(resumed.state[mine][key], value, what=key)


@pytest.mark.parametrize("name", dict(SETTINGS))
def test_defaults_are_pytorchs(name):
    ours, theirs = (getattr(lib.optim, name)([lib.nn.Parameter(lib.ones(1))]).defaults for lib in (gl, torch))
    assert ours == {key: theirs[key] for key in theirs.keys() - {"foreach", "fused", "capturable", "differentiable"}}


@pytest.mark.parametrize(
    ("source", "options", "target", "message"),
    [
        ("NAdam", {}, "Adam", "no option momentum_decay"),
        ("SGD", {"momentum": 0.9}, "RMSprop", "no option dampening, nesterov"),
        ("Adamax", {}, "Adam", "lacks exp_avg_sq"),
        ("Adam", {"weight_decay": 0.1}, "AdamW", "decoupled_weight_decay=False"),
    ],
)
def test_a_state_that_cannot_be_obeyed_is_refused_by_name(source, options, target, message):
    (theirs, reference), (ours, optimizer) = make(torch, source, options), make(gl, target, {})
    train(torch, theirs, reference, range(1))
    train(gl, ours, optimizer, range(2))
    before = repr(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(reference.state_dict())
    assert repr(optimizer) == before and optimizer.state[ours[0]]["step"].item() == 2


def test_bad_arguments_are_named():
    x = nn.Parameter(gl.ones(2))
    for message, params, options in [
        ("lr must be at least 0", [x], {"lr": -1}),
        ("out of range", [x], {"eps": float("nan")}),
        ("no option momentum", [x], {"momentum": 0.9}),
        ("differentiable", [x], {"differentiable": True}),
        ("not a set", {x}, {}),
        ("appears twice", [{"params": x}, {"params": x}], {}),
        ("leaf tensors", [x * 2], {}),
        ("torch.Tensor", [torch.ones(2)], {}),
        ("repeats its elements", [gl.ones(1).expand(3)], {}),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            optim.Adam(params, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [each for each in SETTINGS if not each[1].keys() & {"lr_decay", "momentum_decay"}] + [("Adagrad", {})],
)
def test_restored_weights_train_on_after_a_nan(name, options):
    (ours, optimizer), (fresh, reference) = make(gl, name, options), make(gl, name, options)
    train(gl, ours, optimizer, range(2))
    for parameter in ours:
        parameter.grad = gl.full_like(parameter, float("nan"))
    optimizer.step()
    assert all(np.isnan(parameter.numpy()).all() for parameter in ours)
    for parameter, good in zip(ours, fresh, strict=True):
        parameter.data.copy_(good.data)
    train(gl, ours, optimizer, range(1))
    train(gl, fresh, reference, range(1))
    assert_same(ours, fresh)


def test_dispatches_grow_with_the_number_of_tensors_and_no_faster():
    parameters = [nn.Parameter(gl.ones(3)) for _ in range(300)]
    optimizer = optim.Adam(parameters, lr=0.5)
    for i, parameter in enumerate(parameters):
        parameter.grad = gl.full((3,), (-1.0) ** i)
    with recorded_steps() as steps:
        optimizer.step()
    assert [step.name for step in steps].count("adam") == 1 and len(steps) < 300 + 100
    assert_close(gl.stack(parameters)[:, 2], [0.5, 1.5] * 150)


def test_parameters_past_the_binding_limit():
    shapes = [(300, 100), (5,), (9000,), (9000,), (3,)]
    theirs, reference = make(torch, "AdamW", {}, shapes)
    train(torch, theirs, reference, range(2))
    with weaker_device(binding_bytes=1 << 16):
        ours, optimizer = make(gl, "AdamW", {}, shapes)
        train(gl, ours, optimizer, range(2))
        assert_same(ours, theirs)


def test_a_step_is_eight_levels_with_one_update():
    model = nn.Sequential(nn.Linear(20, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 10))
    optimizer, x, y = optim.AdamW(model.parameters()), gl.randn(12, 20), gl.randint(10, (12,))
    for _ in range(2):
        with recorded_steps() as steps:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    names = [step.name for step in steps]
    assert len({step.level for step in steps}) == 8
    assert names.count("adamw") == 1 and not {"pack", "relu", "relu_grad", "bias"} & set(names)


def test_views_and_other_optimisers_follow_the_parameters():
    a, b = nn.Parameter(gl.ones(3)), nn.Parameter(gl.ones(200))
    view, first = a.detach()[1:], optim.SGD([a, b], lr=1)
    second = optim.SGD([b, a], lr=2)
    for optimizer in (first, second, first):
        a.grad, b.grad = gl.ones(3), gl.ones(200)
        optimizer.step()
    assert view.tolist() == [-3, -3] and set(b.tolist()) == {-3}


@pytest.mark.parametrize("wrap", [lambda function: function, gl.capture])
def test_a_bad_label_raises_before_any_weight_changes(wrap):
    model = nn.Linear(4, 3)
    optimizer, x = optim.AdamW(model.parameters()), gl.randn(2, 4)

    @wrap
    def step(y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    for _ in range(3):
        step(gl.tensor([0, 1]))
    before = model.weight.numpy()
    with pytest.raises(IndexError, match="cross_entropy: index 7 is out of range for size 3"):
        step(gl.tensor([0, 7]))
        step(gl.tensor([0, 1])).item()
    assert np.array_equal(model.weight.numpy(), before) and optimizer.state[model.weight]["step"].item() == 3
    step(gl.tensor([0, 1]))
    assert not np.array_equal(model.weight.numpy(), before)


@pytest.mark.parametrize("norm_type", [2.0, 1.0, float("inf")])
def test_clipping(norm_type):
    results = []
    for lib in (gl, torch):
        parameters, _ = make(lib, "SGD", {})
        for parameter in parameters:
            parameter.grad = parameter.detach() * 2
        norm = lib.nn.utils.clip_grad_norm_(parameters, 1.5, norm_type)
        lib.nn.utils.clip_grad_value_(parameters, 0.1)
        results.append([norm, *(parameter.grad for parameter in parameters)])
    assert_same(*results)


@pytest.mark.parametrize("module", ["optim", "optim.lr_scheduler"])
def test_keywords_and_their_defaults_are_pytorchs(module):
    ours, theirs = (vars(operator.attrgetter(module)(lib)) for lib in (gl, torch))
    for name in (
        name for name in ours.keys() & theirs.keys() if isinstance(ours[name], type) and name != "_LRScheduler"
    ):
        own, wanted = (inspect.signature(each[name]).parameters for each in (ours, theirs))
        passed_on = {"foreach", "fused", "capturable", "differentiable", "maximize"} - own.keys()
        named = [(key, each.default) for key, each in own.items() if each.kind is not each.VAR_KEYWORD]
        assert named == [(key, each.default) for key, each in wanted.items() if key not in passed_on], name
        if rest := {key: wanted[key].default for key in passed_on & wanted.keys()}:
            ours[name]([nn.Parameter(gl.ones(1))], **rest | {"foreach": True})

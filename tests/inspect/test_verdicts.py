"""Small networks, healthy or broken in a known way, and the verdict that each must get."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn, optim

WIDTH = 32
_rng = np.random.default_rng(0)
Y = np.arange(64) % 4
X = (_rng.normal(size=(4, WIDTH))[Y] + _rng.normal(size=(64, WIDTH))).astype(np.float32)


class Written(nn.Module):
    """Layers, and a forward that is a function of the module and the input."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class Rectifier(gl.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.abs() / 2 + x / 2

    @staticmethod
    def backward(ctx, g):
        return g * (ctx.saved_tensors[0] > 0)


def hidden(**options):
    return nn.Linear(WIDTH, WIDTH, **options)


def head(**options):
    return nn.Linear(WIDTH, 4, **options)


def changed(layer, gain=1.0, dead=0, fill=None):
    with gl.no_grad():
        layer.weight *= gain
        if dead:
            layer.bias[:dead] = -50
        for parameter in layer.parameters() if fill is not None else ():
            parameter.fill_(fill)
    return layer


def stack(depth, activation, gain=1.0):
    return nn.Sequential(*(changed(hidden(activation=activation), gain) for _ in range(depth)), head())


def through(function, layer):
    return Written(lambda m, x: m.last(function(m.first(x))), first=layer, last=head())


def loop(cell):
    def forward(m, x):
        state = gl.zeros(x.shape[0], WIDTH)
        for _ in range(4):
            state = cell(m.inner(state + x))
        return m.last(state)

    return forward


def raw(function, depth):
    def forward(m, x):
        for i in range(depth):
            x = function(x @ getattr(m, f"w{i}"))
        return x @ m.end

    weights = {f"w{i}": nn.Parameter(gl.randn(WIDTH, WIDTH) / 10) for i in range(depth)}
    return Written(forward, **weights, end=nn.Parameter(gl.randn(WIDTH, 4) / 10))


def convolutional(dead):
    return Written(
        lambda m, x: m.last(F.relu(F.max_pool2d(m.first(x.reshape(-1, 2, 4, 4)), 2)).flatten(1)),
        first=changed(nn.Conv2d(2, 8, 3, padding=1), dead=dead),
        last=head(),
    )


def recurrent(layer, scale=1):
    return Written(lambda m, x: m.last(m.cell(x.reshape(-1, 4, 8) * scale)[0][:, -1]), cell=layer, last=head())


def adapter(start):
    parts = {"base": hidden().requires_grad_(False), "down": hidden(), "up": changed(hidden(), fill=start)}
    return Written(lambda m, x: m.last(F.relu(m.base(x) + m.up(m.down(x)))), **parts, last=head())


def scaled_branches():
    def forward(m, x):
        x = m.stem(x)
        for block in m.blocks:
            x = x + 1e-6 * block(x)
        return m.last(x)

    blocks = nn.ModuleList(nn.Sequential(hidden(activation="gelu"), hidden()) for _ in range(2))
    return Written(forward, stem=hidden(), blocks=blocks, last=head())


def report_on(model, steps=0, x=X, y=Y, make=optim.AdamW, lr=1e-3, loss=None, batch_size=64):
    optimizer, recorder = make([p for p in model.parameters() if p.requires_grad], lr), gl.GradientRecorder(share=1e-9)
    if not steps:
        return gl.gradient_report(model, x, y, loss=loss, optimizer=optimizer)
    gl.fit(model, x, y, steps=steps, batch_size=batch_size, optimizer=optimizer, loss=loss, callbacks=[recorder])
    return gl.gradient_report(model, recorder=recorder)


def verdict(report):
    return {finding.kind: finding.layers for finding in report.findings}


def outcomes(report):
    return {check.name: check.outcome for check in report.checks}


ONE_HOT = np.eye(4, dtype=np.float32)[Y]
TRAINED = {"steps": 100, "lr": 0.01}
PLAIN_DESCENT = {"steps": 100, "make": optim.SGD, "lr": 0.02}

HEALTHY = {
    "relu": (lambda: stack(2, "relu"), {}),
    "relu, trained in batches of 8": (lambda: stack(2, "relu"), TRAINED | {"batch_size": 8}),
    "deep, with Kaiming's gain": (lambda: stack(8, "relu", 6**0.5), {}),
    "one sigmoid layer": (lambda: stack(1, "sigmoid"), TRAINED),
    "sure of itself, with tanh": (lambda: stack(1, "tanh"), TRAINED | {"lr": 0.3}),
    "ends in a sure sigmoid": (
        lambda: nn.Sequential(hidden(activation="relu"), head(), nn.Sigmoid()),
        TRAINED | {"y": ONE_HOT, "lr": 0.03},
    ),
    "ends in a relu": (lambda: nn.Sequential(head(activation="relu")), {"y": ONE_HOT + 1}),
    "as many classes as tokens": (
        lambda: nn.Sequential(nn.Embedding(4, WIDTH), head()),
        {"x": Y.reshape(16, 4), "y": Y.reshape(16, 4)},
    ),
    "dropout": (lambda: nn.Sequential(hidden(), nn.Dropout(0.9), head()), {"x": X[:4], "y": Y[:4]}),
    "convolution": (lambda: convolutional(0), {}),
    "lstm": (lambda: recurrent(nn.LSTM(8, WIDTH, batch_first=True)), {}),
    "gru": (lambda: recurrent(nn.GRU(8, WIDTH, batch_first=True)), {}),
    "a cell in a loop": (lambda: Written(loop(gl.tanh), inner=hidden(), last=head()), {}),
    "an adapter that starts at zero": (lambda: adapter(0.0), {}),
    "an adapter that has just left zero": (lambda: adapter(0.0), {"steps": 1, "lr": 1e-5}),
    "branches that start small": (scaled_branches, {}),
    "a hinge loss that is mostly met": (
        lambda: stack(1, "relu"),
        TRAINED | {"y": 2 * ONE_HOT - 1, "loss": lambda out, y: F.relu(1 - out * y).mean()},
    ),
    "leaky units far below zero": (lambda: through(F.leaky_relu, changed(hidden(), dead=28)), {}),
}

BROKEN = {
    "dead channels after pooling": (lambda: convolutional(7), {}, {"dead": ("first",)}),
    "dead, trained in batches of 8": (
        lambda: nn.Sequential(changed(hidden(activation="relu"), dead=27), head()),
        TRAINED | {"batch_size": 8},
        {"dead": ("0",)},
    ),
    "dead in a frozen layer": (
        lambda: through(F.relu, changed(hidden(), dead=29).requires_grad_(False)),
        {},
        {"dead": ("first",)},
    ),
    "dead in a loop": (
        lambda: Written(loop(F.relu), inner=changed(hidden(), dead=29), last=head()),
        {},
        {"dead": ("inner",)},
    ),
    "four sigmoids at chance": (
        lambda: stack(4, "sigmoid"),
        PLAIN_DESCENT,
        {"vanishing": ("0", "1"), "not learning": ()},
    ),
    "sigmoids on bare parameters": (lambda: raw(gl.sigmoid, 5), {}, {"vanishing": ("w0", "w1")}),
    "large weights": (lambda: stack(5, "relu", 20), {}, {"exploding": ("0",)}),
    "tanh on unscaled inputs": (lambda: through(gl.tanh, hidden()), {"x": X * 100}, {"saturated": ("first",)}),
    "lstm on unscaled inputs": (
        lambda: recurrent(nn.LSTM(8, WIDTH, batch_first=True), 300),
        {},
        {"saturated": ("cell",)},
    ),
    "gru on unscaled inputs": (
        lambda: recurrent(nn.GRU(8, WIDTH, batch_first=True), 300),
        {},
        {"saturated": ("cell",)},
    ),
    "a last sigmoid that is sure and wrong": (
        lambda: nn.Sequential(changed(head(activation="sigmoid"), 100)),
        {"y": ONE_HOT},
        {"saturated": ("0",)},
    ),
    "a last relu with negative inputs": (
        lambda: nn.Sequential(changed(head(activation="relu"), dead=3)),
        {"y": ONE_HOT + 1},
        {"dead": ("0",)},
    ),
    "equal weights": (lambda: nn.Sequential(changed(hidden(), fill=0.01), nn.Tanh(), changed(head(), fill=0.01)),
                      {"steps": 3}, {"identical": ("0",)}),
    "all weights zero": (lambda: nn.Sequential(changed(hidden(), fill=0), nn.ReLU(), changed(head(), fill=0)), {},
                         {"no gradient": ("0", "2"), "identical": ("0",), "dead": ("1",)}),
    "a detached layer": (lambda: through(gl.Tensor.detach, hidden()), {}, {"no gradient": ("first",)}),
    "a tiny learning rate": (lambda: stack(1, "relu"), {"lr": 1e-12}, {"slow": ("0", "1")}),
    "a huge learning rate": (lambda: stack(1, "leaky_relu"), {"lr": 1.0}, {"fast": ("0", "1")}),
    "softmax before cross-entropy": (lambda: nn.Sequential(head(), nn.Softmax(1)), {}, {"softmax twice": ()}),
    "inputs that say nothing": (lambda: stack(1, "tanh"), TRAINED | {"x": X * 0 + 1}, {"not learning": ()}),
    "the root of a negative number": (lambda: through(gl.sqrt, hidden()), {}, {"non-finite": ("last",)}),
}  # fmt: skip


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_network_has_no_finding(name):
    make, options = HEALTHY[name]
    report = report_on(make(), **options)
    assert not report.findings, report
    assert ("Nothing looks wrong" in str(report)) == (set(outcomes(report).values()) == {"passed"})


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_network_has_its_own_fault_and_no_other(name):
    make, options, expected = BROKEN[name]
    report = report_on(make(), **options)
    assert verdict(report) == expected, report


def test_sure_answers_are_flat_and_no_fault():
    make, options = HEALTHY["ends in a sure sigmoid"]
    report = report_on(model := make(), **options)
    assert np.abs(model(gl.tensor(X)).numpy() - 0.5).mean() > 0.49 and "Nothing looks wrong" in str(report)


@pytest.mark.parametrize(
    "function",
    [
        *(F.relu, F.gelu, F.silu, F.softplus, Rectifier.apply, lambda x: F.relu(x, inplace=True)),
        *(lambda x: x.clamp(min=0), lambda x: gl.maximum(x, 0), lambda x: x * (x > 0), lambda x: gl.where(x > 0, x, 0)),
        *(F.relu6, F.elu, F.mish, F.hardswish, lambda x: F.silu(x, inplace=True)),
        lambda x: F.relu(x.t()).t(),
    ],
)
def test_every_spelling_of_a_rectifier_is_judged_alike(function):
    report = report_on(through(function, changed(hidden(), dead=29)))
    assert verdict(report) == {"dead": ("first",)} and report.layers[0].dead == 29 / 32


def test_a_kernel_of_ones_own_is_judged_by_its_slope_and_not_its_name():
    forward = gl.Kernel("input float x[n];\noutput float y[n];\ny[i] = max(x[i], 0.0);", "sigmoid")
    backward = gl.Kernel(
        "input float x[n], grad_y[n];\noutput float grad_x[n];\ngrad_x[i] = step(0.0, x[i]) * grad_y[i];"
    )
    report = report_on(through(gl.differentiable(forward, backward), changed(hidden(), dead=29)))
    assert verdict(report) == {"dead": ("first",)} and outcomes(report)["saturated units"] == "not made"


@pytest.mark.parametrize(("name", "layer", "gain"), [("relu", nn.ReLU, 0.2), ("sigmoid", nn.Sigmoid, 1.0)])
def test_modules_options_and_functions_give_the_same_figures(name, layer, gain):
    def figures(wrap):
        gl.manual_seed(0)
        layers = [wrap(changed(hidden(), gain)) for _ in range(4)]
        report = report_on(nn.Sequential(*layers, head()))
        shares = [unit.share for each in report.layers for unit in each.units]
        return list(verdict(report)), shares, [stage.gradient for stage in report.samples[-1].stages]

    def as_option(linear):
        linear.activation = name
        return linear

    expected = figures(as_option)
    assert expected[0] == ["vanishing"] and len(expected[1]) == 4
    assert figures(lambda linear: nn.Sequential(linear, layer())) == expected
    assert figures(lambda linear: Written(lambda m, x: getattr(gl, name)(m.inner(x)), inner=linear)) == expected


@settings(max_examples=12)
@given(examples=st.integers(1, 24), bias=st.floats(-1.2, 0.5), dead=st.sampled_from([0, 28]))
def test_a_small_batch_gives_the_right_verdict_or_none(examples, bias, dead):
    """Without `dead`, every unit is on for some of all the examples, however seldom."""
    gl.manual_seed(examples)
    layer = hidden()
    with gl.no_grad():
        layer.bias.fill_(bias)
    model = through(F.relu, changed(layer, dead=dead))
    whole, part = (outcomes(report_on(model, x=X[:n], y=Y[:n]))["dead units"] for n in (64, examples))
    assert whole == ("failed" if dead else "passed") and part in (whole, "not made")


def test_the_step_size_names_only_what_it_lacks():
    def remark(*batch, optimizer=None):
        checks = gl.gradient_report(model, *batch, optimizer=optimizer).not_made
        return next((check.remark for check in checks if check.name == "step size"), None)

    model = nn.Sequential(head())
    sgd = optim.SGD(model.parameters(), 0.1)
    assert remark(X, Y, optimizer=sgd) is None
    assert remark(X) == "it needs targets and an optimiser"
    assert remark(X, Y) == "it needs an optimiser"
    assert remark(X, optimizer=sgd) == "it needs targets"
    assert "LBFGS cannot" in remark(X, Y, optimizer=optim.LBFGS(model.parameters()))
    assert remark(X, Y, optimizer=optim.SGD(head().parameters(), 0.1)) == "the optimiser does not hold layer 0"


def test_what_could_not_be_tested_is_not_passed():
    def not_made(model, *batch, **options):
        report = gl.gradient_report(model, *batch, **options)
        assert "Nothing looks wrong" not in str(report)
        return {check.name for check in report.not_made}

    model = stack(1, "relu")
    assert not_made(model, X, Y) == {"step size", "learning"}
    assert "step size" in not_made(model, X, Y, optimizer=optim.SGD(model[1].parameters(), 0.1))
    assert "dead units" in not_made(through(F.relu, changed(hidden(), dead=29)), X[:2], Y[:2])
    assert "dead units" in not_made(through(F.relu, changed(hidden(), dead=29)), X[0])
    assert "saturated units" in not_made(through(lambda x: 1 / (1 + (-x).exp()), hidden()), X, Y)
    assert "stuck outputs" in not_made(nn.Sequential(head(), nn.Sigmoid()), X)
    assert {"gradient flow", "dead units"} <= not_made(model, X * np.nan, Y)
    net = gl.Net(WIDTH)
    net.block("body", "Linear(32, activation='relu')\nLinear(4)")
    assert "dead units" in not_made(net)

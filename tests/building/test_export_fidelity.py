"""An export predicts exactly as its network does, or is refused with advice that works."""

import linecache
import runpy

import numpy as np
import pytest

import gpulab as gl
from gpulab import nn

CELL = """
SCALE, WIDTH, P = 3, 5, 0.5
class Scaled(nn.Module):
    shift = SCALE

    def __init__(self, width):
        super().__init__()
        self.scale, self.act, self.slope = SCALE, gl.tanh, nn.LeakyReLU(P)
        self.linear = nn.Linear(width, WIDTH)
        self.mask = gl.randn(WIDTH)
        self.register_buffer("noise", gl.randn(WIDTH), persistent=False)

    def forward(self, x):
        return self.slope(self.act(self.linear(x))) * self.scale * self.mask + self.noise + self.shift

def times(x, k=SCALE):
    return x * k

def closing(k):
    return lambda x: x * k

class Closed(nn.Module):
    def __init__(self):
        super().__init__()
        self.f = closing(SCALE)

    def forward(self, x):
        return self.f(x)

class Wide(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2

class Recording(nn.Module):
    def forward(self, x):
        self.seen = x
        return x

class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Closed()

    def forward(self, x):
        return self.inner(x)
"""


def run_cell(text, variables):
    file = f"cell-{hash(text)}"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), variables)


def network(text, shape=4, **more):
    variables = {"gl": gl, "nn": nn, "np": np, "__name__": "__main__", **more}
    run_cell(CELL, variables)
    net = variables["net"] = gl.Net(shape)
    net.block("body", text, variables)
    return net, variables


def assert_exports(net, path, **arguments):
    model = runpy.run_path(str(gl.export(net, path)[0]))["load"](**arguments)
    x = net.example_input(5) * 3
    np.testing.assert_array_equal(model(x).numpy(), net.eval()(x).numpy())
    return model


@pytest.mark.parametrize(
    "change",
    [
        "pass",
        "SCALE, P = 7, 0.1",
        "net.body[0].scale = 0.25",
        "net.body[0].scale = gl.arange(5.0)",
        "net.body[0].act = gl.sigmoid",
        "net.body[0].slope.negative_slope = 2",
        "Scaled.shift = -1",
        "net.body[1].activation = 'relu'",
        "net.half()",
    ],
)
def test_what_changed_since_a_layer_was_made_is_carried(change, tmp_path):
    net, variables = network("Scaled()\nWide(3)")
    run_cell(change, variables)
    assert_exports(net, tmp_path / "model.py")


@pytest.mark.parametrize("width", [4, 300])
@pytest.mark.parametrize("line", ["lambda x: x - mu", "lambda x, mu=mu: x - mu", "lambda x: x - gl.tensor(array)"])
def test_a_lambda_takes_its_tensors_along(line, width, tmp_path):
    net, variables = network(line, width, mu=gl.randn(width), array=np.linspace(0, 1, width))
    variables["mu"] = gl.randn(width)
    assert_exports(net, tmp_path / "model.py")
    assert (tmp_path / "model.constants.safetensors").exists() == (width == 300)


def test_a_lambda_that_is_written_again_takes_its_new_defaults():
    net, variables = network("lambda x, k=SCALE: x * k")
    net.block("body", "lambda x, k=SCALE: x * k", variables | {"SCALE": 2})
    assert net(gl.ones(1, 4)).tolist() == [[2] * 4]


@pytest.mark.parametrize(
    ("line", "change", "words", "undo"),
    [
        ("Scaled()", "WIDTH = 6", r"weight is \[5, 4\] float32, but", "WIDTH = 5"),
        ("Scaled()", "del WIDTH", "'WIDTH' is not defined", "WIDTH = 5"),
        ("times", "SCALE = 4", "body.0", "SCALE = 3"),
        ("Closed()", "SCALE = 4", "body.0.f", "SCALE = 3"),
        ("Outer()", "old = Closed\n" + CELL.replace("self.f(x)", "self.f(x).clamp(max=99)"), "inner", "Closed = old"),
        ("Scaled()", "net.body[0].slope = nn.Tanh()", "slope, a Tanh", "net.body[0].slope = nn.LeakyReLU(P)"),
        ("Linear(3)\nLinear(2)", "net.body[0].half()", r"net\.float\(\)", "net.float()"),
        ("Tanh", "h = net.body.register_forward_hook(lambda m, a, y: y.clamp(max=9))", "a hook", "h.remove()"),
        ("Tanh", "net.body[0].forward = lambda x: x", "body.0.forward", "del net.body[0].forward"),
    ],
)
def test_what_cannot_be_carried_is_refused_and_the_advice_works(line, change, words, undo, tmp_path):
    net, variables = network(line)
    run_cell(change, variables)
    with pytest.raises(ValueError, match=words):
        gl.export(net, tmp_path / "model.py")
    assert not list(tmp_path.iterdir())
    run_cell(undo, variables)
    assert_exports(net, tmp_path / "model.py")


@pytest.mark.parametrize("stem", ["path", "scaled", "none", "value_error", "2d"])
def test_the_files_name_hides_no_name_in_it(stem, tmp_path):
    net, _ = network("Scaled()\nlambda x: x * Path", Path=2)
    assert_exports(net, tmp_path / f"{stem}.py")
    assert_exports(network("Linear(2)")[0], tmp_path / "other" / f"{stem}.py")


@pytest.mark.parametrize("stem", ["random", "gpulab", "numpy"])
def test_the_file_hides_no_module(stem, tmp_path):
    with pytest.raises(ValueError, match=f"would hide the module {stem}"):
        gl.export(network("Tanh")[0], tmp_path / f"{stem}.py")


def test_exporting_leaves_a_trained_network_and_its_borrowed_layers_as_they_were(tmp_path):
    encoder = nn.BatchNorm1d(4)
    net, _ = network("encoder\nScaled()\nDropout()\nLinear(2)", encoder=encoder)
    gl.fit(net, net.example_input(8), np.arange(8) % 2, steps=2)
    net.train().body.register_forward_hook(lambda *_: None)

    def state():
        layers = [(layer.path, layer.training) for layer in net.modules()]
        return layers, {key: x.tolist() for key, x in net.state_dict().items()}, gl.get_rng_state()

    before = state()
    gl.export(net, tmp_path / "first.py")
    assert state() == before
    assert_exports(net, tmp_path / "second.py", encoder=nn.BatchNorm1d(4))


def test_data_that_a_layer_only_keeps_stays_out_of_the_export(tmp_path):
    net, _ = network("Recording()")
    net(gl.full((1, 4), 1234.0))
    assert "1234" not in gl.export(net, tmp_path / "model.py")[0].read_text()

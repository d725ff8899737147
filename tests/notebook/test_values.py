import base64
import contextlib
import gc
import io
import re
import zlib
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.error import UsageError
from IPython.utils.capture import capture_output

import gpulab as gl
from gpulab import nn
from gpulab.inspect.values.slicing import ROLES
from gpulab.notebook.html import pictures, theme
from gpulab.notebook.views import gradients_view
from gpulab.notebook.widgets.inspector import Inspector

NETWORK = """
x, y = gl.randn(32, 8), gl.randint(0, 8, (32,))
net = nn.Sequential(*[nn.Linear(8, 8, activation="sigmoid") for _ in range(7)])
"""


def shown(shell, cell):
    """All the HTML and all the text that a cell displays."""
    with capture_output() as captured:
        shell.run(cell)
    return ["".join(output.data.get(kind, "") for output in captured.outputs) for kind in ("text/html", "text/plain")]


def test_inspect(shell):
    shell.run(NETWORK)
    page, text = shown(shell, "%gpulab inspect x[:2, :3] * 0 + 7 --minus gl.ones(2, 3)")
    assert "difference" in page and "all 6" in page and "all 6" in text
    page, text = shown(shell, "%gpulab inspect net x y --show activation gradient 3 --worst")
    assert "3 activation gradient" in page and "gl-exponent" in page and "0x" in text
    for line, problem in [
        ("", "no current network"),
        ("net --show nothing", "there are: 0.weight"),
        ("z", "NameError"),
        ("x.grad", "not NoneType"),
    ]:
        with pytest.raises(UsageError, match=problem):
            shell.run(f"%gpulab inspect {line}")


def test_grads_after_training_and_with_a_loop_of_ones_own(shell):
    shell.run(NETWORK)
    with pytest.raises(UsageError, match="give a batch"):
        shell.run("%gpulab grads net")
    shell.run("optimizer = gl.optim.SGD(net.parameters(), 1e-3)")
    page, text = shown(shell, "%gpulab grads net x y --loss cross_entropy")
    assert "Vanishing gradient" in page and "Barely learning" in text
    shell.run("%gpulab train net x y --epochs 3 --no-dashboard")
    page, _ = shown(shell, "%gpulab grads net")
    assert "after 3 steps" in page and "gl-course" in page


def test_debug(shell):
    cell = "x = gl.zeros(4, 6)\nprint('<b>'); y = (x + 1e30) * 1e30\nfinished = y.sum().item()"
    page, text = shown(shell, f"%%gpulab debug --keep-going\n{cell}")
    assert "mul made +inf" in page and "&lt;b&gt;" in page and "op_mul" in page and "mul(1e+30, 1e+30)" in text
    assert shell.user_ns["_anomaly"].line.endswith(":3") and "finished" not in shell.user_ns
    with pytest.raises(gl.AnomalyError):
        shell.run(f"%%gpulab debug\n{cell}")
    assert "No watched dispatch made a NaN." in shown(shell, f"%%gpulab debug --nan-only\n{cell}")[1]


@pytest.fixture
def audience(shell, monkeypatch):
    """Makes the shell act as under a front end, and gathers what it then sends to outputs that are already there."""

    class Kernel:
        def get_parent(self):
            return {"content": {"allow_stdin": True}, "metadata": {"cellId": "one"}}

    def publish(data, update=False, **_):
        updates.extend([data.get("text/html")] * update)

    updates = []
    monkeypatch.setattr(shell, "kernel", Kernel(), raising=False)
    monkeypatch.setattr(shell.display_pub, "publish", publish)
    return updates


@pytest.mark.parametrize("command", ["inspect", "grads"])
@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("gl.fit(net, x, y)", "The values of net have changed"),
        ("net.add_module('0', nn.Linear(8, 8))", "The layers of net have changed"),
        ("old, net = net, nn.Linear(8, 8)", "net has been replaced"),
        ("net = nn.Linear(8, 8)", "net has been replaced"),
        ("del net", "net has been deleted"),
    ],
)
def test_an_open_view_says_when_its_network_has_changed(shell, audience, command, cell, words):
    shell.run("x, y, net = gl.randn(32, 8), gl.randint(0, 8, (32,)), nn.Sequential(nn.Linear(8, 8))")
    shell.run(f"%gpulab {command} net x y")
    shell.run("gl.predict(net, x); gl.gradient_report(net, x, y); optimizer = gl.optim.SGD(net.parameters(), 1)")
    assert not audience
    shell.run(cell)
    shell.run("pass")
    assert len(audience) == 1 and words in audience[0] and "&lt;div" not in audience[0]


def test_an_inspector_never_mixes_a_network_before_and_after_a_change():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    inspector = Inspector(gl.Inspection(model, gl.randn(32, 8)))
    with gl.no_grad():
        model[0].weight.fill_(float("nan"))
    drawn = inspector.parts["panes"]
    inspector.act("width", 600)
    assert inspector.parts["panes"] == drawn and "values of what it shows have changed" in inspector.parts["notice"]
    inspector.act("logarithmic", True)
    assert "64 NaN" in inspector.parts["panes"] and "NaN" in inspector.parts["listing"]
    assert not inspector.parts["notice"]

    model.add_module("0", nn.Sequential(nn.Linear(8, 3)))
    before = inspector.parts
    inspector.act("name", "0.bias")
    assert inspector.parts | {"notice": ""} == before and "gl-locks" in inspector.parts["notice"]
    inspector.act("refresh")
    assert "0.0.weight" in inspector.parts["panes"] and "NaN" not in inspector.parts["listing"]


def test_after_debug_the_views_have_the_batch_of_a_loop_of_ones_own(shell):
    shell.run("x, y = gl.randn(3, 32, 8), gl.randint(0, 8, (32,))\nx[2, 5, 7] = float('inf')")
    loop = """%%gpulab debug --keep-going
net = nn.Linear(8, 8)
optimizer = gl.optim.SGD(net.parameters(), 0.1)
for batch in x:
    F.cross_entropy(net(batch), y).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
    assert "at step 3" in shown(shell, loop)[1]
    assert "[5, 7] = +inf" in shown(shell, "%gpulab inspect net --worst")[1]
    assert "the batch holds +inf" in shown(shell, "%gpulab grads net")[0]


@pytest.mark.parametrize("command", ["inspect", "grads"])
def test_a_mistake_in_the_batch_is_named(shell, command):
    shell.run("x, y, net = gl.randn(32, 8), gl.randint(0, 8, (32,)), nn.Linear(8, 8)")
    for rest, problem in [
        ("x y[:5]", "the input has 32 examples, but the target has 5"),
        ("x[:8] y.float() --loss mse_loss", "the input has 8 examples, but the target has 32"),
        ("x[:0] y[:0]", "the batch has no examples"),
        ("x y --loss 3", "the loss must be a function"),
        ("x x --loss (lambda a, b: a - b)", r"one number, but it gave shape \(32, 8\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=problem):
            shell.run(f"%gpulab {command} net {rest}")


def test_open_inspectors_do_not_keep_memory(shell, audience):
    def live():
        gc.collect()
        return gl.memory_stats().live

    with contextlib.redirect_stdout(io.StringIO()):
        shell.run("x = gl.ones(1 << 16)\n%gpulab inspect x * 2")
        with_one = live()
        for _ in range(3):
            shell.run("%gpulab inspect x * 2")
        assert live() == with_one
        shell.run("%gpulab inspect x")
        shell.run("del x")
        assert live() == with_one - 2 * (4 << 16)
        shell.run("net = nn.Linear(256, 256)\n%gpulab inspect net gl.ones(1, 256)")
        shell.run("del net")
        assert live() < with_one - (4 << 16)


def test_a_lone_nan_is_one_loud_cell_where_the_pointer_finds_it():
    x = gl.zeros(700, 900)
    x[500, 123] = float("nan")
    inspector = Inspector(gl.Inspection(x))
    picture = next(ElementTree.fromstring(inspector.parts["panes"]).iter("svg"))
    image, ring = picture.find("image"), picture.find("circle")
    png = base64.b64decode(image.get("href").partition(",")[2])
    pixels = np.frombuffer(zlib.decompress(png[png.index(b"IDAT") + 4 : -16]), np.uint8)
    pixels = pixels.reshape(int(image.get("height")), -1)[:, 1:]
    point = float(ring.get("cx")), float(ring.get("cy"))
    shade = int(pixels[int(point[1]) - pictures.TOP, int(point[0]) - pictures.LEFT])
    assert png[png.index(b"PLTE") + 4 + 3 * shade :][:3].hex() == "ff2bd6" and (pixels == shade).sum() == 9
    assert inspector.readout(0, *point).endswith("1 NaN")
    inspector.act("click", point)
    assert inspector.inspection.panes()[0].sliced.nans == 1 and inspector.drawing.block != (7, 3)
    inspector.act("back")
    assert str(inspector.inspection.slicing) == "[:, :]"


_POINT = st.floats(-10, 1100)
_ACTIONS = st.one_of(
    st.tuples(st.sampled_from(["worst", "whole", "back", "refresh", "logarithmic"]), st.just(True)),
    st.tuples(st.just("role"), st.sampled_from(ROLES)),
    st.tuples(st.sampled_from(["start", "stop", "slide", "width"]), st.integers(-3, 500)),
    st.tuples(st.just("click"), st.tuples(_POINT, _POINT)),
    st.tuples(st.just("drag"), st.tuples(_POINT, _POINT, _POINT, _POINT)),
    st.tuples(st.just("move"), st.sampled_from([(0, 1), (0, -1), (1, 0), (-1, 0)])),
)


@pytest.mark.parametrize("shape", [(), (0, 3), (700,), (2, 1, 3, 40, 5)])
@settings(max_examples=5)
@given(actions=st.lists(st.tuples(_ACTIONS, st.integers(0, 4)), min_size=3, max_size=6))
def test_any_use_of_the_controls_shows_true_values(shape, actions):
    values = np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)
    inspector = Inspector(gl.Inspection(values))
    for (action, value), axis in actions:
        has_control = values.size or action not in ("click", "drag", "move", "role", "start", "stop", "slide")
        if has_control and (shape or action not in ("role", "start", "stop", "slide")):
            inspector.act(action, value, axis % max(len(shape), 1))
    if values.size:
        place, facts = re.fullmatch(r"\[(.*)\] (.*)", inspector.readout(0, 60, 30)).groups()
        assert facts.endswith(f" {eval(f'values[{place or ...}]').max():g}")
    else:
        assert "no elements" in inspector.still()


def test_names_are_escaped_and_a_deep_network_stays_small():
    name = "<i>%{x}$"
    model = nn.Sequential(*(nn.Identity() for _ in range(220)))
    model.add_module(name, nn.Linear(8, 8))
    recorder = gl.GradientRecorder()
    recorder.record(0, model, gl.randn(32, 8))
    (sample,) = recorder.samples
    report = gl.gradient_report(model, recorder=recorder)
    report = type(report)(tuple(type(sample)(step, None, sample.layers) for step in range(33)), report.findings)
    saved = str([theme.bundle(part) for part in gradients_view.gradients_parts(report)])
    assert name not in saved and "&lt;i&gt;" in saved and len(saved) < 700_000

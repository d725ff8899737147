import numpy as np
import pytest

import gpulab as gl
from gpulab import nn
from gpulab.kernels import restore_shader, shader_files, shader_source, swap_shader, swapped_shaders
from gpulab.kernels.editing import apply_swaps
from tests.helpers import assert_close

RELU = "float op_relu(float x) { return x > 0 || is_nan(x) ? x : 0; }"
SOFTMAX = shader_source("softmax")


@pytest.fixture(autouse=True)
def restored():
    yield
    restore_shader()


def edited(name, old, new):
    assert old in shader_source(name)
    return shader_source(name).replace(old, new)


def test_shaders_are_found_by_path_name_or_function():
    assert all(shader_source(file) for file in shader_files())
    assert shader_source("softmax") == shader_source("norm/softmax") == shader_source("norm/softmax.comp")
    assert shader_source("gelu") == shader_source("functions/activations")
    gl.randn(2, 3).log_softmax(-1).numpy()
    assert shader_source("log_softmax") == shader_source("softmax")
    for name, message in [("sofmax", "did you mean softmax"), ("matmul", "any of matmul/"), ("../README", "no built")]:
        with pytest.raises(gl.ShaderError, match=message):
            shader_source(name)


def test_a_swap_reaches_a_captured_network_and_can_be_put_back():
    model, x = nn.Linear(4, 6, activation="relu"), gl.randn(5, 4)
    step = gl.capture(lambda: model(x))
    inner = x.numpy() @ model.weight.detach().numpy().T + model.bias.detach().numpy()
    own = gl.Kernel('#include "functions/activations.glsl"\ninput float x[n]; output float y[n]; y[i] = op_relu(x[i]);')
    before, pending = step(), gl.relu(x)
    assert swap_shader("relu", edited("relu", RELU, "float op_relu(float x) { return abs(x); }")) > 0
    assert swapped_shaders() == {"functions/activations.glsl": shader_source("relu")}
    assert_close(step(), np.abs(inner))
    assert_close(own(x), np.abs(x.numpy()))
    assert_close(pending, np.maximum(x.numpy(), 0))
    assert restore_shader("relu") == ["functions/activations.glsl"]
    assert_close(before, np.maximum(inner, 0))
    assert_close(step(), before)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("softmax", "team_max(row_max)", "team_max(tip)", r"line \d+ of norm/softmax.comp: 'tip' : undecl"),
        ("softmax", "constant float scale;", "", "relies on the inputs, outputs and constants that norm/softmax"),
        ("relu", "op_silu_grad(float", "other(float", "relies on the function op_silu_grad"),
        ("relu", RELU, RELU.replace(";", ""), "syntax error"),
        ("relu", '"math.glsl"', '"maths.glsl"', "no shader file"),
    ],
)
def test_a_bad_edit_changes_nothing(name, old, new, message):
    x = gl.randn(2, 3)
    before = x.relu().softmax(-1).numpy()
    with pytest.raises(gl.ShaderError, match=message):
        swap_shader(name, edited(name, old, new))
    assert swapped_shaders() == {}
    assert_close(x.relu().softmax(-1), before)


def test_too_much_shared_memory_never_reaches_the_device(monkeypatch):
    hog = "shared float hog[1 << 20]; float op_relu(float x) { hog[int(x)] = x; return hog[0]; }"
    source, x = edited("relu", RELU, hog), gl.ones(3)
    x.relu().numpy()
    with pytest.raises(gl.LimitError, match=r"activations\.glsl: needs 4\.0 MiB of shared memory"):
        swap_shader("relu", source)
    monkeypatch.setattr("gpulab.kernels.editing.recent_calls", list)  # as if nothing had used it yet
    swap_shader("relu", source)
    with pytest.raises(gl.LimitError, match="of shared memory"):
        x.relu().numpy()
    restore_shader()
    assert x.relu().tolist() == [1, 1, 1]


def test_an_edited_function_is_guarded():
    stray = "float op_relu(float x) { float own[2] = float[](1, 2); own[int(x)] = 5; return own[int(x) + 1]; }"
    swap_shader("relu", edited("relu", RELU, stray))
    assert gl.relu(gl.tensor([0.0, 1e9])).tolist() == [2, 5]


def test_swaps_can_be_handed_on():
    x = gl.tensor([-2.0, 3.0])
    swap_shader("relu", edited("relu", RELU, "float op_relu(float x) { return abs(x); }"))
    swaps = swapped_shaders()
    restore_shader()
    swap_shader("softmax", shader_source("softmax") + "// a remark")
    with pytest.raises(gl.ShaderError, match="no shader file"):
        apply_swaps(swaps | {"gone.comp": ""})
    assert list(swapped_shaders()) == ["norm/softmax.comp"]
    apply_swaps(swaps)
    assert swapped_shaders() == swaps and x.relu().tolist() == [2, 3]


@pytest.mark.parametrize("mend", [restore_shader, lambda: swap_shader("softmax", SOFTMAX + "// mended")])
def test_work_that_waits_for_a_broken_shader_runs_once_it_is_mended(monkeypatch, mend):
    monkeypatch.setattr("gpulab.kernels.editing.recent_calls", list)  # as if nothing had used it yet
    swap_shader("softmax", edited("softmax", "team_max(row_max)", "team_max(tip)"))
    waiting = gl.zeros(1, 4).softmax(-1)
    mend()
    assert "tip" not in shader_source("softmax") and waiting.tolist() == [[0.25] * 4]


@pytest.mark.parametrize("name", ["halo", "conv/halo"])
def test_a_name_means_the_shader_before_its_include(name):
    assert shader_source(name) == shader_source("conv/halo.comp") != shader_source("conv/halo.glsl")

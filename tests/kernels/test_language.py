"""Built-in shaders and users' kernels are one language: each runs as the other."""

import re
from pathlib import Path

import numpy as np
import pytest

import gpulab as gl
import gpulab.nn.functional as F
from gpulab.kernels import bench, check, copy_shader, tune
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler import shaders
from gpulab.tensors.launch import launch
from tests.helpers import assert_close, recorded_steps
from tests.kernels.sources import NAIVE, TILED

PAGE = (Path(__file__).parents[2] / "docs/adding-ops.md").read_text()
(GLSL,), (PYTHON,) = (re.findall(rf"^```{kind}\n(.*?)^```", PAGE, re.S | re.M) for kind in ("glsl", "py"))


@pytest.fixture
def add_file(monkeypatch):
    added, read = {}, shaders.read
    monkeypatch.setattr(shaders, "read", lambda file: added.get(file) or read(file))
    yield added.__setitem__
    gl.synchronize()
    runtime.current().stream.forget_plans()
    shaders.load.cache_clear()


def test_the_manuals_op_runs_as_a_built_in_and_as_a_kernel(add_file):
    add_file("reduce/largest_step.comp", GLSL)
    exec(PYTHON, page := {})
    kernel, x = gl.Kernel(GLSL, "largest_step"), gl.randn(9, 70).T
    for op in (page["largest_step"], kernel):
        with recorded_steps() as steps:
            y = op(x * 2).sqrt()
        assert [(step.name, step.assembly.grid) for step in steps] == [("largest_step", (2, 1, 1))]
        assert steps[0].flops == 3 * 630 + 70
        assert_close(y, np.sqrt(np.abs(np.diff(2 * x.numpy())).max(-1)))
    assert check(kernel, lambda x: np.abs(np.diff(x)).max(-1, initial=0), rows=[1, 65], size=[1, 9])


@pytest.mark.parametrize("source", [NAIVE, TILED])
def test_a_users_kernel_runs_as_a_built_in(add_file, source):
    add_file("matmul/mine.comp", source)
    a, b, c = gl.randn(5, 11).T, gl.randn(5, 9).half(), gl.zeros(9, 11).T
    launch("matmul/mine", "mine", a=a + 1, b=b, c=c)
    assert_close(c.relu(), np.maximum((a.numpy() + 1) @ b.float().numpy(), 0))


def test_a_kernel_may_use_what_built_ins_do(add_file):
    add_file("include/shift.glsl", "input reused VALUE shift;\nconstant pushed int step = 1;\n")
    kernel = gl.Kernel("""
        #define VALUE float
        #include "shift.glsl"
        input VALUE x[rows][d]; input absent float bias[d]; input int64 big[rows];
        output float y[rows][d]; output int64 next[rows];
        layout(local_size_x = 4) in;
        groups rows;
        void main() {
          uint r = workgroup.x;
          for (uint c = 4 * thread; c < d; c += 16)
            store4_y(r, c, load4_x(r, c) + load_shift() + (has_bias ? vec4(9) : load4_bias(c)));
          if (thread == 0) store_next(r, op_add(load_big(r), int64(step, 0)));
        }
    """)
    x, big = gl.randn(2, 19), gl.tensor([(1 << 32) - 1, -1])
    y, after = kernel(gl.tensor(3.0), x, big)
    assert_close(y, x + 3)
    assert (after * 2).tolist() == [1 << 33, 0]
    assert check(kernel, lambda shift, x, big: (x + shift, big + 1), rows=3, d=[1, 19])


def test_the_sanitizer_names_the_line_of_a_stray_accessor():
    found = check(gl.Kernel("input float x[n];\noutput float y[n];\nstore_y(i, load_x(i + 1));"), n=9)
    assert "line 3 reads x at index 9" in repr(found)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.fixture
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_a_copy_of_softmax_is_changed_checked_timed_and_tuned(empty_store):
    gl.randn(37, 50).softmax(-1)
    text = copy_shader("softmax")
    assert check(gl.Kernel(text), softmax)
    sharper = re.sub(r"groups .*", "groups ceil_div(rows * TEAM, THREADS);", text.replace("scale = 1.0", "scale = 2.0"))
    kernel = gl.Kernel(sharper)
    assert not check(kernel, softmax)
    assert not bench(kernel, lambda x: (2 * x).softmax(-1), repeats=1).warnings
    found = tune(kernel, lambda x: softmax(2 * x), THREADS=[64, 128], repeats=1)
    assert len(found.trials) >= 2 and not any(trial.rejected for trial in found.trials)


def test_a_copy_of_the_tiled_matmul_is_checked_tuned_and_fused(empty_store):
    a, b = gl.randn(37, 20), gl.randn(20, 50)
    wanted = (a @ b).relu()
    text = copy_shader("matmul/tiled")
    kernel = gl.Kernel(text, "gemm")
    assert "void main_loop" in text and check(kernel, np.matmul)
    with recorded_steps() as steps:
        c = kernel(a, b).relu()
    assert [step.name for step in steps] == ["gemm"]
    assert_close(c.reshape(37, 50), wanted)
    found = tune(kernel, np.matmul, STAGES=[1, 2], repeats=1)
    assert [bool(trial.timing) for trial in found.trials] == [True, True]


@pytest.mark.parametrize(
    ("name", "op", "shapes"),
    [
        ("norm/norm", lambda x, weight, bias: F.layer_norm(x, 30, weight, bias), [(9, 30), (30,), (30,)]),
        ("matmul/gemv", F.linear, [(2, 40), (70, 40)]),
        ("reduce/rows", lambda x: x.sum(-1), [(9, 30)]),
    ],
)
def test_a_copy_gives_the_results_of_its_op(name, op, shapes):
    tensors = [gl.randn(shape) for shape in shapes]
    wanted = op(*tensors)
    assert_close(gl.Kernel(copy_shader(name))(*tensors).reshape(wanted.shape), wanted)


def test_what_cannot_be_copied_says_why():
    gl.synchronize()
    runtime.current().stream.forget_plans()
    for name, message in [("softmax", "run that op first"), ("gelu", "is no whole shader")]:
        with pytest.raises(gl.ShaderError, match=message):
            copy_shader(name)

"""A user's kernel fuses with its neighbours where that is safe, and gives the same results where it is not."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab.kernels.listing import Listing
from gpulab.runtime.compiler.lowering import lower
from tests.helpers import assert_close, recorded_steps, weaker_device
from tests.kernels.sources import NAIVE, SCALE, SNAKE, SNAKE_BACKWARD, TILED

HEAD = "input float x[rows][d]; output float y[rows][d];\n"


def ran(function):
    with recorded_steps() as steps:
        result = function()
    return result, [step.name for step in steps]


def qualifiers(source):
    return {slot.name: set(slot.qualifiers) for slot in lower(Listing(source).parse("kernel"), {})[1]}


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("wrap", [lambda function: function, gl.capture], ids=["plain", "captured"])
def test_neighbours_join_a_kernel(wrap, guard):
    kernel, x = gl.Kernel(SCALE, "scale", guard=guard), gl.randn(7, 33)
    step = wrap(lambda x: kernel(x + 1).relu())
    for _ in range(3):
        y, names = ran(lambda: step(x))
    assert [name for name in names if name != "copy"] == ["scale"]
    assert_close(y, np.maximum(2 * (x.numpy() + 1), 0))


def test_strides_and_half_precision_need_no_copy():
    a, b, out = gl.randn(5, 9).half().T, gl.randn(5, 21)[:, 1::3], gl.zeros(7, 9).T
    _, names = ran(lambda: gl.Kernel(NAIVE, "naive")(a, b, c=out))
    assert names == ["naive"]
    assert_close(out, a.float().numpy() @ b.numpy())


def test_an_op_fuses_both_ways():
    snake = gl.differentiable(gl.Kernel(SNAKE, "snake"), gl.Kernel(SNAKE_BACKWARD, "snake_backward"))
    x, alpha, seed = gl.randn(6, 5, requires_grad=True), gl.randn(5), gl.randn(6, 5)
    _, names = ran(lambda: (snake(x * 2, alpha) * 3).backward(seed))
    assert sorted(names) == ["snake", "snake_backward"]
    a = alpha.numpy()
    assert_close(x.grad, 6 * seed.numpy() * (1 + a * np.sin(4 * a * x.detach().numpy())))


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        ("y[i] = x[i];", True),
        ("y(row, column) = 0; for (uint j = 0; j < d; j++) y[i] += x(row, j);", True),
        ("if (x[i] > 0) y[i] = 1; else if (i > 2) { y[i] = 2; } else y[i] = 3;", True),
        ("if (i == 0) { y[i] = 5; return; } y[i] = x[i - 1];", True),
        ("vec2 v = vec2(x[i], 1); do { v.y *= 2; } while (v.y < 5); y[i] = v.x * v.y;", True),
        ("float f(float y) { return y * y; } y[i] = f(x[i]);", True),
        ("if (x[i] > 0) y[i] = 1;", False),
        ("if (i > 2) if (x[i] > 0) y[i] = 1; else y[i] = 2;", False),
        ("if (i > 2) return; y[i] = 1;", False),
        ("y[i] += x[i];", False),
        ("y[i] = y[i] + x[i];", False),
        ("for (uint j = 0; j < column; j++) y[i] = x[j];", False),
        ("float v; UNROLLED for (uint j = 0; j < column; j++) { v = 1; y[i] = v; }", False),
        ("switch (column) { case 0: y[i] = 1; break; default: break; }", False),
        ("y[rows * d - 1 - i] = x[i];", False),
        ("i = rows * d - 1 - i; y[i] = x[0] + i;", False),
        ("if (i == 0) { uint i = 1; y[i] = 4; } else if (i > 1) y[i] = 2;", False),
        ("threads rows; y[i] = x[i];", False),
        ("#define GUARD if (i > 2) return;\nfloat v = 1; GUARD; y[i] = v;", False),
        ("float v = 1;\n#if 0\ny[i] = v;\n#endif\n", False),
        ("void flip(inout uint j) { j = rows * d - 1 - j; } float v = 0; v = x[i]; flip(i); y[i] = v;", None),
    ],
)
def test_an_output_fuses_only_if_each_element_is_stored_once(body, fused):
    assert fused is None or ("raw" not in qualifiers(HEAD + body)["y"]) == fused
    x = gl.randn(4, 3)
    arrays = gl.Kernel(HEAD.replace("put ", "put raw ") + body)
    results = [kernel(x + 1, y=x * 7).exp() for kernel in (gl.Kernel(HEAD + body), arrays)]
    assert_close(*results)


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("y[i] = x[i] * x(row, column);", set()),
        ("y[i] = x[0];", {"reused"}),
        ("y[i] = 0; for (uint j = 0; j < 3; j++) y[i] += x[i];", {"reused"}),
        ("y[i] = x.length();", {"raw"}),
        ("y[i] = x_vec4[0].x + x[i];", {"raw"}),
        ("float f(vec2 x) { return x[1]; } y[i] = f(vec2(x[i]));", {"raw"}),
        ("#define AT(t) t[i]\ny[i] = AT(x);", {"raw"}),
        ("y[i] = load_x(row, 0) + x[i];", {"raw"}),
    ],
)
def test_an_input_is_reused_or_an_array_unless_it_is_plainly_not(body, wanted):
    assert qualifiers(HEAD + body)["x"] == wanted


def test_a_call_with_fewer_threads_or_shared_memory_is_as_before():
    kernel, x = gl.Kernel(SCALE), gl.ones(4)
    assert (kernel(x, y=x * 7, threads=2) + 1).tolist() == [3, 3, 8, 8]
    assert (kernel(x, y=x) + 1).tolist() == [3, 3, 3, 3] and x.tolist() == [2, 2, 2, 2]
    chain = gl.Kernel("inout float x[n]; threads 1; for (uint j = 1; j < n; j++) x[j] = 2 * x[j - 1];")
    assert chain(x / 2).tolist() == [1, 2, 4, 8]


def test_a_kernel_keeps_its_own_names_beside_the_fused_functions():
    kernel = gl.Kernel("""
        input float power[n]; output float y[n]; constant float min = 0.5, erf = 3.0; constant vec2 line;
        constant uint thread = 0, workgroup = 0;
        float sigmoid(float v) { return v + 1; }
        float load_power(uint j) { return power[j]; }
        float op_gelu(float v) { return v * erf; }
        y[i] = line.x * op_gelu(sigmoid(load_power(i))) + min + line.y;
    """)
    x = gl.randn(9)
    step = gl.capture(lambda x: gl.nn.functional.gelu(kernel(x.sigmoid(), line=(2, 1))))
    for function in (step.__wrapped__, step):
        y, names = ran(lambda function=function: function(x))
        assert "sigmoid" not in names and "gelu" not in names
        assert_close(y, gl.nn.functional.gelu(6 * (x.sigmoid() + 1) + 1.5))


def test_a_function_of_the_library_needs_no_include():
    kernel = gl.Kernel(
        '#include "math.glsl"\ninput float x[n]; output float y[n]; y[i] = op_silu(x[i]) / sigmoid(x[i]);'
    )
    x = gl.randn(9)
    assert_close(kernel(x.tanh()).sigmoid(), x.tanh().sigmoid())


@pytest.mark.parametrize("without", [(), ("robust_access2",)])
def test_a_fused_kernel_keeps_its_guards(without):
    with weaker_device(without=without, groups=2):
        kernel = gl.Kernel("""
            input float x[n]; output float y[n]; constant int reach; layout(local_size_x = 2) in;
            store_y(i, x[int(i) * reach]);
            store_y(n + i * 1000, -1);
        """)
        whole = gl.zeros(300)
        whole[100:107] = 1
        for reach in (3, -1, 1 << 20):
            out = gl.zeros(300)
            kernel(whole[100:107] + 1, reach=reach, y=out[100:107])
            assert out.tolist() == (2 * whole).tolist()


@settings(max_examples=8)
@given(st.integers(1, 20), st.integers(1, 20), st.sampled_from([NAIVE, TILED]), st.booleans())
def test_fusion_never_changes_a_kernels_result(m, n, source, transposed):
    kernel, a, b, bias = gl.Kernel(source), gl.randn(m, 6), gl.randn(n, 6), gl.randn(n)
    c = kernel(a.abs() - a[:1], (b * 2).T) + bias
    wanted = (np.abs(a.numpy()) - a.numpy()[:1]) @ (2 * b.numpy()).T + bias.numpy()
    assert_close((c.T if transposed else c).relu(), np.maximum(wanted.T if transposed else wanted, 0))


def compound(parts):
    """Statements, each with the ways that it can go: runs of "set", "read" and "return"."""
    pairs = st.tuples(parts, parts)
    return st.one_of(
        pairs.map(lambda p: (f"{{ {p[0][0]} {p[1][0]} }}", {a + b for a in p[0][1] for b in p[1][1]})),
        pairs.map(lambda p: (f"if (i > 1) {{ {p[0][0]} }} else {p[1][0]}", p[0][1] | p[1][1])),
        st.tuples(st.sampled_from(["if (i > 1)", "while (d > 1)", "for (;d > 1;)"]), parts).map(
            lambda p: (f"{p[0]} {p[1][0]}", p[1][1] | {()})
        ),
    )


STEPS = [("y[i] = 1;", {("set",)}), ("y[i] += 1;", {("read",)}), ("return;", {("return",)}), ("x[0];", {()})]


@settings(max_examples=150)
@given(st.recursive(st.sampled_from(STEPS), compound, max_leaves=6))
def test_an_output_is_fused_just_when_every_path_sets_it_first(statement):
    body, paths = statement
    assert ("raw" not in qualifiers(HEAD + body)["y"]) == all(path[:1] == ("set",) for path in paths)

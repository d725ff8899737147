import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab.autograd import GradcheckError, gradcheck
from gpulab.kernels import check


def elementwise(value, slope, kind="float"):
    head = f"constant uint spot = 0; input {kind} x[rows][d]"
    forward = f"{head}; output {kind} y[rows][d]; float v = float(x[i]); y[i] = {kind}({value});"
    backward = f"{head}, grad_y[rows][d]; output {kind} grad_x[rows][d]; float v = float(x[i]);"
    backward += f"grad_x[i] = {kind}(float(grad_y[i]) * ({slope}));"
    return gl.differentiable(gl.Kernel(forward, "f"), gl.Kernel(backward, "f_backward"))


def row_sum(term, slope):
    forward = "input float x[rows][d]; output float y[rows]; y[i] = 0;"
    forward += f"for (uint j = 0; j < d; j++) {{ float v = x(i, j); y[i] += {term}; }}"
    backward = "input float x[rows][d], grad_y[rows]; output float grad_x[rows][d]; float v = x[i];"
    return gl.differentiable(gl.Kernel(forward, "f"), gl.Kernel(f"{backward} grad_x[i] = grad_y[row] * ({slope});"))


def test_gradients_are_compared_at_every_size():
    result = check(elementwise("v * v", "column < 64 ? 2 * v : v"), np.square)
    compared = {case.label: case.passed for case in result.cases if case.kernel == "gradcheck"}
    assert list(compared) == [case.label for case in result.cases if case.kernel == "f"]
    assert {label for label, passed in compared.items() if not passed} == {"rows=3 d=1031", "rows=131 d=137"}
    x, claimed, measured = map(
        float, re.search(r"x is (\S+), backward gives (\S+) .* give (\S+)\.", repr(result)).groups()
    )
    assert (claimed, measured) == pytest.approx((x, 2 * x), rel=2e-3)


@pytest.fixture(scope="module")
def one_wrong():
    return elementwise("sin(v)", "cos(v) + (i == spot ? 0.2 : 0)")


@settings(max_examples=6)
@given(st.integers(0, 130), st.integers(0, 136))
def test_one_wrong_element_among_thousands_is_found(one_wrong, row, column):
    x = gl.randn(131, 137, requires_grad=True)
    with pytest.raises(GradcheckError, match=rf"wrong at 1 of .* At \[{row}, {column}\]"):
        gradcheck(lambda x: one_wrong(x, spot=137 * row + column), x, samples=4)


@pytest.mark.parametrize(("term", "slope"), [("v / d", "1.0 / d"), ("abs(v)", "sign(v)"), ("log(v)", "1 / v")])
def test_one_wrong_column_of_a_long_sum_is_found(term, slope):
    assert check(row_sum(term, slope), rows=3, d=1031)
    assert "700], where x is" in repr(check(row_sum(term, f"column == 700 ? 0 : {slope}"), rows=3, d=1031))


@pytest.mark.parametrize(
    ("value", "slope", "reference"),
    [
        ("log(v)", "1 / v", np.log),
        ("sqrt(v)", "0.5 / sqrt(v)", None),
        ("atanh(v)", "1 / (1 - v * v)", np.arctanh),
        ("log(log(-v))", "1 / (v * log(-v))", None),
        ("sqrt((v - 20) * (50 - v))", "(35 - v) / sqrt((v - 20) * (50 - v))", None),
    ],
)
def test_inputs_are_found_inside_a_domain(value, slope, reference):
    result = check(elementwise(value, slope), reference, rows=5, d=[1, 70])
    assert all(case.passed for case in result.cases), result
    assert all(np.isfinite(output.got).all() for case in result.cases for output in case.outputs)
    assert "inputs were drawn from a range: x from" in repr(result)
    assert "gives 1.03 times" in repr(check(elementwise(value, f"1.03 * ({slope})"), reference, rows=5, d=70))


def test_only_the_inputs_that_need_it_are_confined():
    kernel = gl.Kernel("""
        input float p[n], t[n], s[n]; output float y[n]; constant float beta;
        y[i] = t[i] * log(p[i] / (1 - p[i])) + sqrt(-s[i] - 4) * sqrt(0.5 - beta);
    """)
    result = check(kernel, lambda p, t, s, beta: t * np.log(p / (1 - p)) + np.sqrt(-s - 4) * np.sqrt(0.5 - beta), n=40)
    assert result and result.ranges.keys() == {"p", "s", "beta"}, result


def test_a_domain_hides_no_fault():
    wrong = row_sum("log2(v)", "1 / v").forward  # with normal numbers every sum, right or wrong, is NaN
    assert "are wrong" in repr(check(wrong, lambda x: np.log(x).sum(-1), rows=3, d=64))
    narrow = gl.Kernel("input float x[n]; output float y[n]; y[i] = x[i] * sqrt(x[i] * abs(x[i]));")
    result = check(narrow, np.square, n=64)
    assert not result and not result.ranges


@pytest.mark.parametrize(
    ("value", "slope", "reference"),
    [
        ("1 / (v * v - 1)", "-2 * v / ((v * v - 1) * (v * v - 1))", lambda x: 1 / (x * x - 1)),
        ("floor(10 * v)", "0", lambda x: np.floor(10 * x)),
        ("clamp(v, -1, 1)", "float(abs(v) < 1)", None),
        ("column > row ? -1e9 : v * v", "column > row ? 0 : 2 * v", None),
        ("column > row ? -INFINITY : v * v", "column > row ? 0 : 2 * v", None),
    ],
)
def test_poles_jumps_kinks_and_masks_raise_no_alarm(value, slope, reference):
    result = check(elementwise(value, slope), reference, rows=131, d=137)
    assert result, result


@pytest.mark.skipif("float16" not in gl.device_info().features, reason="the device has no float16")
def test_half_precision_gradients():
    assert check(elementwise("v * v", "2 * v", "float16_t"), np.square, rows=3, d=70)
    assert not check(elementwise("v * v", "2.3 * v", "float16_t"), np.square, rows=3, d=70)


def test_small_gradients_are_held_to_their_own_size():
    assert not check(elementwise("1e-6 * v * v", "1e-6 * v"), rows=2, d=3)


def test_what_cannot_be_judged_is_not_passed():
    result = check(elementwise("v + 1e9", "2"), rows=2, d=3)
    assert not result and not result.problems and "lost in the rounding of the outputs" in repr(result)
    nowhere = gl.Kernel("input float x[n]; output float y[n]; y[i] = NAN + x[i];")
    assert "could not be judged in 1 of 1 cases" in repr(check(nowhere, lambda x: np.sqrt(-1 - x * x), n=3))
    with pytest.raises(GradcheckError, match="no output is finite"):
        gradcheck(gl.log, gl.full((2,), -1.0).requires_grad_())


def test_gradcheck_near_the_edge_of_a_domain():
    assert gradcheck(gl.log, gl.tensor([1e-4, 1e-3, 0.5], requires_grad=True))


def test_a_reference_that_wanders_excuses_nothing():
    same = gl.Kernel("input float x[n]; output float y[n]; y[i] = x[i];")
    random = np.random.default_rng(0)
    assert not check(same, lambda x: x + random.standard_normal(x.shape), n=1)


def test_backward_is_checked_with_the_calls_defines():
    head = "#define POWER 2\ninput float x[n]"
    op = gl.differentiable(
        gl.Kernel(head + "; output float y[n]; y[i] = exp(POWER * x[i]);"),
        gl.Kernel(head + ", y[n], grad_y[n]; output float grad_x[n]; grad_x[i] = POWER * y[i] * grad_y[i];"),
    )
    assert check(op, n=5, POWER=3) and check(op.specialise(POWER=3), lambda x: np.exp(3 * x), n=5)

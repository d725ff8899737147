import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab.kernels import bench, check

TYPES = [gl.int64, gl.int32, gl.uint8]


@pytest.fixture(scope="module")
def copies():
    return {kind: gl.Kernel(f"input {kind} x[n]; output {kind} y[n]; y[i] = x[i];", "same") for kind in ("int", "uint")}


def test_index_tensors_are_taken():
    gather = gl.Kernel("input float table[v]; input int at[n]; output float y[n]; y[i] = table[at[i]];")
    table, step = gl.tensor([5.0, 6, 7]), gl.capture(gather)
    for at in (
        gl.arange(3),
        gl.eye(3).flip(0).argmax(1),
        gl.randint(0, 3, (3, 2)).T,
        np.array([2, 2, 0]),
        gl.arange(0),
    ):
        wanted = (np.asarray(at.tolist()) + 5).tolist()
        assert gather(table, at).tolist() == step(table, at).tolist() == wanted


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("kind", ["int", "uint"])
def test_every_integer_type_is_read_updated_and_written(copies, kind, dtype):
    count = gl.Kernel(f"input {kind} at[n]; inout {kind} bins[b]; threads n; atomicAdd(bins[at[i]], 1);")
    at, whole = gl.tensor([0, 2, 2, 2], dtype), gl.full((6,), 9, dtype)
    assert count(at, whole[::2]).dtype is dtype and whole.tolist() == [10, 9, 9, 9, 12, 9]
    out = gl.zeros(4, dtype=dtype)
    assert copies[kind](at, y=out) is out and out.tolist() == [0, 2, 2, 2]
    assert check(count, lambda at, bins: bins + np.bincount(at, minlength=3), at=at, bins=whole[:3])
    assert check(copies[kind], lambda x: x, x=at, y=out)


EDGES = [edge + step for edge in (0, 256, 1 << 31, -(1 << 31), 1 << 32, 1 << 62) for step in (-1, 0)]


@settings(max_examples=40)
@given(st.sampled_from(["int", "uint"]), st.sampled_from(EDGES), st.sampled_from([None, gl.int64, gl.uint8]))
def test_a_value_arrives_whole_or_is_an_error(copies, kind, value, dtype):
    out = {} if dtype is None else {"y": gl.full((2,), 7, dtype)}
    fits = -(1 << 31) <= value < 1 << 31 if kind == "int" else 0 <= value < 1 << 32
    y = copies[kind](gl.tensor([1, value]), **out)
    if fits and (dtype is not gl.uint8 or 0 <= value < 256):
        assert y.tolist() == [1, value]
    else:
        with pytest.raises(OverflowError, match=rf"same\([xy]\): {value} does not fit"):
            y.tolist()


def test_an_inout_that_does_not_fit_is_an_error_in_a_replay_too():
    step = gl.capture(gl.Kernel("inout int x[n]; x[i] += 1;", "bump"))
    for _ in range(3):
        assert step(gl.tensor([5])).tolist() == [6]
    with pytest.raises(OverflowError, match=r"bump\(x\): 4294967301 does not fit"):
        step(gl.tensor([(1 << 32) + 5])).tolist()


def test_an_output_may_hold_anything_and_keeps_what_is_not_written():
    first = gl.Kernel("output int y[n]; if (i == 0) y[i] = 0;")
    y = gl.tensor([1 << 40, -(1 << 40), -3])
    assert first(y=y).tolist() == [0, -(1 << 40), -3]
    assert "2 of the 3 cells of y, from y[1] on, are never written" in repr(check(first, y=y))


def test_large_uints_are_compared_as_numbers():
    scramble = gl.Kernel("input uint x[n]; output uint y[n]; y[i] = x[i] * 2654435761u;")
    for given_output in ({}, {"y": gl.zeros(9, dtype=gl.int64)}):
        assert check(scramble, lambda x: x.astype(np.int64) * 2654435761 % 2**32, n=9, **given_output)
    assert check(scramble, lambda x: x * 2654435761, n=9)
    below = gl.Kernel("input int x[n]; output uint y[n]; y[i] = x[i] - 9;")
    assert "is 4.294967e+09 and should be -" in repr(check(below, lambda x: x - 9, n=9))
    assert not bench(scramble, lambda x: x.long() * 2654435761 % 2**32, n=9, repeats=1).warnings


def test_an_op_takes_indices_in_both_directions():
    pick = gl.differentiable(
        gl.Kernel("input float x[r][c]; input int at[r]; output float y[r]; y[i] = x(i, at[i]);"),
        gl.Kernel(
            "input int at[r]; input float grad_y[r]; output float grad_x[r][c]; "
            "grad_x[i] = column == at[row] ? grad_y[row] : 0;"
        ),
    )
    x = gl.tensor([[1.0, 5], [7, 2]], requires_grad=True)
    pick(x, x.argmax(1)).sum().backward()
    assert x.grad.tolist() == [[0, 1], [1, 0]]


def test_an_int64_refuses_operators_that_would_act_on_each_word():
    declarations = "input int64 x[n]; output int64 y[n]; "
    for body in ("y[i] = x[i] + 1;", "y[i] = x[i] & 1;", "y[i] = 5;"):
        with pytest.raises(gl.ShaderError, match="an int64 has no operators"):
            gl.Kernel(declarations + body)
    next_one = gl.Kernel(declarations + "y[i] = op_add(x[i], op_to_int64(1));")
    assert next_one(gl.tensor([2**40, 2**32 - 1, -1])).tolist() == [2**40 + 1, 2**32, 0]
    assert gl.kernels.trace(next_one, n=32).transactions == 2 * 32 * 8 // 32


def test_an_int64_operand_leaves_glsls_own_functions_as_they_are():
    kernel = gl.Kernel("input int64 x[n]; output float y[n]; y[i] = mix(0, op_to_float(x[i]), 0.5);")
    assert kernel(gl.tensor([2, 6])).tolist() == [1, 3]

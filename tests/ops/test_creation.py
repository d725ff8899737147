"""Getting values in and out, and random numbers."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import gpulab as gl
from tests.helpers import assert_close, weaker_device

VALUES = np.arange(12.0).reshape(3, 4)


@pytest.mark.parametrize(
    "data",
    [
        VALUES.tolist(),
        VALUES.T.copy().T,
        VALUES[::-1].copy()[::-1],
        VALUES.astype(">f8"),
        np.broadcast_to(VALUES, (3, 4)),
        pd.DataFrame(VALUES).astype({0: int, 1: "Float64"}),
        torch.tensor(VALUES, requires_grad=True),
    ],
    ids=["list", "transposed", "reversed", "big-endian", "read-only", "pandas", "torch"],
)
def test_arrays_as_people_have_them(data):
    x = gl.tensor(data)
    assert x.dtype is gl.float32 and np.array_equal(np.asarray(x), VALUES)


def test_a_tensor_is_a_copy():
    array = np.ones(3, np.float32)
    x = gl.tensor(array)
    array[:] = 0
    x.numpy()[:] = 0
    assert x.tolist() == [1, 1, 1]


def test_integers_stay_exact_and_what_does_not_fit_is_refused():
    big = gl.tensor([2**24 + 1, 2**31 - 2])
    assert ((big + 1).tolist(), big.amax().item(), big[:1].sum().item()) == (
        [2**24 + 2, 2**31 - 1],
        2**31 - 2,
        2**24 + 1,
    )
    for bad in (
        lambda: gl.tensor([2**31], gl.int32),
        lambda: gl.tensor([2**70]),
        lambda: big.int() + 2**40,
        lambda: gl.arange(2**31, 2**31 + 2, dtype=gl.int32),
    ):
        with pytest.raises((OverflowError, TypeError), match=r"fit|numbers"):
            bad()
    with pytest.raises(TypeError, match="numbers or booleans"):
        gl.tensor(["text"])


@pytest.mark.parametrize("rows", [1500, 12000], ids=["two pieces", "more than travel at once"])
def test_large_arrays_travel_in_pieces(rows):
    array = np.random.default_rng(0).standard_normal((rows, 1501), np.float32)
    x = gl.tensor(array)
    assert np.array_equal(x.numpy(), array) and np.array_equal(x.T.numpy(), array.T)


@pytest.mark.parametrize("without", [[], ["float16", "storage16"]], ids=["native", "emulated"])
@pytest.mark.parametrize("dtype", [gl.float16, gl.bfloat16], ids=repr)
def test_half_storage_rounds_like_numpy_and_moves_by_slice(dtype, without):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(3000) * 10.0 ** rng.integers(-9, 6, 3000)
    values = np.append(values, [np.inf, np.nan, 65519.9, 65520, 1 + 2**-11, 1 + 2**-8]).astype(np.float32)
    with weaker_device(without=without), np.errstate(over="ignore"):
        x, expected = gl.tensor(values).to(dtype), values.astype(dtype.numpy).astype(np.float32)
        x[3:10], expected[3:10] = np.arange(7.0), np.arange(7.0)
        x[11:14].zero_()
        expected[11:14] = 0
        np.testing.assert_array_equal(x[1:].numpy(), expected[1:])


def test_batched_products_on_slices_of_one_buffer():
    buffer = gl.randn(3, 2, 9, 9).half()
    before = buffer.numpy().astype(np.float64)
    gl.matmul(buffer[0], buffer[1], out=buffer[2])
    assert_close(buffer, np.stack([before[0], before[1], before[0] @ before[1]]), 2e-3)


def test_random_numbers_have_their_distributions():
    uniform, normal = gl.rand(20_000).numpy(), gl.randn_like(gl.empty(20_000)).numpy()
    assert stats.kstest(uniform, "uniform").pvalue > 1e-3 and stats.kstest(normal, "norm").pvalue > 1e-3
    assert abs(np.corrcoef(uniform[1:], uniform[:-1])[0, 1]) < 0.03
    counts = np.bincount(gl.randint(-3, 4, (20_000,)).numpy() + 3)
    assert len(counts) == 7 and stats.chisquare(counts).pvalue > 1e-3
    assert gl.rand_like(gl.empty_like(gl.empty(20_000), gl.bfloat16)).numpy().max() < 1
    assert set(gl.randint_like(gl.empty(100), 2).tolist()) == {0.0, 1.0}
    order = gl.randperm(50).tolist()
    assert sorted(order) == list(range(50)) != order


def test_the_seed_and_the_state_repeat_the_numbers():
    gl.manual_seed(5)
    first, state = gl.randn(4).tolist(), gl.get_rng_state()
    with gl.fork_rng():
        second = gl.randn(4).tolist()
    assert gl.get_rng_state() == state and gl.randn(4).tolist() == second != first
    gl.manual_seed(gl.initial_seed())
    assert gl.randn(4).tolist() == first


def test_masks_and_nonzero():
    x, twin = gl.tensor(VALUES, requires_grad=True), torch.tensor(VALUES, requires_grad=True)
    for each in (x, twin):
        (each[each % 3 == 1].square().sum() + each[:, each[0] > 1].sum()).backward()
    assert_close(x.grad, twin.grad)
    assert_close(gl.nonzero(x % 3 == 1), torch.nonzero(twin % 3 == 1), 0)
    assert x[x < 0].shape == (0,)


def test_pytorchs_habits():
    x = gl.from_numpy(np.array([1.0, np.inf, np.nan]))
    assert (x[:1].to(gl.long).cpu().numpy().tolist(), x.dtype) == ([1], gl.float)
    assert (gl.equal(x[:2], x[:2]), gl.equal(x, x), gl.equal(x[:1], x[:1, None])) == (True, False, False)
    assert (gl.allclose(x * 1.000001, x, equal_nan=True), gl.allclose(x, x)) == (True, False)
    assert (gl.allclose(x[:1] * 1.001, x[:1]), gl.allclose(x[:1], x[1:2])) == (False, False)
    for make in (lambda: gl.tensor([1], dtype="cuda"), lambda: gl.zeros(2, dtype=3)):
        with pytest.raises(TypeError, match=r"dtype must be one of gl\.float32"):
            make()

"""int64, int32 and uint8 hold their values, and give PyTorch's types and results."""

import operator

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
import gpulab.nn.functional as F
from gpulab.ops.elementwise.integers import narrow_checked
from tests.helpers import weaker_device

EDGES = [0, 1, -1, 2**24 + 1, 2**31 - 1, 2**31, -(2**31), 2**32 - 1, 2**32, -(2**32), 2**53 + 1, 2**63 - 1, 1 - 2**63]
WIDE = st.sampled_from(EDGES) | st.integers(1 - 2**63, 2**63 - 1) | st.integers(-1000, 1000)


def same(ours, theirs):
    assert f"torch.{ours.dtype.name}" == str(theirs.dtype)
    np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


def agree(function, *arrays):
    ours, theirs = (function(lib, *map(lib.tensor, arrays)) for lib in (gl, torch))
    for pair in zip(ours, theirs, strict=True):
        same(*pair)


def arithmetic(lib, a, b):
    divisor = lib.where(b == 0, 1, b)
    names = ("add", "sub", "mul", "and_", "or_", "xor", "eq", "ne", "lt", "le", "gt", "ge")
    yield from (getattr(operator, name)(a, b) for name in names)
    yield from (a // divisor, a % divisor, a ** (b % 70), lib.maximum(a, b), lib.minimum(a, b), a.clamp(min=b))
    yield from (-a, ~a, a.abs(), a.sign(), a.square(), a.relu(), a + 7, a.clamp(max=100), (a + b).float())
    yield from (a.float(), a.int(), a.long(), a.byte(), a.bool())


@settings(max_examples=40)
@given(st.lists(st.tuples(WIDE, WIDE), min_size=7, max_size=7))
def test_int64_arithmetic(pairs):
    agree(arithmetic, *np.array(pairs).T.copy())


@pytest.mark.parametrize("types", [("uint8", "uint8"), ("uint8", "int32"), ("int32", "int64")], ids="-".join)
def test_narrow_and_mixed_arithmetic(types):
    a, b = np.random.default_rng(0).integers(0, 256, (2, 64))
    agree(arithmetic, a.astype(types[0]), b.astype(types[1]))


@settings(max_examples=30)
@given(st.lists(st.floats(-(2.0**62), 2.0**62, width=32), min_size=4, max_size=4))
def test_floats_truncate_to_int64(values):
    agree(lambda lib, x: [x.long()], np.array(values, np.float32))


def moving(lib, x, index):
    yield from (x.sum(), x.sum(0), x.sum(1), x.amax(0), x.amin(1), x.argmax(1), x.argmin(0), x.argmax(), *x.max(1))
    yield from (x.cumsum(0), x.cumsum(1), x.flip(1), x.flip(0), x.T.contiguous(), lib.cat([x, x[1:]]), x[:, 1::2] + 1)
    yield from (*x.sort(dim=1, stable=True), *x.sort(dim=0, descending=True, stable=True), x.topk(3).values, x.tril())
    yield from (x.gather(1, index), x[index[0] % len(x)], x.scatter_add(1, index, x), x.nonzero())
    yield from (x.scatter(1, index[:, :1], x), x.masked_fill(index > 2, 9), lib.nn.functional.pad(x, (1, 2), value=3))


@pytest.mark.parametrize("shape", [(5, 7), (6, 1200)], ids=str)
@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8"])
def test_reducing_sorting_and_indexing(dtype, shape):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    x = rng.integers(limits.min, limits.max, shape, dtype)
    x[1, :3], x[:, -1] = x[1, 3], x[:, -2] ^ 1  # ties, and values that differ only in the last bit
    agree(moving, x, rng.integers(shape[1], size=shape))


@pytest.mark.parametrize("dtype", ["int64", "uint8"])
def test_the_least_device(dtype):
    with weaker_device(without=["subgroups", "storage8", "storage16"], threads=128, shared_bytes=16384):
        test_reducing_sorting_and_indexing(dtype, (5, 7))


def test_totals_do_not_wrap():
    assert gl.arange(100000).sum().item() == gl.arange(100000).cumsum(0)[-1].item() == 4999950000
    assert (gl.tensor([50000]) * 50000).tolist() == [2500000000]
    assert gl.tensor(np.full(3000, 255, np.uint8)).expand(3000, 3000).sum().item() == 255 * 3000**2
    assert gl.full((5,), 2**31 - 1, gl.int32).sum().item() == 5 * (2**31 - 1)
    assert gl.arange(2**60, 2**60 + 5, 2).tolist() == [2**60, 2**60 + 2, 2**60 + 4]
    assert gl.tensor(np.array([2**32 - 1], np.uint32)).tolist() == [2**32 - 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: gl.tensor([2**63]),
        lambda: gl.tensor([2**70]),
        lambda: gl.tensor([256], gl.uint8),
        lambda: gl.tensor([2**31], gl.int32),
        lambda: gl.full((1,), -1, gl.uint8),
        lambda: gl.ones(1, dtype=gl.uint8) + 300,
        lambda: gl.ones(1, dtype=gl.int32) * 2**31,
        lambda: gl.arange(300, dtype=gl.uint8),
        lambda: gl.randint(300, (1,), dtype=gl.uint8),
    ],
)
def test_a_number_that_does_not_fit_is_refused(make):
    with pytest.raises(OverflowError, match="does not fit"):
        make()


@pytest.mark.parametrize("index", [2**32, 2**32 + 1, -(2**32) + 1])
def test_an_index_is_not_taken_for_its_low_word(index):
    table, indices = gl.ones(3, 2), gl.tensor([index])
    for read in (lambda: table[indices], lambda: F.embedding(indices, table), lambda: F.one_hot(indices, 3)):
        with pytest.raises(IndexError, match="is out of range"):
            read().numpy()


def test_checked_narrowing():
    same(narrow_checked(gl.tensor([-(2**31), 5]), "op"), torch.tensor([-(2**31), 5], dtype=torch.int32))
    with pytest.raises(OverflowError, match="op: -2147483649 does not fit"):
        narrow_checked(gl.tensor([1, -(2**31) - 1]), "op").numpy()


def test_wide_random_integers_fill_their_range():
    drawn = gl.randint(-(2**40), 2**40, (4000,)).numpy()
    assert -(2**40) <= drawn.min() < drawn.max() < 2**40
    assert np.histogram(drawn, 4, (-(2**40), 2**40))[0].min() > 900
    assert np.bincount(drawn % 4).min() > 900

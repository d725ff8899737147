"""Sorting, scattering, flipping and tiled copies at the sizes where their kernels change."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from tests.helpers import poison_free_memory, recorded_steps, weaker_device

MINIMAL = {"without": ["subgroups", "storage16", "storage8"], "shared_bytes": 16384, "threads": 128}


@pytest.fixture(scope="module", autouse=True, params=[{}, MINIMAL], ids=["full", "minimal"])
def device(request):
    with weaker_device(**request.param):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("shape", [(3, 1), (70, 5), (5, 4096), (2, 9001)])
def test_sort_is_stable_and_puts_nan_last(rng, shape):
    x = rng.choice(np.float32([-np.inf, np.inf, np.nan, -0.0, *range(-20, 20)]), shape)
    values, indices = gl.sort(gl.tensor(x))
    np.testing.assert_array_equal(indices.numpy(), np.argsort(x, kind="stable"))
    np.testing.assert_array_equal(values.numpy(), np.sort(x))


def scattered(rows, index, source):
    zeros = gl.zeros(len(index), rows, dtype=gl.tensor(source).dtype)
    return gl.scatter_add(zeros, 1, gl.tensor(index), gl.tensor(source)).numpy()


@pytest.mark.parametrize(("lines", "rows", "count"), [(301, 3, 6), (2, 4099, 5001), (1, 2, 1 << 15), (1, 5, 40_000)])
def test_scatters_match_numpy(rng, lines, rows, count):
    index, source = rng.integers(rows, size=(lines, count)), rng.integers(-99, 99, (lines, count), np.int32)
    sums, last = np.zeros((lines, rows)), np.full((lines, rows), 7)
    np.add.at(sums, (np.arange(lines)[:, None], index), source)
    np.put_along_axis(last, index, source, 1)
    np.testing.assert_array_equal(scattered(rows, index, source), sums)
    np.testing.assert_array_equal(scattered(rows, index, np.float32(source / 8)), sums / 8)
    sevens = gl.full((lines, rows), 7)
    np.testing.assert_array_equal(gl.scatter(sevens, 1, gl.tensor(index), gl.tensor(source)).numpy(), last)


def test_each_scattered_sum_is_accurate_at_its_own_scale(rng):
    index = rng.integers(60, size=(1, 3000))
    source = np.float32(rng.standard_normal(index.shape) * 10.0 ** (index - 30))
    exact = [math.fsum(source[index == row].tolist()) for row in range(60)]
    np.testing.assert_allclose(scattered(60, index, source)[0], exact, rtol=2e-7)


def test_the_most_and_largest_sources_do_not_overflow_a_sum():
    source = np.full((2, 1 << 15), np.nextafter(np.float32(2), 0), np.float32) * np.float32([[1], [-1]])
    np.testing.assert_array_equal(scattered(1, np.zeros(source.shape, int), source), source[:, :1] * (1 << 15))


def test_scattered_infinities_and_nan_stay_in_their_rows():
    inf, nan = np.inf, np.nan
    source = np.float32([[inf, -1, -inf, 1, inf, -inf, nan, inf, 3e38, 3e38, 1, 2]])
    np.testing.assert_array_equal(scattered(7, np.arange(12)[None] // 2, source), [[inf, -inf, nan, nan, inf, 3, 0]])


COLLISIONS = {
    "few": lambda rng, rows, shape: rng.integers(rows, size=shape),
    "all": lambda rng, rows, shape: np.full(shape, rows - 1),
    "zipf": lambda rng, rows, shape: rng.zipf(1.1, shape) % rows,
    "crowds": lambda rng, rows, shape: np.sort(rng.choice(rng.integers(rows, size=7), shape)),
}


@pytest.mark.parametrize(("lines", "rows", "count", "width"), [(1, 100_003, 70_001, 1), (2, 3001, 11_003, 3)])
def test_many_narrow_sources_are_added_without_a_sort(rng, lines, rows, count, width):
    base = np.float32(rng.integers(-99, 99, (lines, rows, width)))
    source = np.float32(rng.integers(-99, 99, (lines, count, width))) / 8  # whose sums are exact in any order
    for name, draw in COLLISIONS.items():
        index = draw(rng, rows, (lines, count))[..., None]
        poison_free_memory()
        with recorded_steps() as steps:
            actual = gl.scatter_add(gl.tensor(base), 1, gl.tensor(index).expand(source.shape), gl.tensor(source))
        assert not [step.name for step in steps if "sort" in step.name]
        expected = torch.tensor(base).scatter_add(1, torch.tensor(index).expand(source.shape), torch.tensor(source))
        np.testing.assert_array_equal(actual.numpy(), expected.numpy(), name)


@pytest.mark.parametrize(
    ("reduce", "dtype"),
    [("sum", "int32"), ("amax", "float32"), ("amin", "int32"), ("amax", "float16"), (None, "uint8")],
)
def test_many_sources_combine_in_every_way(rng, reduce, dtype):
    base, source = (rng.integers(-9999, 9999, size).astype(dtype) for size in (9001, 40_001))
    index = COLLISIONS["zipf"](rng, len(base), len(source))

    def run(lib):
        x, *rest = map(lib.tensor, (base, index, source))
        return (x.scatter_reduce(0, *rest, reduce) if reduce else x.scatter(0, *rest)).numpy()

    np.testing.assert_array_equal(run(gl), run(torch))


def test_the_gradient_of_many_picks_is_accurate_in_each_element_and_repeats(rng):
    index = COLLISIONS["zipf"](rng, 50_000, 60_000)
    seed = np.float32(rng.uniform(1, 2, index.shape) * 10.0 ** (index % 60 - 30))
    seed[[5, 30_000, 59_999, 7, 9]], index[[5, 30_000, 59_999, 7, 9]] = (
        [np.inf, -np.inf, np.inf, np.nan, 1],
        [3, 3, 4, 5, 6],
    )

    def gradient(lib, dtype):
        x = lib.zeros(50_000, dtype=dtype, requires_grad=True)
        x.take(lib.tensor(index)).backward(lib.tensor(seed).to(dtype))
        return x.grad.numpy()

    actual = gradient(gl, gl.float32)
    np.testing.assert_allclose(actual, gradient(torch, torch.float64), rtol=2e-7)
    np.testing.assert_array_equal(actual, gradient(gl, gl.float32))


def test_a_frozen_row_of_a_narrow_embedding_gets_no_gradient(rng):
    ids = rng.integers(5, size=20_000)

    def gradient(lib):
        table = lib.zeros(5, 2, requires_grad=True)
        lib.nn.functional.embedding(lib.tensor(ids), table, padding_idx=2).sum().backward()
        return table.grad.numpy()

    np.testing.assert_array_equal(gradient(gl), gradient(torch))


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from([1, 2, 3, 4, 0]), st.booleans()), max_size=5), st.booleans())
def test_flip_matches_numpy(axes, transposed):
    shape, flipped = [size for size, _ in axes], [axis for axis, (_, flip) in enumerate(axes) if flip]
    x = np.arange(math.prod(shape)).reshape(shape)
    tensor = gl.tensor(x.T.copy()).permute(list(range(x.ndim))[::-1]) if transposed and axes else gl.tensor(x)
    np.testing.assert_array_equal(gl.flip(tensor, flipped).numpy(), np.flip(x, flipped))


@pytest.mark.parametrize("k", [-1, 0, 1, 2])
@pytest.mark.parametrize("dims", [(1, 2), (2, 0)])
def test_rot90_and_its_gradient_come_out_row_major(rng, k, dims):
    array = rng.standard_normal((3, 37, 22), np.float32)

    def run(lib):
        x = lib.tensor(array, requires_grad=True)
        out = lib.rot90(x, k, dims)
        return out.detach(), *lib.autograd.grad(out, x, out.detach() * 2)

    for actual, expected in zip(run(gl), run(torch), strict=True):
        assert actual.is_contiguous()
        np.testing.assert_array_equal(actual.numpy(), expected.numpy())


def test_the_gradient_of_a_whole_slice_fills_nothing():
    x, seed = gl.zeros(5, 3, requires_grad=True), gl.ones(5, 3)
    with recorded_steps() as steps:
        x[:, None].backward(seed[:, None])
    assert "fill" not in [step.name for step in steps]
    np.testing.assert_array_equal(x.grad.numpy(), 1)


@pytest.mark.parametrize("size", [1, 7, 2051])
def test_the_first_extreme_wins_and_nan_beats_all(rng, size):
    x = np.float32(rng.integers(-9, 9, (6, size)))
    x[0], x[1], x[2, size // 2 :], x[3] = -np.inf, np.inf, np.nan, rng.choice([0.0, -0.0], size)
    for array in (x, rng.choice(np.int32([-(2**31), 2**31 - 1]), x.shape)):
        for name in ("max", "min"):
            values, indices = getattr(gl, name)(gl.tensor(array), 1)
            np.testing.assert_array_equal(indices.numpy(), getattr(np, f"arg{name}")(array, 1))
            np.testing.assert_array_equal(values.numpy(), getattr(np, name)(array, 1))


def test_a_large_transposed_operand_is_tiled_and_still_fuses(rng):
    a, b = rng.standard_normal((2, 520, 1024), np.float32), rng.standard_normal((2, 1024, 520), np.float32)
    x, y = gl.tensor(a), gl.tensor(b)
    with recorded_steps() as steps:
        out = (x * 2 + (-y).transpose(1, 2)).relu()
    assert len(steps) == 1
    np.testing.assert_array_equal(out.numpy(), np.maximum(a * 2 - b.transpose(0, 2, 1), 0))


def test_gather_and_scatter_add_down_the_columns_of_a_large_matrix(rng):
    x, index = np.float32(rng.integers(-9, 9, (1024, 1024))), rng.integers(1024, size=(1024, 1024))
    np.testing.assert_array_equal(gl.gather(gl.tensor(x), 0, gl.tensor(index)).numpy(), np.take_along_axis(x, index, 0))
    actual = gl.scatter_add(gl.tensor(x), 0, gl.tensor(index), gl.tensor(x)).numpy()
    np.add.at(x, (index, np.arange(1024)), x.copy())
    np.testing.assert_array_equal(actual, x)


@pytest.mark.parametrize("index", [-1, 5, 6])
def test_a_scattered_index_out_of_range_is_an_error(index):
    with pytest.raises(IndexError, match=f"scatter: index {index} is out of range for size 5"):
        gl.scatter(gl.zeros(5), 0, gl.tensor([1, index]), 1.0).numpy()


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 2)])
def test_flip_splits_what_a_binding_cannot_hold(axes):
    x = np.arange(5 * 41 * 53).reshape(5, 41, 53)
    with weaker_device(binding_bytes=1 << 14):
        np.testing.assert_array_equal(gl.flip(gl.tensor(x), axes).numpy(), np.flip(x, axes))


@pytest.mark.parametrize(
    ("limits", "rows"),
    [({"kind": "discrete", "cores": 132}, 30_001), ({"binding_bytes": 1 << 19}, 30_001), (MINIMAL, 4_000_000)],
    ids=["short chunks", "in halves", "more tiles than counters"],
)
def test_many_sources_are_added_within_a_device_s_limits(rng, limits, rows):
    index, source = COLLISIONS["zipf"](rng, rows, (1, 90_001)), np.float32(rng.integers(-99, 99, (1, 90_001)))
    with weaker_device(**limits):
        actual = scattered(rows, np.int32(index), source)
    np.testing.assert_array_equal(
        actual, torch.zeros(1, rows).scatter_add(1, torch.tensor(index), torch.tensor(source))
    )

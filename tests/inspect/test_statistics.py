import statistics

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import gpulab as gl
from gpulab.inspect.values.heatmaps import element, heat_map, worst_index
from gpulab.inspect.values.statistics import describe, describe_all
from tests.helpers import weaker_device

NAN, INF = float("nan"), float("inf")


def check(x):
    found, values = describe(x), x.numpy().astype(np.float64).ravel()
    finite = values[np.isfinite(values)]
    counts = [np.isnan(values).sum(), (values == INF).sum(), (values == -INF).sum(), (values == 0).sum()]
    assert [found.nans, found.positive_infinities, found.negative_infinities, found.zeros] == counts
    assert sum(found.histogram) == finite.size
    if not finite.size:
        assert np.isnan([found.minimum, found.maximum, found.mean, found.std]).all()
        return
    assert (found.minimum, found.maximum) == (finite.min(), finite.max())
    rounding = 1e-6 * np.abs(finite).max() + 2e-38  # arithmetic may flush denormals
    assert found.mean == pytest.approx(finite.mean(), abs=rounding)
    assert found.std == pytest.approx(finite.std(), rel=1e-4, abs=rounding)
    edges = found.minimum + found.bin_width * np.arange(1, len(found.histogram))
    slack = rounding if x.dtype.is_floating_point else 0
    below = np.cumsum(found.histogram)[:-1]
    assert (np.searchsorted(np.sort(finite), edges - slack) <= below).all()
    assert (below <= np.searchsorted(np.sort(finite), edges + slack)).all()


def spoiled(*shape):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    values.ravel()[[1, 5, 6, -1, -2, -9]] = NAN, INF, 0, -INF, NAN, -0.0
    return values


@settings(max_examples=40)
@given(arrays(np.float32, st.integers(1, 600), elements=st.floats(width=32)))
def test_any_floats(values):
    check(gl.tensor(values))


@settings(max_examples=20)
@given(arrays(np.int32, st.integers(1, 300)))
def test_any_integers(values):
    check(gl.tensor(values))


@settings(max_examples=20)
@given(arrays(st.sampled_from([np.int64, np.uint8]), st.integers(1, 100)), st.integers(0, 62))
@example(np.array([-(2**63), 2**63 - 1, 0]), 0)
@example(np.array([2**62 + 1, 2**62 + 3]), 0)
def test_wide_and_unsigned_integers_are_exact(values, shift):
    x = gl.tensor(values >> shift if values.dtype == np.int64 else values)
    exact = x.tolist()
    found, low, high = describe(x.expand(3, -1)), min(exact), max(exact)
    assert (found.minimum, found.maximum, found.zeros) == (low, high, 3 * exact.count(0))
    assert found.histogram == tuple(3 * np.bincount([(value - low) // found.bin_width for value in exact]))
    assert found.mean == pytest.approx(statistics.mean(exact), rel=1e-15, abs=1e-6 * (high - low + 64))
    assert found.std == pytest.approx(statistics.pstdev(exact), rel=1e-4, abs=1e-5)
    assert abs(element(x, worst_index(x)).value) == max(map(abs, exact))
    assert heat_map(x, 1, 100).elements.tolist() == [exact]


def test_large_integers_are_shown_with_every_digit():
    values = [2**62 + 1, -(2**31) - 1, *range(10)]
    x = gl.tensor(values)
    assert f"min {values[1]} " in repr(x) and f"max {values[0]}," in repr(x) and repr(x[0]) == f"tensor({values[0]})"
    assert str(element(x, [1])).startswith("[1] = -2147483649  0xFFFFFFFF7FFFFFFF  1111")
    assert str(values[0]) in str(gl.Inspection(x[:3])).splitlines()[-1]
    pixels = gl.tensor([200, 3], dtype=gl.uint8)
    assert gl.Inspection(pixels, pixels.flip(0)).panes()[2].heat_map.elements.tolist() == [[197, -197]]
    assert repr(pixels[0]) == "tensor(200, dtype=uint8)" and element(pixels, [0]).hex == "0xC8"


@pytest.mark.parametrize("dtype", [gl.float16, gl.bfloat16, gl.bool])
def test_narrow_types(dtype):
    check(gl.tensor(spoiled(37, 41)).to(dtype))


def test_views():
    x = gl.tensor(spoiled(6, 35, 50))
    for view in (x.permute(2, 0, 1), x[1:, ::2, 3:], x[0, :1].expand(9, 50), x[0, 0, 2], x[:, :0]):
        check(view)


@pytest.mark.parametrize(("offset", "scale"), [(1e4, 1), (0, 5e37), (0, 1e-30)])
def test_the_deviation_survives_offsets_and_extremes(offset, scale):
    values = (np.random.default_rng(0).normal(size=100_000) * scale + offset).astype(np.float32)
    assert describe(gl.tensor(values)).std == pytest.approx(values.astype(np.float64).std(), rel=1e-4, abs=0)


def test_a_broadcast_is_counted_without_being_visited():
    found = describe(gl.tensor([1.0, NAN, 3.0]).expand(1 << 20, 1 << 20, 3))
    assert (found.nans, found.mean, found.std) == (1 << 40, 2, 1)


def test_several_at_once():
    tensors = [gl.randn(100), gl.zeros(0), gl.arange(70)]
    assert list(map(str, describe_all(tensors))) == [str(describe(x)) for x in tensors]


def check_heat_map(x, rows, columns):
    found, values = heat_map(x, rows, columns), x.numpy().astype(np.float64)
    assert found.mean.shape[-2] <= rows and found.mean.shape[-1] <= columns
    height, width = found.block
    for *plane, row, column in np.ndindex(found.mean.shape):
        cell = (*plane, row, column)
        block = values[(*plane, slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width))]
        finite = block[np.isfinite(block)]
        counts = found.nans[cell], found.positive_infinities[cell], found.negative_infinities[cell]
        assert counts == (np.isnan(block).sum(), (block == INF).sum(), (block == -INF).sum())
        expected = [finite.min(), finite.max(), finite.mean()] if finite.size else [NAN] * 3
        np.testing.assert_allclose([found.minimum[cell], found.maximum[cell], found.mean[cell]], expected, atol=1e-5)


def test_heat_maps():
    x = gl.tensor(spoiled(3, 45, 70))
    check_heat_map(x, 7, 9)
    check_heat_map(x[0, :5, :8], 100, 100)
    check_heat_map(x.permute(2, 0, 1)[:4].half(), 2, 2)
    assert str(heat_map(gl.tensor([[0, 1, NAN, -INF]]))) == " @NI"
    assert heat_map(gl.zeros(0, 4)).mean.shape == (0, 4)


def test_past_the_binding_limit_on_a_weak_device():
    with weaker_device(binding_bytes=1 << 15, threads=128, shared_bytes=16384, without=["subgroups"]):
        x = gl.tensor(spoiled(150, 201))
        check(x)
        check_heat_map(x, 2, 4)
        assert worst_index(x) == (0, 1)


def test_elements_keep_their_bits():
    payload = gl.tensor(np.array([0, 0xFFC01234, 1], np.uint32).view(np.float32))
    assert [element(payload, [i]).hex for i in (1, 2)] == ["0xFFC01234", "0x00000001"]
    half = element(gl.tensor([[1.0, 2.0, 3.0], [-1.5, 5.0, 6.0]]).half().T, (0, -1))
    assert (half.index, half.value, half.fields) == ((0, 1), -1.5, ("1", "01111", "1000000000"))
    assert element(gl.tensor([False, True]), [1]).value is True
    assert element(gl.tensor([2**24 + 1]), [0]).exact == "16777217"
    with pytest.raises(IndexError, match=r"element: .* \(3,\)"):
        element(payload, [3])

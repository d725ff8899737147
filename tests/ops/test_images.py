"""Resizing, warping and padding against PyTorch, in both memory orders."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
import gpulab.nn.functional as F
from gpulab.ops.images import resampling
from tests.helpers import assert_close, poison_free_memory, weaker_device


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def compare(op, *arrays, channels_last=False, tolerance=2e-5):
    """`op(functional, *tensors)` and its gradients. Returns our result."""
    results = []
    for library in (gl, torch):
        first, *others = inputs = [library.tensor(array, requires_grad=True) for array in arrays]
        first = first.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else first
        out = op(library.nn.functional, first, *others)
        out.backward(library.tensor(normal(*out.shape, seed=1)))
        results.append([out, *(x.grad for x in inputs)])
    for pair in zip(*results, strict=True):
        assert_close(*pair, tolerance)
    return results[0][0]


@st.composite
def resizings(draw):
    mode = draw(st.sampled_from(["nearest", "nearest-exact", "area", "bilinear", "bicubic"]))
    sizes = st.tuples(st.integers(1, 13), st.integers(1, 13))
    factors = st.tuples(*[st.sampled_from([1 / 3, 0.5, 0.7, 1.5, 2.0, 2.3])] * 2)
    options = draw(st.fixed_dictionaries({"size": sizes}) | st.fixed_dictionaries({"scale_factor": factors}))
    if mode.startswith("bi"):
        options |= {"align_corners": draw(st.booleans()), "antialias": draw(st.booleans())}
    return (2, draw(st.sampled_from([3, 4])), *(2 + size for size in draw(sizes))), options | {"mode": mode}


@settings(max_examples=20, derandomize=True, deadline=None)
@given(resizings(), st.booleans())
def test_interpolate(resizing, channels_last):
    shape, options = resizing
    compare(lambda f, x: f.interpolate(x, **options), normal(*shape), channels_last=channels_last)


@pytest.mark.parametrize(
    ("mode", "padding_mode", "align_corners", "rank"),
    [
        ("bilinear", "border", True, 2),
        ("bilinear", "zeros", False, 3),
        ("nearest", "reflection", False, 2),
        ("bicubic", "reflection", True, 2),
    ],
)
def test_grid_sample(mode, padding_mode, align_corners, rank):
    grid = 1.5 * normal(2, *(3, 2, 2)[:rank], rank)
    grid[0, 0], grid[0, 1] = 0, -1  # on a pixel, and on the border
    images = normal(2, 6, *(5, 3, 5)[:rank])
    compare(lambda f, *x: f.grid_sample(*x, mode, padding_mode, align_corners), images, grid, channels_last=rank == 2)


@pytest.mark.parametrize(
    "op",
    [
        lambda f, x: f.interpolate(x, scale_factor=2),
        lambda f, x: f.pad(x, (1, 0, 2, -1)),
        lambda f, x: f.pad(x, (-1, 2, 0, 1), "circular"),
        lambda f, x: f.pixel_shuffle(x, 2),
        lambda f, x: f.pixel_unshuffle(x, 2),
        lambda f, x: f.group_norm(x, 2),
    ],
)
def test_channels_stay_last(op):
    assert compare(op, normal(2, 8, 4, 6), channels_last=True).movedim(1, -1).is_contiguous()


def test_a_nan_reaches_only_the_pixels_that_read_it():
    x = normal(1, 1, 4, 4)
    x[..., 0, 0] = np.nan
    assert F.unfold(x, 3, padding=1).isnan().sum().item() == 4
    assert F.grid_sample(x, np.full((1, 1, 1, 2), 5.0)).item() == 0


def test_group_norm_loses_nothing_to_a_large_offset():
    x = normal(2, 4, 50) + 1000
    assert_close(F.group_norm(x, 2), torch.nn.functional.group_norm(torch.tensor(x).double(), 2), 1e-4)


def test_an_empty_batch():
    compare(lambda f, x: f.unfold(f.interpolate(f.group_norm(x, 2), size=3), 2), normal(0, 4, 5, 5))


def test_bytes_stay_bytes():
    image = np.arange(0, 240, 20, np.uint8).reshape(1, 1, 3, 4)
    out = F.interpolate(image, size=(5, 3))
    assert (
        out.dtype is gl.uint8 and out.tolist() == torch.nn.functional.interpolate(torch.tensor(image), (5, 3)).tolist()
    )


def test_a_captured_step_keeps_its_tables_when_the_cache_forgets_them():
    x, resize = gl.randn(1, 2, 3, 4), gl.capture(lambda x: F.interpolate(x, (7, 5), mode="bilinear"))
    for _ in range(3):
        expected = resize(x).numpy()
    resampling._tables().cache_clear()
    poison_free_memory()
    assert_close(resize(x), expected)


def test_a_batch_larger_than_a_binding():
    with weaker_device(binding_bytes=1 << 13):
        compare(lambda f, x: f.interpolate(x, scale_factor=2), normal(9, 4, 6, 6))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.interpolate(x), "either size or scale_factor"),
        (lambda x: F.interpolate(x, scale_factor=0.1), "must leave a pixel"),
        (lambda x: F.interpolate(x, 3, mode="linear"), r"'linear' needs \[batch, channels\] and 1 more"),
        (lambda x: F.interpolate(x, 3, align_corners=True), "align_corners is for"),
        (lambda x: F.unfold(x, 6), r"no patch that spans \(6, 6\)"),
        (lambda x: F.fold(x[0], 4, 2), r"needs \[batch, channels \* 4, 9\]"),
        (lambda x: F.pixel_shuffle(x, 3), r"channels \* 9"),
        (lambda x: F.grid_sample(x, x), "a grid of"),
        (lambda x: F.group_norm(x, 3), "cannot be split into 3 groups"),
        (lambda x: F.instance_norm(x[..., :1, :1]), "more than one value"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(gl.zeros(2, 4, 5, 5))

"""Flash attention against the plain formula in float64. The op table has the common cases."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
import gpulab.nn.functional as F
from gpulab.ops.attention import tiles
from gpulab.ops.attention.layout import describe_layout
from gpulab.tuning import chooser
from tests.helpers import TOLERANCE, assert_close, poison_free_memory, recorded_steps, weaker_device


def by_formula(q, k, v, attn_mask=None, is_causal=False, enable_gqa=False):
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype is torch.bool else scores + attn_mask
    if is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    return (scores.masked_fill(blind, 0).softmax(-1) * ~blind) @ v


def compare(*shapes, mask=None, dtype=gl.float32, spread=1.0, tolerance=None, backward=True, **options):
    """Returns the output and the gradients, having checked them."""
    rng = np.random.default_rng(0)
    arrays = [(spread * rng.standard_normal(shape)).astype(dtype.numpy) for shape in shapes]
    ours = [gl.tensor(a, requires_grad=backward) for a in arrays]
    theirs = [torch.tensor(a.astype(np.float64), requires_grad=backward) for a in arrays]
    poison_free_memory()
    actual = [F.scaled_dot_product_attention(*ours, None if mask is None else gl.tensor(mask), **options)]
    expected = [by_formula(*theirs, None if mask is None else torch.tensor(mask), **options)]
    if backward:
        g = rng.standard_normal(actual[0].shape).astype(dtype.numpy)
        actual += gl.autograd.grad(actual[0], ours, gl.tensor(g))
        expected += torch.autograd.grad(expected[0], theirs, torch.tensor(g.astype(np.float64)))
    for name, result, reference in zip(("out", "dq", "dk", "dv"), actual, expected, strict=False):
        assert_close(result, reference, tolerance or TOLERANCE[dtype], name)
    return actual


@settings(max_examples=20)
@given(queries=st.integers(2, 90), keys=st.integers(2, 90), group=st.integers(1, 3))
def test_causal_with_any_lengths_and_groups(queries, keys, group):
    compare((2, 2 * group, queries, 8), (2, 2, keys, 8), (2, 2, keys, 8), is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("additive", [False, True])
def test_a_query_that_sees_no_key_gives_zeros_and_finite_gradients(additive):
    mask = np.random.default_rng(1).random((19, 45)) < 0.6
    mask[4], mask[7, :40] = False, False
    out, dq, *_ = compare((2, 2, 19, 8), *[(2, 2, 45, 8)] * 2, mask=np.where(mask, 0, -np.inf) if additive else mask)
    assert not out.numpy()[:, :, 4].any() and not dq.numpy()[:, :, 4].any()


def test_large_scores_do_not_overflow():
    compare(*[(2, 2, 19, 8)] * 3, spread=12.0, tolerance=2e-4, is_causal=True)


@pytest.mark.parametrize("tile", [tiles.THREAD_TILES["few"][1][1], *tiles.THREAD_TILES["general"][1][3:6]], ids=str)
def test_a_gpus_tile_with_rows_that_are_masked_out(tile):
    mask = np.random.default_rng(1).random((101, 75)) < 0.6
    mask[4], mask[90, :64] = False, False
    problems = [tiles.Problem(2, 101, 75, 28, None, True, backward) for backward in (False, True)]
    with (
        chooser.forced({(tiles.ATTENTION, each): tile._replace(stages=1) for each in problems}),
        chooser.questions() as asked,
    ):
        compare((1, 2, 101, 28), *[(1, 1, 75, 28)] * 2, mask=mask, is_causal=True, enable_gqa=True)
    assert [problem for _, problem in asked] == problems


def test_the_widest_head():
    compare((1, 2, 9, 256), (1, 2, 11, 256), (1, 2, 11, 256))


def test_leading_axes_broadcast():
    compare((3, 2, 2, 5, 8), (2, 1, 7, 8), (1, 7, 8), backward=False)


def test_one_query_shares_a_long_row_among_workgroups():
    mask = np.random.default_rng(1).random((2, 1, 1500)) < 0.5
    mask[0, :, :900], mask[1] = False, False
    with recorded_steps() as steps:
        compare((1, 2, 1, 8), (1, 2, 1500, 8), (1, 2, 1500, 8), mask=mask, backward=False)
    assert {"attention_decode", "attention_merge"} <= {step.name for step in steps}


def test_half_precision_runs_on_cooperative_matrices_where_there_are_some():
    with recorded_steps() as steps:
        compare(*[(2, 3, 37, 12)] * 3, dtype=gl.float16, is_causal=True)
    (step,) = (step for step in steps if step.name == "attention")
    assert ("#define COOPERATIVE_MATRIX 1" in step.assembly.source) == bool(gl.device_info().matrix_shape("float16"))


def test_dropout_drops_the_same_weights_in_both_passes():
    q, k = (torch.randn(2, 2, size, 8, dtype=torch.float64, requires_grad=True) for size in (70, 8))
    v, g = torch.eye(8, dtype=torch.float64).repeat(2, 2, 1, 1).requires_grad_(), torch.randn(2, 2, 70, 8)
    ours = [gl.tensor(x, requires_grad=True) for x in (q, k, v)]
    out = F.scaled_dot_product_attention(*ours, dropout_p=0.25)  # v is the identity, so these are the weights
    kept = torch.tensor(out.numpy() != 0)
    assert 0.72 < kept.float().mean() < 0.78 and not kept[0, 0].equal(kept[0, 1])
    expected = ((q @ k.mT * 8**-0.5).softmax(-1) * kept / 0.75) @ v
    assert_close(out, expected)
    gradients = gl.autograd.grad(out, ours, gl.tensor(g)), torch.autograd.grad(expected, (q, k, v), g.double())
    for actual, reference in zip(*gradients, strict=True):
        assert_close(actual, reference)


def test_memory_grows_linearly_with_length():
    def peak(tokens):
        gl.synchronize()
        before = gl.memory_stats()
        gl.reset_peak_memory_stats()
        inputs = [gl.randn(2, 2, tokens, 8, requires_grad=True) for _ in "qkv"]
        out = F.scaled_dot_product_attention(*inputs, is_causal=True)
        assert all(g.isfinite().all() for g in gl.autograd.grad(out, inputs, gl.ones_like(out)))
        return gl.memory_stats().peak - before.live

    short = 256 if gl.device_info().is_software else 2048
    assert 8 < peak(10 * short) / peak(short) < 11


def test_tensors_larger_than_a_binding_are_split():
    with weaker_device(binding_bytes=4096), recorded_steps() as steps:
        q, k = (np.random.default_rng(0).standard_normal(shape) for shape in ((2, 4, 40, 8), (2, 2, 40, 8)))
        out = F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)
        assert_close(out, by_formula(*map(torch.tensor, (q, k, k)), is_causal=True, enable_gqa=True))
    assert sum(step.name == "attention" for step in steps) == 4


@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (3, 0)])
def test_no_tokens(queries, keys):
    q, k = gl.ones(1, 2, queries, 8, requires_grad=True), gl.ones(1, 2, keys, 8, requires_grad=True)
    out = F.scaled_dot_product_attention(q, k, k)
    out.sum().backward()
    assert out.shape == q.shape and not any(x.numpy().any() for x in (out, q.grad, k.grad))


@pytest.mark.parametrize(
    ("q", "k", "options", "message"),
    [
        ((4,), (4,), {}, "needs .*tokens, dim"),
        ((3, 4), (3, 5), {}, "one head size"),
        ((3, 257), (3, 257), {}, "from 1 to 256"),
        ((4, 3, 8), (2, 3, 8), {}, "enable_gqa=True"),
        ((5, 3, 8), (2, 3, 8), {"enable_gqa": True}, "multiple"),
        ((3, 8), (4, 8), {"attn_mask": np.ones((4, 3), bool)}, "does not broadcast"),
        ((3, 8), (4, 8), {"attn_mask": np.ones((3, 4), int)}, "boolean"),
        ((3, 8), (4, 8), {"dropout_p": 2}, "between 0 and 1"),
    ],
)
def test_bad_arguments(q, k, options, message):
    with pytest.raises((ValueError, TypeError), match=f"scaled_dot_product_attention: .*{message}"):
        F.scaled_dot_product_attention(gl.empty(q), gl.empty(k), gl.empty(k), **options)


@pytest.mark.parametrize("shared_bytes", [16 << 10, 32 << 10, 48 << 10])
def test_every_head_size_has_tiles_on_a_small_gpu(shared_bytes):
    info = dataclasses.replace(
        gl.device_info(), kind="discrete", subgroup_size=32, shared_bytes=shared_bytes, threads=128
    )
    for dim in range(1, 257):
        for backward in (False, True):
            problem = tiles.Problem(8, 300, 300, dim, None, False, backward)
            tile = chooser.ranked(tiles.ATTENTION, problem, info)[0]
            assert tiles.padded_width(problem, info) >= dim
            assert tiles.ATTENTION.needs(tile, problem, info).shared_bytes <= shared_bytes


def test_an_irregular_matrix_layout_is_turned_down():
    by_columns = np.hstack([np.arange(64).reshape(8, 8).T, np.full((8, 1), -1)])
    assert describe_layout(by_columns, by_columns, 8)["ROWS_HELD"] == 8
    shuffled = by_columns[[0, 1, 2, 4, 3, 5, 6, 7]]
    assert describe_layout(shuffled, shuffled, 8) is None and describe_layout(by_columns, shuffled, 8) is None

"""The paths of a matmul, and the order of its sums. test_candidates.py has every tile."""

import numpy as np
import pytest
import torch

import gpulab as gl
from gpulab.ops.matmul import precision
from gpulab.ops.matmul.linear import multiply
from gpulab.runtime.compiler import variants
from gpulab.tuning import chooser
from tests.helpers import assert_close, poison_free_memory, questions_of, recorded_steps, weaker_device


@pytest.mark.parametrize("dtype", [gl.float32, gl.float16], ids=repr)
def test_large_products_align_their_operands(dtype, monkeypatch):
    monkeypatch.setattr("gpulab.ops.matmul.linear._WORTH_ALIGNING", 0)
    a, b = gl.randn(257, 14, dtype=dtype)[:, 1:], gl.randn(13, 259, dtype=dtype)
    poison_free_memory()
    with recorded_steps() as steps:
        product = multiply(a, b, gl.float32)
    assert [step.name for step in steps].count("matmul_align") == 2
    assert_close(product, a.numpy().astype(np.float64) @ b.numpy().astype(np.float64))


def test_a_vector_against_the_lines_of_a_large_matrix_is_a_reduction():
    matrix, vector = gl.randn(2, 1031, 1029), gl.randn(1031)
    expected = vector.numpy().astype(np.float64) @ matrix.numpy()
    with recorded_steps() as steps:
        results = vector @ matrix, matrix.transpose(1, 2) @ vector.expand(2, -1).unsqueeze(-1)
    assert {step.shader for step in steps} == {"reduce/columns"}
    assert_close(results[0], expected)
    assert_close(results[1][..., 0], expected)


@pytest.mark.parametrize("dtype", [gl.float32, gl.float16], ids=repr)
def test_a_plan_may_swap_a_products_tile_without_changing_its_bits(dtype, monkeypatch):
    def another(level, cores):
        return [max(each.options[1:], key=lambda variant: variant.grid) for each in level]

    with weaker_device(kind="discrete", cores=1):
        a, b = gl.randn(64, 40, dtype=dtype), gl.randn(40, 64, dtype=dtype)
        with recorded_steps() as chosen:
            expected = multiply(a, b, gl.float32).numpy()
        monkeypatch.setattr(variants, "pick", another)
        with recorded_steps() as swapped:
            products = multiply(a, b, gl.float32), multiply(a, b, gl.float32)
        assert swapped[0].assembly.source != chosen[0].assembly.source
        assert np.array_equal(products[0].numpy(), expected)


@pytest.mark.parametrize("dtype", [gl.float32, gl.float16], ids=repr)
def test_tiles_with_as_many_slices_add_in_the_same_order(dtype):
    is_software, first = gl.device_info().is_software, {}
    with weaker_device(kind="discrete") as info:
        a, b = gl.randn(40, 300, dtype=dtype), gl.randn(300, 24, dtype=dtype)
        (question,) = questions_of(lambda: multiply(a, b, gl.float32))
        tiles = [tile for tile in chooser.ranked(*question, info) if not (is_software and tile.m * tile.n > 2048)]
        for tile in {tile._replace(split_k=1) for tile in tiles}:
            with chooser.forced({question: tile}):
                product = multiply(a, b, gl.float32).numpy()
            assert np.array_equal(product, first.setdefault(tile.slices, product)), tile
    assert len(tiles) > len(first)


def test_sums_of_cooperative_matrices_round_to_the_nearest_even_bfloat16():
    rng = np.random.default_rng(0)
    terms = np.zeros((512, 16), np.float16)
    terms[:, 0] = rng.integers(128, 256, 512)  # bfloat16 has whole numbers here
    terms[:, 1] = rng.choice([0, 0.25, 0.5, 0.5, 0.75], 512)
    terms[:, 2] = rng.choice([0, 0, 2.0**-12, -(2.0**-12)], 512)
    terms[:3, 0] = np.inf, -np.inf, np.nan
    scales = np.tile(np.float16([1, -1, 1 / 64, -512] * 2), (16, 1))
    exact = torch.tensor(terms).float() @ torch.tensor(scales).float()
    product = multiply(gl.tensor(terms), gl.tensor(scales), gl.bfloat16)
    assert np.array_equal(product.float().numpy(), exact.bfloat16().float().numpy(), equal_nan=True)


@pytest.fixture
def high_precision(monkeypatch):
    """lavapipe's cooperative matrices take only float16, whose two parts serve for numbers near one."""
    if not gl.device_info().matrix_shape("bfloat16"):
        monkeypatch.setattr(precision, "PART", gl.float16)
    gl.set_float32_matmul_precision("high")
    yield
    gl.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("special", [1.0, np.inf, -np.inf, np.nan, np.uint32(0x7FFFFFFF).view(np.float32)], ids=str)
def test_two_parts_keep_sixteen_bits_and_hide_nothing(special, high_precision):
    rng = np.random.default_rng(0)
    a, b = rng.random((40, 20_000), np.float32), rng.random((20_000, 24), np.float32)  # all positive: errors add up
    a[3, 77] = special
    ((kernel, problem),) = questions_of(lambda: gl.tensor(a) @ gl.tensor(b))
    tiles = [tile for tile in chooser.ranked(kernel, problem, gl.device_info()) if tile.subgroup]
    assert bool(tiles) == bool(gl.device_info().matrix_shape("float16"))
    with chooser.forced({(kernel, problem): min(tiles, key=lambda tile: tile.split_k)} if tiles else {}):
        product = (gl.tensor(a) @ gl.tensor(b)).numpy()
    assert np.isfinite(product[3]).any() == np.isfinite(special)
    exact = np.delete(a, 3, 0).astype(np.float64) @ b
    assert np.linalg.norm(np.delete(product, 3, 0) - exact) < 5e-5 * np.linalg.norm(exact)


def test_float32_is_exact_unless_asked():
    assert (gl.get_float32_matmul_precision(), gl.get_float32_convolution_precision()) == ("highest", "high")
    ((_, problem),) = questions_of(lambda: gl.ones(64, 64) @ gl.ones(64, 64))
    assert problem.half is None
    with pytest.raises(ValueError, match="expected 'highest', 'high' or 'medium', got 'tf32'"):
        gl.set_float32_convolution_precision("tf32")


@pytest.mark.parametrize("most", [37 * 21 * 45, 37 * 21 * 45 - 1])
def test_only_small_half_products_sum_their_own_rows(most, monkeypatch):
    monkeypatch.setattr("gpulab.ops.matmul.linear._MOST_FOLDED", most)
    a, b, sums = gl.randn(37, 45, dtype=gl.float16), gl.randn(45, 21, dtype=gl.float16), gl.zeros(37)
    gl.runtime.device.renew_captures()
    with recorded_steps() as steps:
        multiply(a, b, gl.float32, row_sums=sums)
    is_apart = most < 37 * 21 * 45 and gl.device_info().matrix_shape("float16") is not None
    assert ("matmul_bias" in [step.name for step in steps]) == is_apart
    assert_close(sums, a.float().numpy().sum(1))

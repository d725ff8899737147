"""Every tile that any device may choose, forced on the device at hand."""

import numpy as np
import pytest

import gpulab as gl
from gpulab.ops import tiles
from gpulab.ops.products import multiply
from gpulab.tensors.tensor import allocate
from tests.helpers import assert_close, poison_free_memory, recorded_steps

INFO = gl.device_info()
HALF = gl.float16 if INFO.matrix_shape("float16") else None
CHOICES = [(tile, gl.float32) for tile in tiles.usable(tiles.REGISTER_TILES | tiles.SOFTWARE_TILES, None, INFO)]
if HALF:
    CHOICES += [
        (tile, HALF)
        for tile in tiles.usable(
            tiles.MATRIX_TILES | (tiles.SOFTWARE_MATRIX_TILES if INFO.is_software else {}), HALF, INFO
        )
    ]


@pytest.mark.parametrize("number", range(len(CHOICES)), ids=[f"{dtype.name}-{tuple(tile)}" for tile, dtype in CHOICES])
def test_tile(number):
    tile, dtype = CHOICES[number]
    # A software device takes seconds to compile a large tile, so there the tiles share out the four layouts.
    for layout in [number % 4] if INFO.is_software else range(4):
        rows, columns, depth = tile.m + 5, 2 * tile.n - 3, 3 * tile.k + 7
        a = gl.randn(rows, depth, dtype=dtype) if layout % 2 else gl.randn(depth, rows, dtype=dtype).T
        b = gl.randn(depth, columns, dtype=dtype) if layout // 2 else gl.randn(columns, depth, dtype=dtype).T
        sums = allocate((rows,), gl.float32)
        with tiles.forced(tile, splits=1 + layout % 2):
            product = multiply(a, b, gl.float32, row_sums=sums)
        exact = a.numpy().astype(np.float64)
        assert_close(product, exact @ b.numpy().astype(np.float64))
        assert_close(sums, exact.sum(1))


@pytest.mark.parametrize("dtype", [gl.float32, gl.float16], ids=repr)
def test_large_products_align_their_operands(dtype, monkeypatch):
    monkeypatch.setattr("gpulab.ops.products._WORTH_ALIGNING", 0)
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

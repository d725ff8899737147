"""Everything on cooperative matrices, in each shape that the device offers, and without knowing their layout."""

import pytest

import gpulab as gl
from gpulab.bench.case import Case, booleans, normal
from gpulab.bench.cases.attention import attention, qkv
from gpulab.bench.cases.delta import rule, rule_inputs
from gpulab.bench.cases.windows import sliding
from gpulab.tuning import chooser
from tests.helpers import recorded_steps, weaker_device
from tests.ops.test_table import check

INFO = gl.device_info()
SHAPES = [each for each in INFO.matrix_shapes if INFO.matrix_shape(each[0]) and {*each[1:]} <= {8, 16}]
CASES = {
    "attention": attention("", qkv(1, 2, 1, 45, 37, 20), is_causal=True, enable_gqa=True),
    "masked": attention("", [*qkv(1, 1, 1, 19, 70, 8, 40), booleans(19, 70, share=0.8)]),
}
if not INFO.is_software:  # lavapipe has one shape, in which the op table runs these
    CASES |= {
        "wide": attention("", qkv(2, 4, 4, 256, 256, 128), is_causal=True),
        "matmul": Case("matmul", lambda lib, a, b: a @ b, [normal(300, 137), normal(137, 203)]),
        "convolution": sliding("conv2d", [(3, 21, 7, 9), (37, 21, 3, 3), (37,)], padding=1),
        "delta": rule("", rule_inputs(1, 2, 75, 40, 27), mode="chunk", chunk_size=16),
    }


@pytest.fixture(scope="module", params=SHAPES, ids=lambda each: "{}-{}x{}x{}".format(*each))
def dtype(request):
    with weaker_device(matrix_shape=request.param[1:], without=["matrix_layout"]):
        yield getattr(gl, request.param[0])


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(dtype, name):
    with recorded_steps() as steps:
        check(CASES[name], dtype)
    assert any("#define MMA_N" in step.assembly.source for step in steps)
    assert not any("#define SCORES_IN_PLACE 1" in step.assembly.source for step in steps)


def test_attention_with_subgroups_that_share_their_rows(dtype):
    with chooser.questions() as asked:
        check(CASES["attention"], dtype)
    ranked = {each: chooser.ranked(*each, gl.device_info()) for each in asked if each[0].name == "attention"}
    with chooser.forced({each: max(tiles, key=lambda tile: tile.n // tile.inner[1]) for each, tiles in ranked.items()}):
        check(CASES["attention"], dtype)
    assert all(any(tile.inner[1] < tile.n for tile in tiles) for tiles in ranked.values())

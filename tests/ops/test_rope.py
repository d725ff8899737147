import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
import gpulab.nn.functional as F
from gpulab.bench.cases.attention import rope_by_formula
from tests.helpers import assert_close


@settings(max_examples=10)
@given(offset=st.integers(1, 2000))
def test_scores_depend_only_on_the_distance(offset):
    q, k = gl.randn(2, 2, 5, 16), gl.randn(2, 2, 5, 16)
    moved, unmoved = (F.rope(q, offset=n).numpy() @ F.rope(k, offset=n).numpy().mT for n in (offset, 0))
    assert_close(moved, unmoved, 2e-4)  # a float32 angle near 2,000 is rounded by 1e-4


def test_offsets_in_a_tensor_change_under_capture():
    x, turn = torch.randn(2, 3, 5, 16), gl.capture(lambda x, offset: F.rope(x, offset=offset))
    for offsets in ([0, 4], [9, 2]):
        expected = torch.cat([rope_by_formula(torch, x[i : i + 1], offset=n) for i, n in enumerate(offsets)])
        assert_close(turn(x.numpy(), np.array(offsets)), expected)
    assert turn.traces == 1


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 3, 4), {}, "batch, heads, tokens, dim"),
        ((1, 2, 3, 5), {}, "must be even"),
        ((1, 2, 3, 4), {"base": 0}, "positive"),
        ((1, 2, 3, 4), {"frequencies": [1.0]}, "do not fit"),
    ],
)
def test_bad_arguments(shape, options, message):
    with pytest.raises(ValueError, match=f"rope: .*{message}"):
        F.rope(gl.empty(shape), **options)

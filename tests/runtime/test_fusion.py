"""What fusion promises to join. That the results agree is checked by the op table and the random graphs."""

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn
from tests.helpers import assert_close, recorded_steps


def names(function, fuse=True):
    with gl.fusion(fuse), recorded_steps() as steps:
        kept = function()
    del kept
    return [step.name for step in steps]


def test_a_chain_is_one_dispatch_unless_fusion_is_off():
    a, b = gl.randn(300, 500), gl.randn(500)

    def chain():
        return gl.where(a > 0, (a * b + 1).tanh(), b.exp()).half()

    assert len(names(chain)) == 1 and len(names(chain, fuse=False)) == 7


def test_bias_activation_residual_and_their_gradients_join_the_products():
    first, second = nn.Linear(9, 12, activation="gelu"), nn.Linear(12, 9)
    x, seed = gl.randn(20, 9, requires_grad=True), gl.randn(20, 9)
    ran = names(lambda: (x + second(first(x))).backward(seed))
    assert sorted(ran) == ["linear"] * 2 + ["linear_grad_input"] * 2 + ["linear_grad_weight"] * 2


def test_neighbours_join_a_norm():
    x, skip = gl.randn(20, 9), gl.randn(20, 9)
    assert names(lambda: F.rms_norm(x + skip, 9).relu() + skip) == ["rms_norm"]


def test_a_value_that_is_held_is_still_stored():
    x = gl.arange(4.0)
    middle = x + 1
    out = middle * 2
    assert (out.tolist(), middle.tolist()) == ([2, 4, 6, 8], [1, 2, 3, 4])


def test_half_precision_rounds_where_the_store_was():
    x = gl.rand(1000)
    with gl.fusion(False):
        expected = x.bfloat16().float() - x
    assert_close(x.bfloat16().float() - x, expected, 0)


def test_work_that_is_thrown_away_still_runs():
    x = gl.randn(9, 9)
    assert names(lambda: (x @ x, None)[1]) == ["matmul"]

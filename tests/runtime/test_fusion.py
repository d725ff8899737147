"""What fusion promises to join. That the results agree is checked by the op table and the random graphs."""

import numpy as np
import pytest
import torch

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


def test_a_norms_gradients_read_a_matmuls_half_result_as_it_is():
    model, x = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 24)), gl.randn(40, 16, requires_grad=True)
    with gl.autocast():
        y = model(x)
    with recorded_steps() as steps:
        y.backward(gl.randn_like(y))
    (product,) = (step for step in steps if step.name == "linear_grad_input")
    assert [binding.view.dtype for binding in product.assembly.bindings if binding.writes] == [y.dtype]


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


ROUNDINGS = {
    "float16": lambda x: x.half().float(),
    "bfloat16": lambda x: x.bfloat16().float(),
    "float16 overflow": lambda x: x.half().isinf(),
    "half and then bfloat16": lambda x: x.half().bfloat16().float(),
    "half arithmetic": lambda x: (x.half() + 1).float(),
    "whole numbers": lambda x: x.int().float(),
    "integers through float32": lambda x: (x.int() + (2**24 + 1)).float().int(),
    "int64 through float32": lambda x: (x.long() + (2**24 + 1)).float().long(),
    "bytes": lambda x: (x.abs().int().byte() * 3).int(),
    "a large number added and taken away": lambda x: (x + 2.0**23) - 2.0**23,
    "a product that overflows": lambda x: (x * 2.0**120) * 2.0**-120,
    "a sum's error": lambda x: ((x + x * x) - x * x) - x,
}


@pytest.mark.parametrize("wrap", [lambda function: function, gl.capture], ids=["plain", "captured"])
@pytest.mark.parametrize("name", ROUNDINGS)
def test_fusion_keeps_a_rounding(name, wrap):
    x = torch.tensor([1.0001, 0.1, -3.14159, 70000.0, -65519.9, 65520.0, 1e-7, 2049.0, 2051.0, 3e-5, 0.0])
    np.testing.assert_array_equal(wrap(ROUNDINGS[name])(gl.tensor(x)).numpy(), ROUNDINGS[name](x).numpy())


def test_the_gradients_of_a_split_are_stored_where_they_belong():
    x = gl.randn(2, 5, 48, requires_grad=True)
    q, k, v = (part.view(2, 5, 2, 8).transpose(1, 2) for part in x.split(16, 2))
    out, g = gl.nn.functional.scaled_dot_product_attention(q, k, v), gl.randn(2, 2, 5, 8)
    with gl.fusion(False):
        (expected,) = gl.autograd.grad(out, x, g, retain_graph=True)
    with recorded_steps() as steps:
        (actual,) = gl.autograd.grad(out, x, g)
    assert "cat" not in [step.name for step in steps]
    assert gl.equal(actual, expected)


def test_the_columns_of_a_cat_share_one_dispatch():
    a, b = gl.randn(5, 8), gl.randn(5, 8)
    with recorded_steps() as steps:
        joined = gl.cat([a.exp(), b, a * b], 1)
    assert len(steps) == 1
    assert all(map(gl.equal, joined.split(8, 1), [a.exp(), b, a * b]))

"""Runs of dispatches that become one, in which a workgroup takes its rows through all of them."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab.bench.case import GPULAB, Library
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler import chains
from tests.helpers import TOLERANCE, assert_close, opened_as_a_gpu, poison_free_memory, recorded_steps

ON_A_CPU = gl.device_info().is_software


@pytest.fixture(scope="module", autouse=True)
def as_a_gpu():
    with opened_as_a_gpu():
        yield


@pytest.fixture(autouse=True)
def whatever_it_costs(monkeypatch):
    monkeypatch.setattr(chains, "microseconds", lambda loads, cores: 10)
    monkeypatch.setattr(chains, "_SHAPES", [(32, 64 if ON_A_CPU else 256)])
    runtime.current().stream.forget_plans()


def chained_ops(run, shapes, dtype=gl.float32):
    """Checks a captured function and its gradients against PyTorch, and gives the ops of each chain."""
    rng = np.random.default_rng(0)
    ours = [gl.tensor(rng.normal(0, shape[-1] ** -0.25, shape), dtype=dtype, requires_grad=True) for shape in shapes]
    theirs = [torch.tensor(x.detach().float().numpy(), dtype=torch.float64, requires_grad=True) for x in ours]

    def with_gradients(lib, *inputs):
        y = run(lib, *inputs)
        return y, *lib.autograd.grad(y.sin().sum(), inputs)

    poison_free_memory()
    with recorded_steps() as steps:
        results = gl.capture(lambda: with_gradients(GPULAB, *ours))()
    for result, expected in zip(results, with_gradients(Library(torch), *theirs), strict=True):
        assert_close(result, expected.detach().numpy(), TOLERANCE[dtype])
    return [sorted([step.name, *step.fused]) for step in steps if step.is_chain]


def mlp(lib, x, first, bias, second, third):
    return lib.F.linear(lib.F.linear(lib.F.linear(x, first, bias).tanh(), second).tanh(), third)


@pytest.mark.parametrize("dtype", [gl.float32, gl.float16], ids=repr)
@pytest.mark.parametrize("rows", [64, 75])
def test_a_narrow_mlp_is_one_dispatch(rows, dtype):
    (ops,) = chained_ops(mlp, [(rows, 24), (72, 24), (72,), (37, 72), (10, 37)], dtype)
    assert (ops.count("linear"), ops.count("linear_grad_input")) == (3, 3)


@pytest.mark.parametrize("dtype", [gl.float32, gl.float16], ids=repr)
def test_a_norm_joins_its_mlp(dtype):
    def block(lib, x, scale, up, down):
        return x + lib.F.linear(lib.F.gelu(lib.F.linear(lib.F.layer_norm(x, (40,), scale), up)), down)

    forward, *_ = chained_ops(block, [(3, 23, 40), (40,), (96, 40), (40, 96)], dtype)
    assert {"layer_norm", "linear", "gelu", "add"} <= set(forward) and forward.count("linear") == 2


def attention(lib, q, k, v):
    mask = lib.ones(q.shape[-2], k.shape[-2]).tril() == 0
    return (q @ k.transpose(-2, -1) * 0.3).masked_fill(mask, -float("inf")).softmax(-1) @ v


@pytest.mark.parametrize("dtype", [gl.float32, gl.float16], ids=repr)
def test_attention_by_hand_is_one_dispatch(dtype):
    (ops,) = chained_ops(attention, [(2, 3, 64, 16), (2, 3, 45, 16), (2, 3, 45, 24)], dtype)
    assert {"softmax", "softmax_grad"} <= set(ops) and ops.count("matmul") == 2


def test_a_block_of_rows_never_spans_two_matrices():
    assert chained_ops(attention, [(3, 40, 16), (3, 40, 16), (3, 40, 16)]) == []


@pytest.mark.parametrize(
    "between",
    [lambda h: h.T, lambda h: h.flip(0), lambda h: h - h.mean(0), lambda h: h[:1].expand(64, 64)],
    ids=["transposed", "flipped", "centred", "first_row"],
)
def test_rows_that_mix_end_a_chain(between):
    found = chained_ops(lambda lib, x, a, b: between((x @ a).tanh()) @ b, [(64, 64)] * 3)
    assert all(ops.count("matmul") < 2 for ops in found)


def test_a_product_with_its_own_result_ends_a_chain():
    found = chained_ops(lambda lib, x, a: (h := x @ a) @ h, [(64, 64)] * 2)
    assert all(ops.count("matmul") < 2 for ops in found)


def test_a_bad_label_in_a_chain_is_reported():
    x, first, second = gl.randn(70, 16), gl.randn(32, 16), gl.randn(5, 32)
    loss = gl.capture(lambda labels: gl.nn.functional.cross_entropy((x @ first.T).relu() @ second.T, labels))
    with recorded_steps() as steps:
        good = loss(gl.arange(70) % 5)
    assert any(step.is_chain and "cross_entropy" in step.fused for step in steps)
    logits = torch.tensor(np.maximum(x.numpy() @ first.numpy().T, 0) @ second.numpy().T)
    assert_close(good, torch.nn.functional.cross_entropy(logits, torch.arange(70) % 5).numpy())
    with pytest.raises(IndexError, match="cross_entropy"):
        loss(gl.arange(70) % 6).item()


LAYERS = {
    "linear": lambda lib, h, w: h @ w[: h.shape[1]],
    "narrow": lambda lib, h, w: h[:, 1:] @ w[: h.shape[1] - 1, :21],
    "gated": lambda lib, h, w: (both := h @ w[: h.shape[1]])[:, :20] * both[:, 20:].sigmoid(),
    "residual": lambda lib, h, w: h + (h @ w[: h.shape[1], : h.shape[1]]).tanh(),
    "softmax": lambda lib, h, w: h.softmax(1) * 5,
    "rms_norm": lambda lib, h, w: lib.F.rms_norm(h, h.shape[1:], eps=1e-3),
    "rolled": lambda lib, h, w: h.roll(1, 0),
}


@settings(max_examples=5)
@given(st.integers(5, 90), st.lists(st.sampled_from(list(LAYERS)), min_size=2, max_size=4))
def test_random_runs_of_layers(rows, names):
    def run(lib, h, w):
        for name in ["linear", *names]:
            h = LAYERS[name](lib, h, w)
        return h

    chained_ops(run, [(rows, 40), (40, 40)])


def test_the_profiler_knows_each_stage_and_its_buffers():
    net, x = gl.nn.Sequential(gl.nn.LayerNorm(24), gl.nn.Linear(24, 40), gl.nn.Linear(40, 8)), gl.randn(64, 24)
    gl.synchronize()
    with gl.no_grad(), gl.profile() as profile:
        gl.capture(net)(x)
    (chain,) = (each for each in profile.dispatches if each.stages)
    assert chain.label == "linear chain"
    assert [(each.name, each.layer) for each in chain.stages] == [("layer_norm", "0"), ("linear", "1"), ("linear", "2")]
    names = [use.name for use in chain.buffers]
    assert names == [f"{part} of {layer}" for layer in "012" for part in ("input", "weight", "bias", "output")]

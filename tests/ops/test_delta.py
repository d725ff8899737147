"""The gated delta rule and its triangular solve, beyond their rows in the op table."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
import gpulab.nn.functional as F
from gpulab.bench.case import draw
from gpulab.bench.cases.delta import rule_inputs, systems, token_by_token, triangular_solve
from gpulab.kernels.reflection import reflect
from gpulab.runtime.spirv.module import Module
from gpulab.runtime.vulkan.pipelines import compile_glsl
from tests.helpers import TOLERANCE, assert_close, poison_free_memory, recorded_steps, weaker_device

NAMES = "o", "state", "dq", "dk", "dv", "dg", "db", "dw", "dstate"
both_modes = pytest.mark.parametrize("mode", ["recurrent", "chunk"])


def problem(tokens=37, keys=10, values=7, batch=2, seed=0, **options):
    """By default the sizes of the op table's row, whose pipelines are then shared."""
    return draw(rule_inputs(batch, 2, tokens, keys, values, **({"group": 2} | options)), seed)


def results(arrays, function, dtype=gl.float32, used=(0, 1)):
    """The outputs, and the gradients that random gradients of the `used` ones give. Without a type, in PyTorch."""
    if dtype is None:
        lib, inputs = torch, [torch.tensor(a.astype(np.float64), requires_grad=True) for a in arrays]
    else:
        lib, inputs = gl, [gl.tensor(a, dtype, requires_grad=True) for a in arrays]
        poison_free_memory()
    outputs, rng = function(*inputs), np.random.default_rng(1)
    seeds = [lib.tensor(rng.integers(-8, 9, tuple(outputs[i].shape)) / 8).to(outputs[i].dtype) for i in used]
    lib.autograd.backward([outputs[i] for i in used], seeds)
    return [*outputs, *(lib.zeros_like(x) if x.grad is None else x.grad for x in inputs)]


def check(arrays, dtype=gl.float32, used=(0, 1), function=F.gated_delta_rule, scale=None, **options):
    arrays = [a.astype(dtype.numpy) for a in arrays]
    expected = results(arrays, lambda *x: token_by_token(torch, *x, scale=scale), None, used)
    actual = results(arrays, lambda *x: function(*x, scale=scale, **({"chunk_size": 16} | options)), dtype, used)
    assert (actual[0].dtype, actual[1].dtype) == (dtype, gl.float32)
    for name, ours, theirs in zip(NAMES, actual, expected, strict=False):
        assert_close(ours, theirs, TOLERANCE[dtype], name)


@both_modes
def test_worked_example(mode):
    rows = (
        [[1, 0], [1, 1]],
        [[0.6, 0.8], [1, 0]],
        [[4], [3]],
        np.log([[1, 1], [0.5, 1]]),
        [[1, 1], [0.5, 1]],
        [[0.5], [1]],
    )
    out, state = F.gated_delta_rule(*(gl.tensor([[each]], gl.float32) for each in rows), scale=1, mode=mode)
    assert_close(out, [[[[1.2], [4.9]]]])
    assert_close(state, [[[[3.3], [1.6]]]])


@both_modes
@settings(max_examples=6)
@given(tokens=st.integers(9, 70), seed=st.integers(0, 99), scale=st.floats(0.1, 2))
def test_any_length(mode, tokens, seed, scale):
    check(problem(tokens, seed=seed), mode=mode, scale=scale)


@both_modes
def test_one_token(mode):
    check(problem(1), mode=mode)


@both_modes
@pytest.mark.parametrize("decays", [[-30], [-1.5], [-30, -0.01, -0.02, 0], [-np.inf, -0.1]], ids=str)
def test_strong_decays(mode, decays):
    """Each gradient is held to its own size, and at -30 that of g is about 1e-13."""
    arrays = problem(101)
    arrays[3] = np.random.default_rng(0).choice(np.float32(decays), arrays[3].shape)
    check(arrays, mode=mode, chunk_size=64)


def test_strong_decays_on_cooperative_matrices():
    arrays = problem(37, 20, 40, batch=1, group=1)
    arrays[3] = np.random.default_rng(0).choice(np.float32([-30, -1.5, -0.01]), arrays[3].shape)
    check(arrays, gl.float16, mode="chunk")


def test_bfloat16_is_rounded_without_bias():
    """Truncating one operand would shrink the output by about 0.3%, which is well within the type's tolerance."""
    inputs = [gl.tensor(a, gl.bfloat16) for a in problem(101)]
    expected = token_by_token(torch, *(torch.tensor(x.float().numpy()).double() for x in inputs))[0].numpy()
    actual = F.gated_delta_rule(*inputs, mode="chunk")[0].float().numpy()
    assert np.vdot(actual, expected) / np.vdot(expected, expected) == pytest.approx(1, abs=1e-3)


@both_modes
def test_a_step_that_cannot_be_undone(mode):
    """With a unit key and b = 1 a step wipes out a direction of the state, so nothing could run it in reverse."""
    arrays = problem()
    arrays[3][:], arrays[4][:] = 0, 1
    check(arrays, mode=mode)


@pytest.mark.parametrize(
    ("mode", "keys", "values"),
    [("recurrent", 256, 100), ("chunk", 130, 256)],
)
def test_wide_heads(mode, keys, values):
    check(problem(19, keys, values, batch=1, group=1)[:6], mode=mode)


@pytest.mark.parametrize("used", [(0,), (1,)])
def test_one_output_unused(used):
    check(problem(), used=used)


@both_modes
def test_two_parts_equal_the_whole(mode):
    def in_two_parts(*inputs, **options):
        first, state = F.gated_delta_rule(*(x[:, :, :21] for x in inputs[:6]), inputs[6], **options)
        second, state = F.gated_delta_rule(*(x[:, :, 21:] for x in inputs[:6]), state, **options)
        return gl.cat([first, second], 2), state

    check(problem(42), function=in_two_parts, mode=mode)


def test_the_recurrent_scan_is_one_dispatch():
    inputs = [gl.tensor(a) for a in problem()]
    with recorded_steps() as steps:
        kept = F.gated_delta_rule(*inputs, mode="recurrent")
    assert len(steps) == 1 and len(kept) == 2


def test_backward_keeps_only_the_states_at_borders():
    inputs = [gl.tensor(a, requires_grad=True) for a in problem(101)]
    out, state = F.gated_delta_rule(*inputs, chunk_size=64)
    own = {x.storage for x in inputs}
    kept = sum(x.nbytes for x in out.grad_fn.saved if x.storage not in own)
    assert kept == 2 * state.nbytes + out.nbytes * 128 // 101


@both_modes
def test_runs_repeat_exactly(mode):
    first, second = (results(problem(), lambda *x: F.gated_delta_rule(*x, mode=mode, chunk_size=16)) for _ in range(2))
    for one, other in zip(first, second, strict=True):
        np.testing.assert_array_equal(one.numpy(), other.numpy())


def test_work_too_large_for_a_binding_is_split():
    arrays = problem(96)
    expected = token_by_token(torch, *(torch.tensor(a).double() for a in arrays))
    with weaker_device(binding_bytes=4096):
        for actual, value in zip(F.gated_delta_rule(*arrays, chunk_size=16), expected, strict=True):
            assert_close(actual, value)


@both_modes
def test_the_widest_keys_fit_the_least_shared_memory(mode):
    arrays = problem(9, 256, 8, batch=1, group=1)
    with weaker_device(shared_bytes=16384, threads=128), recorded_steps() as steps:
        assert_close(F.gated_delta_rule(*arrays, mode=mode)[0], token_by_token(torch, *map(torch.tensor, arrays))[0])
    declared = [reflect(Module(compile_glsl(step.assembly.source))).shared_bytes for step in steps]
    assert 0 < max(declared) <= 16384


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"batch": 0}, {"values": 0}])
def test_empty(sizes):
    inputs = [gl.tensor(a, requires_grad=True) for a in problem(**sizes)]
    out, state = F.gated_delta_rule(*inputs)
    (out.sum() + state.sum()).backward()
    assert out.shape == inputs[2].shape
    assert_close(state, inputs[6])
    assert_close(inputs[6].grad, np.ones(state.shape))
    assert_close(inputs[0].grad, np.zeros(inputs[0].shape))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": (1, 2, 5, 3)}, r"k has shape \(1, 2, 5, 3\), but q has \(1, 2, 5, 4\)"),
        ({"g": (1, 2, 5)}, "g needs four axes"),
        ({"w": (1, 2, 5, 1)}, r"w has shape \(1, 2, 5, 1\), but v has"),
        (dict.fromkeys("vw", (1, 3, 5, 6)), "3 value heads .* no multiple of the 2 key heads"),
        (dict.fromkeys("vw", (1, 2, 4, 6)), "differ in batch or tokens"),
        (dict.fromkeys("qkgb", (1, 2, 5, 257)), "up to 256 channels"),
        ({"initial_state": (1, 2, 6, 4)}, r"initial_state of shape \(1, 2, 4, 6\)"),
        ({"mode": "fast"}, "mode must be"),
        ({"chunk_size": 0}, "chunk_size must be"),
    ],
)
def test_errors(changes, message):
    arguments = dict.fromkeys("qkgb", (1, 2, 5, 4)) | dict.fromkeys("vw", (1, 2, 5, 6)) | changes
    with pytest.raises(ValueError, match=f"gated_delta_rule: .*{message}"):
        F.gated_delta_rule(**{name: gl.empty(x) if isinstance(x, tuple) else x for name, x in arguments.items()})


@pytest.mark.parametrize("size", [1, 19, 64])
def test_substitution_reads_only_the_strictly_lower_triangle(size):
    arrays = draw(systems((2, 2, 3), size, 10, 37))
    expected = results(arrays, lambda *x: triangular_solve(torch, *x), None)
    arrays[0][(..., *np.triu_indices(size))] = np.nan
    for actual, value in zip(results(arrays, F.chunk_substitution), expected, strict=True):
        assert_close(actual, value)


def test_substitution_errors():
    with pytest.raises(ValueError, match=r"chunk_substitution: akk must end in square matrices, got shape \(2, 3\)"):
        F.chunk_substitution(gl.empty(2, 3), gl.empty(2, 3), gl.empty(2, 3))
    with pytest.raises(ValueError, match=r"chunk_substitution: rhs_v \(4, 5\) and akk \(3, 3\)"):
        F.chunk_substitution(gl.empty(3, 3), gl.empty(3, 5), gl.empty(4, 5))

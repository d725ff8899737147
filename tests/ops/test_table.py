"""Every row of the op table against PyTorch in float64: values and gradients, fused, unfused and captured."""

import numpy as np
import pytest
import torch
from torch._decomp import decompositions

import gpulab as gl
from gpulab.bench.case import GPULAB, Library, draw, outputs_of
from gpulab.bench.cases import all_cases
from tests.helpers import TOLERANCE, assert_close, poison_free_memory, weaker_device

CASES = all_cases()
FIRST_ORDER_ONLY = {"gated_delta_rule", "chunk_substitution", "short_convolution"}
# PyTorch has no second derivative of these, so their formulas in its plain ops stand in.
PLAIN_PEERS = {
    "hardsigmoid": lambda lib, x: lib.F.relu6(x + 3) / 6,
    "grid_sample": lambda lib, x, grid: decompositions.grid_sampler_2d(x, grid),
}


def reference(case, dtype):
    """The inputs as `dtype` holds them, a random gradient for each output, and what PyTorch makes of them."""
    arrays = [a.astype(dtype.numpy).astype(np.float64) if a.dtype.kind == "f" else a for a in draw(case.small)]
    wanted = [array.dtype.kind == "f" and not spec.fixed for array, spec in zip(arrays, case.small, strict=True)]
    inputs = [torch.tensor(array, requires_grad=grad) for array, grad in zip(arrays, wanted, strict=True)]
    outputs = outputs_of((case.peer or case.run)(Library(torch), *inputs))
    rng = np.random.default_rng(1)
    seeds = {
        i: rng.standard_normal(tuple(out.shape)).astype(dtype.numpy)
        for i, out in enumerate(outputs)
        if out.requires_grad
    }
    if seeds:
        torch.autograd.backward(
            [outputs[i] for i in seeds], [torch.tensor(s.astype(np.float64)) for s in seeds.values()]
        )
    return arrays, wanted, seeds, outputs, [x.grad for x in inputs]


def check(case, dtype=gl.float32, wrap=lambda function: function, calls=1):
    arrays, wanted, seeds, expected, expected_gradients = reference(case, dtype)
    inputs = [
        gl.tensor(a, dtype if a.dtype.kind == "f" else None, grad) for a, grad in zip(arrays, wanted, strict=True)
    ]
    seeds = {i: gl.tensor(seed) for i, seed in seeds.items()}

    @wrap
    def run(*inputs):
        for x in inputs:
            x.grad = None
        outputs = outputs_of(case.run(GPULAB, *inputs))
        if seeds:
            gl.autograd.backward([outputs[i] for i in seeds], list(seeds.values()))
        return outputs, [x.grad for x in inputs]

    for _ in range(calls):
        poison_free_memory()
        outputs, gradients = run(*inputs)
    for i, (actual, value) in enumerate(zip(outputs, expected, strict=True)):
        assert (
            actual.dtype.is_floating_point
            if value.is_floating_point()
            else f"torch.{actual.dtype.name}" == str(value.dtype)
        )
        assert_close(actual, value, TOLERANCE[dtype] * value.is_floating_point(), f"{case.name}, output {i}")
    for i, (actual, value) in enumerate(zip(gradients, expected_gradients, strict=True)):
        assert (actual is None) == (value is None), f"{case.name}, gradient {i}"
        if value is not None:
            assert actual.dtype is dtype
            assert_close(actual, value, TOLERANCE[dtype], f"{case.name}, gradient {i}")


def every(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@every(CASES)
def test_fused(case):
    check(case)


@every(CASES)
def test_unfused(case):
    with gl.fusion(False):
        check(case)


@every(CASES)
def test_captured(case):
    check(case, wrap=gl.capture, calls=3)


def second_derivatives(lib, run, arrays, wanted, dtype):
    """The gradient, by the inputs and by the seeds, of a random projection of the gradient."""
    rng = np.random.default_rng(2)

    def like(x, **options):
        return lib.tensor(rng.standard_normal(tuple(x.shape)), dtype=dtype, **options)

    inputs = [
        lib.tensor(a, dtype=dtype if a.dtype.kind == "f" else None, requires_grad=grad)
        for a, grad in zip(arrays, wanted, strict=True)
    ]
    outputs = [out for out in outputs_of(run(lib, *inputs)) if out.requires_grad]
    seeds, inputs = [like(out, requires_grad=True) for out in outputs], [x for x in inputs if x.requires_grad]
    first = lib.autograd.grad(outputs, inputs, seeds, create_graph=True, materialize_grads=True)
    projection = sum((g * like(g)).sum() for g in first) + 0 * seeds[0].sum()
    second = lib.autograd.grad(projection, inputs + seeds, materialize_grads=True)
    return [g.clone() for g in (*first, *second)]  # PyTorch's zeros may have no memory until then


@every(CASES)
def test_second_derivative(case):
    arrays, wanted, seeds, *_ = reference(case, gl.float32)
    if not seeds:
        outputs = case.run(GPULAB, *(gl.tensor(a, requires_grad=w) for a, w in zip(arrays, wanted, strict=True)))
        assert not any(out.requires_grad for out in outputs_of(outputs))
        return
    if case.op in FIRST_ORDER_ONLY:
        with pytest.raises(NotImplementedError, match=f"{case.op} at .* has no second derivative"):
            second_derivatives(GPULAB, case.run, arrays, wanted, gl.float32)
        return
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        peer = PLAIN_PEERS.get(case.op, case.peer or case.run)
        expected = second_derivatives(Library(torch), peer, arrays, wanted, torch.float64)
    for i, pair in enumerate(
        zip(second_derivatives(GPULAB, case.run, arrays, wanted, gl.float32), expected, strict=True)
    ):
        assert_close(*pair, TOLERANCE[gl.float32], f"{case.name}, derivative {i}")


@pytest.mark.parametrize("dtype", [gl.float16, gl.bfloat16], ids=repr)
@every([case for case in CASES if case.half])
def test_half(case, dtype):
    check(case, dtype)


class TestMinimalDevice:
    """The least that Vulkan promises. The cases that have half forms include every kind of shader."""

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def minimal(cls):
        without = ["subgroups", "float16", "storage16", "storage8", "timestamps", "cooperative_matrix"]
        with weaker_device(without=without, shared_bytes=16384, threads=128, push_bytes=128):
            yield

    @every([case for case in CASES if case.half])
    def test_float16(self, case):
        check(case, gl.float16)

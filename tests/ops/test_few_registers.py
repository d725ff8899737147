"""The forms that kernels take on a GPU with few registers, as Intel's and Apple's are."""

import pytest

import gpulab as gl
from gpulab.bench.case import Case, normal
from gpulab.bench.cases.attention import attention, qkv
from gpulab.bench.cases.delta import rule, rule_inputs
from tests.helpers import recorded_steps, weaker_device
from tests.ops.test_table import check

CASES = {
    "attention": (gl.float32, attention("", qkv(1, 2, 1, 45, 37, 20), is_causal=True, enable_gqa=True)),
    "wide_attention": (gl.float16, attention("", qkv(1, 1, 1, 19, 21, 96))),  # its two passes differ
    "delta": (gl.float16, rule("", rule_inputs(1, 1, 21, 10, 7), mode="chunk", chunk_size=16)),
    "matmul": (
        gl.float16,
        Case("matmul", lambda lib, a, b: a @ b, [normal(70, 37, fixed=True), normal(37, 90, fixed=True)]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    dtype, case = CASES[name]
    with weaker_device(kind="integrated", cores=1, registers=51), recorded_steps() as steps:
        check(case, dtype)
    assert all("#define FEW_REGISTERS 1" in step.assembly.source for step in steps)

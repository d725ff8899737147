"""Every candidate of every kernel, at whole and ragged sizes, with the code paths of a GPU.

On lavapipe the device is opened as a GPU. Each case runs once to find the problems that it poses, and then again until
every candidate of those has had its turn, always against PyTorch.
"""

import functools

import numpy as np
import pytest

import gpulab as gl
from gpulab.bench.cases.attention import attention, qkv
from gpulab.bench.cases.delta import rule, rule_inputs
from gpulab.bench.cases.recurrent import network
from gpulab.bench.cases.windows import sliding
from gpulab.ops.matmul import gemm, precision
from gpulab.ops.matmul.linear import multiply
from gpulab.runtime.vulkan import pipelines
from gpulab.runtime.vulkan.pipelines import compile_glsl
from gpulab.tensors.tensor import allocate
from gpulab.tuning import chooser
from tests.helpers import TOLERANCE, assert_close, questions_of, recorded_steps, weaker_device
from tests.ops.test_table import check

INFO = gl.device_info()
ROLLED = "[[unroll]]", "[[dont_unroll]]"
HAS_MATRICES = INFO.matrix_shape("float16") is not None
PART = gl.bfloat16 if INFO.matrix_shape("bfloat16") else gl.float16


@pytest.fixture(scope="module", autouse=True)
def as_a_gpu():
    with weaker_device(kind="discrete", cores=132), pytest.MonkeyPatch.context() as patch:
        if INFO.is_software:  # unrolled cooperative matrices take it minutes to compile; the hint changes no result
            patch.setattr(pipelines, "compile_glsl", lambda source: compile_glsl(source.replace(*ROLLED)))
        yield


GEMM_TILES = gemm.THREAD_TILES + (gemm.SUBGROUP_TILES + gemm.NARROW_TILES + gemm.TILES_IN_PARTS) * HAS_MATRICES


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "ragged"])
@pytest.mark.parametrize("number", range(len(GEMM_TILES)), ids=[str(tile) for tile in GEMM_TILES])
def test_gemm(number, whole, monkeypatch):
    tile, info = GEMM_TILES[number], gl.device_info()
    dtype = gl.float16 if tile.subgroup and tile not in gemm.TILES_IN_PARTS else gl.float32
    if tile in gemm.TILES_IN_PARTS:
        monkeypatch.setitem(precision._precisions, "matmul", "high")
        monkeypatch.setattr(precision, "PART", PART)
    # lavapipe takes a second to compile a tile, so there the tiles share out the four layouts.
    for layout in [(number + whole) % 4] if INFO.is_software else range(4):
        m, n, k = (tile.m, 2 * tile.n, 4 * tile.k) if whole else (tile.m + 5, 2 * tile.n - 3, 3 * tile.k + 7)
        a = gl.randn(m, k, dtype=dtype) if layout % 2 else gl.randn(k, m, dtype=dtype).T
        b = gl.randn(k, n, dtype=dtype) if layout // 2 else gl.randn(n, k, dtype=dtype).T
        sums = None if whole else allocate((m,), gl.float32)
        ((kernel, problem),) = questions_of(functools.partial(multiply, a, b, gl.float32, row_sums=sums))
        fitting = tile._replace(split_k=1 + layout % 2)
        while not kernel.needs(fitting, problem, info).fit(info):  # lavapipe has less shared memory than most GPUs
            fitting = fitting._replace(stages=1) if fitting.stages > 1 else fitting._replace(k=fitting.k // 2)
        with chooser.forced({(kernel, problem): fitting}), recorded_steps() as steps:
            product = multiply(a, b, gl.float32, row_sums=sums)
        assert any(f"#define WHOLE_TILES {int(whole)}" in step.assembly.source for step in steps)
        exact = a.numpy().astype(np.float64)
        assert_close(product, exact @ b.numpy().astype(np.float64))
        if sums is not None:
            assert_close(sums, exact.sum(1))


@pytest.mark.parametrize("dtype", [gl.float32, gl.float16], ids=repr)
def test_a_gemm_prefetches_the_operands_of_its_epilogue_but_not_a_bias(dtype):
    a, b, bias, residual = (gl.randn(shape, dtype=dtype) for shape in [(70, 24), (24, 37), 37, (70, 37)])
    with recorded_steps() as steps:
        y = (a @ b + bias).relu() + residual
    (step,) = steps
    body = step.assembly.source.split("float prefetch_c(")[1].split("}")[0]
    assert body.count("float(") == 1
    expected = np.maximum(a.numpy().astype(float) @ b.numpy() + bias.numpy(), 0) + residual.numpy()
    assert_close(y, expected, TOLERANCE[dtype])


def conv(images, weight, **options):
    return sliding("conv2d", [images, weight, weight[:1]], padding=1, **options)


HALF = gl.float16
CASES = {
    "attention-whole": (
        "attention",
        gl.float32,
        attention("", qkv(1, 2, 1, 384, 384, 32), is_causal=True, enable_gqa=True),
    ),
    "attention-ragged": ("attention", gl.float32, attention("", qkv(1, 2, 2, 141, 75, 28))),
    "attention-half-whole": ("attention", HALF, attention("", qkv(1, 1, 1, 256, 256, 32), is_causal=True)),
    "attention-half-ragged": ("attention", HALF, attention("", qkv(1, 2, 1, 141, 75, 28), enable_gqa=True)),
    "winograd-whole": ("winograd", gl.float32, conv((2, 64, 8, 8), (64, 64, 3, 3))),
    "winograd-ragged": ("winograd", gl.float32, conv((3, 21, 7, 9), (37, 21, 3, 3))),
    "winograd-deep": ("winograd", gl.float32, conv((1, 130, 4, 4), (13, 130, 3, 3))),
    "halo-deep": ("halo", HALF, conv((1, 200, 4, 4), (9, 200, 3, 3))),
    "halo-whole": ("halo", HALF, conv((2, 64, 16, 14), (64, 64, 3, 3))),
    "halo-ragged": ("halo", HALF, conv((3, 21, 7, 9), (37, 21, 3, 3))),
    "halo-channels-last": ("halo", HALF, sliding("conv2d", [(3, 13, 7, 9), (15, 13, 3, 3)], padding=1)),
    "halo-in-parts": ("halo", gl.float32, sliding("conv2d", [(3, 21, 7, 9), (28, 21, 3, 3)], padding=1)),
    "methods": ("convolution", gl.float32, conv((2, 13, 6, 6), (13, 13, 3, 3))),
    "recurrence-whole": ("recurrence", gl.float32, network("lstm", "lstm", (8, 3, 4, 64), None)),
    "recurrence-ragged": ("recurrence", gl.float32, network("rnn", "tanh", (3, 3, 7, 53), None)),
    "scan-whole": ("delta_scan", HALF, rule("", rule_inputs(1, 1, 32, 16, 32), mode="chunk", chunk_size=16)),
    "scan-ragged": ("delta_scan", HALF, rule("", rule_inputs(1, 2, 21, 10, 7), mode="chunk", chunk_size=16)),
    "scan-recurrent-whole": ("delta_scan", gl.float32, rule("", rule_inputs(1, 1, 32, 16, 32), mode="recurrent")),
    "scan-recurrent-ragged": ("delta_scan", gl.float32, rule("", rule_inputs(1, 2, 21, 10, 7), mode="recurrent")),
}


@pytest.mark.parametrize("name", [name for name in CASES if HAS_MATRICES or not name.startswith("halo")])
def test_other_kernels(name, monkeypatch):
    wanted, dtype, case = CASES[name]
    if name.endswith("in-parts"):
        monkeypatch.setattr(precision, "PART", PART)
    with chooser.questions() as asked:
        check(case, dtype)
    options = {each: chooser.ranked(*each, gl.device_info()) for each in asked if each[0].name == wanted}
    turns = max(map(len, options.values()))
    assert turns > 1
    for turn in range(1, turns):
        with chooser.forced({each: choices[min(turn, len(choices) - 1)] for each, choices in options.items()}):
            check(case, dtype)


@pytest.mark.parametrize("dim", [52, 64] + [84, 128, 256] * (INFO.shared_bytes >= 48 << 10))
def test_wide_heads_keep_their_own_tokens_in_registers(dim):
    case = attention("", qkv(1, 2, 1, 70, 45, dim, dim - 4), is_causal=True, enable_gqa=True)
    with chooser.questions() as asked:
        check(case)
    picks = {each: [tile for tile in chooser.ranked(*each, gl.device_info()) if tile.options] for each in asked}
    picks = {each: tiles[0] for each, tiles in picks.items() if tiles}
    with chooser.forced(picks), recorded_steps() as steps:
        check(case)
    used = {step.shader for step in steps if "#define OWNED_IN_REGISTERS 1" in step.assembly.source}
    assert used == {"attention/forward", "attention/backward"}


def test_every_kernel_is_here():
    assert {"gemm", *(kernel for kernel, _, _ in CASES.values())} == set(chooser.TUNABLES)

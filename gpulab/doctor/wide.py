"""What `gpulab doctor` checks beyond the self-test: each family of kernels with its gradients, and the runtime."""

from __future__ import annotations

import functools
import operator
import time
from collections.abc import Callable, Iterator

import numpy as np

import gpulab as gl
from gpulab.doctor import formulas
from gpulab.doctor.formulas import expect_close
from gpulab.doctor.quick import Check, expect_equal, whole_numbers
from gpulab.dtypes import DType
from gpulab.nn import functional as F


def _normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(1)
    return [rng.standard_normal(shape) for shape in shapes]


def _matmul(dtype: DType) -> None:
    """Large tiles, split-K and a single row."""
    side = 70 if gl.device_info().is_software else 1000
    for m, n, k in [(side + 3, side, 130), (20, 24, 5000), (1, 130, 77)]:
        expect_close(operator.matmul, operator.matmul, _normal((m, k), (k, n)), dtype)


def _attention(dtype: DType) -> None:
    for queries, keys, causal in [(150, 150, True), (1, 1300, False)]:
        inputs = _normal((1, 2, queries, 40), *[(1, 2, keys, 40)] * 2)
        op = functools.partial(F.scaled_dot_product_attention, is_causal=causal)
        expect_close(op, functools.partial(formulas.attention, causal=causal), inputs, dtype)


def _convolution(dtype: DType) -> None:
    for stride in (1, 2):
        op, formula = functools.partial(F.conv2d, padding=1), formulas.convolution
        inputs = _normal((3, 24, 9, 10), (40, 24, 3, 3))
        expect_close(functools.partial(op, stride=stride), functools.partial(formula, stride=stride), inputs, dtype)


def _delta_rule(dtype: DType) -> None:
    q, k, v, *gates = _normal(*[(1, 1, 50, size) for size in (32, 32, 24, 32, 32, 24)])
    g, b, w = (1 / (1 + np.exp(gate)) for gate in gates)
    inputs = [q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, -g / 4, b, w]
    mode = "recurrent" if dtype is gl.float32 else "chunk"
    rule = functools.partial(F.gated_delta_rule, mode=mode)
    expect_close(lambda *x: rule(*x)[0], formulas.delta_rule, inputs, dtype)


def _rows() -> None:
    for shape in [(33, 50), (3, 5000)]:
        expect_close(lambda x: x.softmax(-1), formulas.softmax, _normal(shape), gl.float32)
    standardised = formulas.standardised
    expect_close(lambda x: F.layer_norm(x, (300,)), lambda x: standardised(x, (1,)), _normal((9, 300)), gl.float32)
    expect_close(gl.nn.BatchNorm2d(6), lambda x: standardised(x, (0, 2, 3)), _normal((4, 6, 5, 7)), gl.float32)


def _recurrence() -> None:
    layer = gl.nn.LSTM(10, 96, bias=False)
    weights = [parameter.numpy().astype(np.float64) for parameter in layer.parameters()]
    expect_close(lambda x: layer(x)[0], lambda x: formulas.lstm(x, *weights), _normal((12, 5, 10)), gl.float32)


def _indexing() -> None:
    values, picks = whole_numbers(3, 5000, most=1000), np.random.default_rng(0).integers(30, size=200)
    expect_equal(sort=(gl.tensor(values).sort()[0], np.sort(values)))
    expect_close(lambda x: F.embedding(gl.tensor(picks), x), lambda x: x[picks], _normal((30, 20)), gl.float32)


def _narrow_stores(dtype: DType) -> None:
    """Neighbouring threads write parts of one word, and must leave the rest of it alone."""
    values = np.abs(whole_numbers(7, 33, most=50))
    x = gl.tensor(values, dtype)
    x[:, 1::2] = 77
    values[:, 1::2] = 77
    expect_equal(assignment=(x, values))


def _integers() -> None:
    a, b = np.random.default_rng(0).integers(-(1 << 62), 1 << 62, (2, 50))
    x, y = gl.tensor(a), gl.tensor(b)
    results = {"sum": (x + y, a + b), "difference": (x - y, a - b), "product": (x * y, a * b)}
    expect_equal(**{name: (ours == gl.tensor(exact), np.ones(50)) for name, (ours, exact) in results.items()})


def _long_dispatch() -> None:
    """It claims so much work that it runs in pieces."""
    body = "void main() { y[gl_WorkGroupID.x] = int(gl_WorkGroupID.x + gl_NumWorkGroups.x); }"
    header = f"layout(local_size_x = 1) in;\noutput int y[count];\ngroups count;\nflops {10**12} * count;\n"
    count = 3 * gl.device_info().cores + 1
    kernel = gl.Kernel(header + body)
    expect_equal(numbering=(gl.stack([kernel(count=count) for _ in range(2)]), [count + np.arange(count)] * 2))


def _timestamps() -> None:
    if "timestamps" not in gl.device_info().features:
        return
    x, started = gl.ones(256, 256), time.perf_counter()
    with gl.profile() as profile:
        ((x @ x).softmax(-1) @ x).numpy()
    times = [each.gpu_us or 0 for each in profile.dispatches if each.name == "matmul"]
    if not (min(times) > 0 and sum(times) < 1e6 * (time.perf_counter() - started)):
        raise AssertionError(f"two matmuls are said to take {times} microseconds")


def _training() -> None:
    """A captured step in mixed precision."""
    gl.manual_seed(0)
    model = gl.nn.Sequential(gl.nn.Linear(16, 64), gl.nn.GELU(), gl.nn.Linear(64, 4))
    (inputs,), optimizer = _normal((128, 16)), gl.optim.AdamW(model.parameters(), 0.02)

    @gl.capture
    def step(x: gl.Tensor, y: gl.Tensor) -> gl.Tensor:
        optimizer.zero_grad()
        with gl.autocast():
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    batch = gl.tensor(inputs), gl.tensor(inputs[:, :4].argmax(1))
    losses = [step(*batch).item() for _ in range(60)]
    if not losses[-1] < 0.1 * losses[0]:
        raise AssertionError(f"the loss went from {losses[0]:.3g} to {losses[-1]:.3g}")


def _in_each_type(name: str, run: Callable[[DType], None], *for_matrices: str) -> Iterator[Check]:
    yield Check(f"{name}, float32", functools.partial(run, gl.float32), ("subgroups",))
    for dtype, own in [(gl.float16, "cooperative_matrix"), (gl.bfloat16, "bfloat16")]:
        yield Check(f"{name}, {dtype.name}", functools.partial(run, dtype), (*for_matrices, own, "subgroups"))


WIDE = [
    Check("8-bit stores", functools.partial(_narrow_stores, gl.uint8), ("storage8",)),
    Check("16-bit stores", functools.partial(_narrow_stores, gl.float16), ("storage16",)),
    Check("64-bit integers", _integers, ("carries",)),
    Check("softmax and norms", _rows, ("subgroups",)),
    Check("sorting and indexing", _indexing, ("subgroups",)),
    *_in_each_type("matmul", _matmul),
    *_in_each_type("convolution", _convolution),
    *_in_each_type("attention", _attention, "matrix_layout"),
    *_in_each_type("delta rule", _delta_rule, "cooperative_matrix2"),
    Check("LSTM", _recurrence, ("subgroups",)),
    Check("a dispatch in pieces", _long_dispatch),
    Check("timestamps", _timestamps, ("inner_timestamps", "timestamps")),
    Check("training", _training, ("bfloat16", "cooperative_matrix", "subgroups")),
]

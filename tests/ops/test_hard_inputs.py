"""Values, indices and shapes that GPU libraries are known to get wrong. PyTorch says what is right."""

import math

import numpy as np
import pytest
import torch

import gpulab as gl
import gpulab.nn.functional as F
from gpulab.bench.case import GPULAB, Library, outputs_of
from tests.helpers import assert_close, values

INF, NAN = math.inf, math.nan
EXTREMES = np.array(
    [-1e30, -1e4, -100, -45, -13, -1, -1e-4, 0, 1e-4, 1, 1.0001, 21, 45, 100, 1e4, 1e30, NAN], np.float32
)


def both(function, *arrays, dtype=torch.float64):
    """Our outputs and gradients beside PyTorch's."""
    results = []
    for lib in (GPULAB, Library(torch)):
        floats = [np.asarray(array).dtype.kind == "f" for array in arrays]
        kind = gl.float32 if lib is GPULAB else dtype
        inputs = [
            lib.tensor(a, dtype=kind, requires_grad=True) if f else lib.tensor(a)
            for a, f in zip(arrays, floats, strict=True)
        ]
        outputs = outputs_of(function(lib, *inputs))
        if outputs[0].requires_grad:
            outputs[0].sum().backward()
        results.append([*outputs, *(x.grad for x in inputs if x.grad is not None)])
    return list(zip(*results, strict=True))


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "sigmoid", "tanh", "gelu", "silu", "softplus"])
def test_activations_at_extremes(name):
    for ours, theirs in both(lambda lib, x: getattr(lib.F, name)(x), EXTREMES):
        np.testing.assert_allclose(values(ours), values(theirs), rtol=2e-5, atol=1e-7)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "reciprocal", "erf", "abs", "tanh"])
def test_functions_outside_glsls_domain(name):
    x = np.append(EXTREMES, np.float32([INF, -INF]))
    expected = getattr(torch, name)(torch.tensor(x))
    np.testing.assert_allclose(getattr(gl, name)(gl.tensor(x)).numpy(), expected, rtol=2e-5, atol=1e-37)


def test_sine_and_cosine_far_from_zero():
    x = np.float32([-3e4, -1000.5, 1e-5, 3.14159, 100, 12345.678, 1e5, 1e7, 3e9, -1e20, 3e38, INF])
    with np.errstate(invalid="ignore"):
        for name in ("sin", "cos"):
            np.testing.assert_allclose(
                getattr(gl, name)(gl.tensor(x)).numpy(), getattr(np, name)(x.astype(float)), atol=1e-6
            )


def test_powers_and_remainders():
    base = np.float32([-2, -1, -0.5, 0, 0.5, 1, 2, INF, -INF, NAN])[:, None]
    exponent = np.float32([-3, -0.5, 0, 0.5, 2, 3, 21, INF, NAN])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose((gl.tensor(base) ** gl.tensor(exponent)).numpy(), base**exponent, rtol=1e-5)
    assert (gl.tensor(-2.0) ** 3).item() == -8
    a, b = np.float32([7, -7, 1e10, 0.3, 6, 1e30, -5, 5])[:, None], np.float32([3, -3, 0.1, 7, INF])
    np.testing.assert_allclose((gl.tensor(a) % gl.tensor(b)).numpy(), a % b, rtol=1e-6)


def test_nan_passes_through():
    x = gl.tensor([[1, NAN, 3], [4, 5, 6.0]])
    for result in (x.amax(1), x.amin(1), x.T.amax(0), x.softmax(1)[:, 0], x.logsumexp(1), x.max(1).values):
        assert np.isnan(result.numpy()).tolist() == [True, False]
    for result in (gl.maximum(x, 2), gl.minimum(2, x), x.clamp(0, 2), x.relu(), x.half()):
        assert np.isnan(result.numpy()).sum() == 1
    assert x.argmax(1).tolist() == [1, 2] and x.topk(1).indices.tolist() == [[1], [2]]


LOGITS = np.float32([[1e30, 0, -1e30], [-INF, 1, 2], [1e4, 1e4 + 1, -INF], [-3e38, -3e38, -3e38]])


@pytest.mark.parametrize(
    "function",
    [
        lambda lib, x: lib.softmax(x, 1) * lib.arange(3),
        lambda lib, x: lib.softmax(x.T, 0) * lib.arange(3)[:, None],
        lambda lib, x: lib.log_softmax(x, 1)[:, 1].clamp(min=-9),
        lambda lib, x: lib.F.cross_entropy(x, lib.tensor([0, 1, 0, 2]), reduction="none"),
    ],
)
def test_huge_and_infinite_logits(function):
    for ours, theirs in both(function, LOGITS):
        assert_close(ours, theirs)


def test_all_labels_ignored_gives_no_gradient():
    (loss, expected), (gradient, _) = both(lambda lib, *x: lib.F.cross_entropy(*x), np.ones((2, 3)), [-100, -100])
    assert_close(loss, expected)
    assert not gradient.numpy().any()


def test_a_large_offset_costs_no_accuracy():
    x = (1e4 + np.random.default_rng(0).standard_normal((3, 1000))).astype(np.float32)
    for function in (lambda lib, x: lib.F.layer_norm(x, (1000,)), lambda lib, x: x.var(1)):
        assert_close(*both(function, x)[0], 1e-5)


def test_a_sum_of_a_hundred_million_values():
    assert gl.full((1,), 0.1).expand(10**8).sum().item() == pytest.approx(1e7, rel=1e-5)
    assert gl.ones(10**8, dtype=gl.bool).sum().item() == 10**8


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("embedding", lambda x, i: F.embedding(i, x)),
        ("gather", lambda x, i: x.gather(0, i[:, None])),
        ("scatter", lambda x, i: x.scatter(0, i[:, None], 1.0)),
        ("scatter_add", lambda x, i: x.scatter_add(0, i[:, None], x)),
        ("index_select", lambda x, i: x.index_select(0, i)),
        ("index", lambda x, i: x[i]),
        ("one_hot", lambda x, i: F.one_hot(i, 3)),
        ("cross_entropy", lambda x, i: F.cross_entropy(x[:2], i)),
    ],
)
@pytest.mark.parametrize("bad", [3, -4, 2**31 - 1])
def test_an_index_out_of_range_raises_at_the_next_read(op, function, bad):
    x = gl.ones(3, 3)
    with pytest.raises(IndexError, match=f"^{op}: index {bad} is out of range for size 3"):
        function(x, gl.tensor([0, bad])).numpy()
    assert x.sum().item() == 9


EVERY_SHAPE = {
    "arithmetic": lambda lib, x: lib.F.gelu(x * x + 1),
    "sum": lambda lib, x: (x.sum(), x.sum(0), x.mean(-1), x.logsumexp(0), (x > 0).any(), (x > 0).all()),
    "softmax": lambda lib, x: (lib.softmax(x, -1) * x, lib.log_softmax(x, 0)),
    "cumsum": lambda lib, x: x.cumsum(0),
    "shapes": lambda lib, x: lib.stack([x, x], -1).flatten().unsqueeze(0),
}
WITH_AXES = {
    "matmuls": lambda lib, x: (x @ x.T, x.T @ x),
    "linear": lambda lib, x: lib.F.linear(x, x, x.sum(1)),
    "norm": lambda lib, x: lib.F.layer_norm(x, x.shape[1:]),
    "sort": lambda lib, x: (*x.sort(), x.flip(0), lib.cat([x, x]), x.tril(), lib.F.pad(x, (1, 1))),
    "embedding": lambda lib, x: lib.F.embedding(lib.arange(0), x),
}


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0)], ids=str)
def test_empty_and_zero_dimensional_tensors(shape):
    for name, function in (EVERY_SHAPE | (WITH_AXES if shape else {})).items():
        for ours, theirs in both(function, np.full(shape, 0.5)):
            assert_close(ours, theirs, what=name)


def test_in_place_ops_on_overlapping_views():
    x, expected = gl.arange(4096.0).reshape(64, 64), np.arange(4096.0).reshape(64, 64)
    for each in (x, expected):
        each[1:] += each[:-1]
        each[:, :-1] = each[:, 1:]
        each -= each.T
        each += each[3]
        each[...] = each.T
    assert_close(x, expected, 0)
    with pytest.raises(ValueError, match="expanded"):
        x[0].expand(2, 64).add_(1)


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        (r"add: the shapes \(2, 3\) and \(2,\)", lambda x: x + x[:, 0]),
        (r"matmul: .*\(2, 3\) and \(2, 3\)", lambda x: x @ x),
        (r"matmul: needs floating-point", lambda x: x.int() @ x.T),
        (r"sum: there is no axis 2 in shape \(2, 3\)", lambda x: x.sum(2)),
        (r"reshape: .*\(2, 3\) into \(4, -1\)", lambda x: x.reshape(4, -1)),
        (r"cat: the shapes", lambda x: gl.cat([x, x.T])),
        (r"amax: .* empty", lambda x: x[:0].amax(0)),
        (r"index: 2 is out of range for axis 0", lambda x: x[2]),
        (r"mse_loss: .*\(2, 1\).*\(2,\)", lambda x: F.mse_loss(x[:, :1], x[:, 0])),
        (r"cross_entropy: .* integer labels of shape \(2,\)", lambda x: F.cross_entropy(x, x[:, 0])),
        (r"embedding: indices must be integers", lambda x: F.embedding(x, x)),
        (r"layer_norm: .*\(2, 3\)", lambda x: F.layer_norm(x, 2)),
        (r"topk: cannot take 4", lambda x: x.topk(4)),
        (r"div_: .* cannot be stored", lambda x: x.int().div_(2)),
    ],
)
def test_mistakes_name_the_op_and_the_shapes(message, mistake):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        mistake(gl.ones(2, 3))

"""Ops in plain NumPy, and a comparison with them that needs no formula for a gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import gpulab as gl
from gpulab.dtypes import DType

_TOLERANCE = {gl.float32: 2e-4, gl.float16: 1e-2, gl.bfloat16: 6e-2}  # of the largest value, or of a gradient's norm
_STEP = 1e-6


def expect_close(
    op: Callable[..., gl.Tensor], formula: Callable[..., np.ndarray], inputs: Sequence[np.ndarray], dtype: DType
) -> None:
    """Compares the values, and each gradient along random directions with the formula's central differences."""
    rng, tolerance = np.random.default_rng(0), _TOLERANCE[dtype]
    arrays = [array.astype(dtype.numpy).astype(np.float64) for array in inputs]
    tensors = [gl.tensor(array, dtype, requires_grad=True) for array in arrays]
    result, expected = op(*tensors), formula(*arrays)
    weights = rng.standard_normal(expected.shape).astype(result.dtype.numpy)
    gradients = gl.autograd.grad(result, tensors, gl.tensor(weights))
    errors = {"the result": np.abs(result.numpy().astype(np.float64) - expected).max() / np.abs(expected).max()}
    for i, gradient in enumerate(each.numpy().astype(np.float64) for each in gradients):
        misses = []
        for direction in rng.standard_normal((3, *gradient.shape)):
            above, below = (formula(*arrays[:i], arrays[i] + s * direction, *arrays[i + 1 :]) for s in (_STEP, -_STEP))
            slope = ((above - below) * weights.astype(np.float64)).sum() / (2 * _STEP)
            misses.append(abs((gradient * direction).sum() - slope))
        errors[f"gradient {i}"] = np.max(misses) / (np.linalg.norm(gradient) + _STEP)
    for name, error in errors.items():
        if not error <= tolerance:
            raise AssertionError(f"{name} is off by {error:.1e}, where {tolerance:.0e} is allowed")


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def standardised(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool) -> np.ndarray:
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    return softmax(np.where(np.tril(np.ones_like(scores)) + (not causal) > 0, scores, -np.inf)) @ v


def convolution(images: np.ndarray, filters: np.ndarray, stride: int) -> np.ndarray:
    """With a padding of one."""
    padded = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)])
    patches = sliding_window_view(padded, filters.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    return np.einsum("nchwyx,fcyx->nfhw", patches, filters, optimize=True)


def lstm(x: np.ndarray, input_weights: np.ndarray, hidden_weights: np.ndarray) -> np.ndarray:
    hidden = cell = np.zeros((x.shape[1], hidden_weights.shape[1]))
    outputs = []
    for given in x:
        sums = given @ input_weights.T + hidden @ hidden_weights.T
        admit, keep, _, show = np.split(1 / (1 + np.exp(-sums)), 4, 1)
        cell = keep * cell + admit * np.tanh(np.split(sums, 4, 1)[2])
        outputs.append(hidden := show * np.tanh(cell))
    return np.stack(outputs)


def delta_rule(*inputs: np.ndarray) -> np.ndarray:
    """For one head: q, k, v, g, b and w, each [1, 1, tokens, channels]."""
    state, outputs = np.zeros((inputs[0].shape[3], inputs[2].shape[3])), []
    for q, k, v, g, b, w in zip(*(x[0, 0] for x in inputs), strict=True):
        state = np.exp(g)[:, None] * state
        state = state + np.outer(k, w * v - (b * k) @ state)
        outputs.append(q @ state / np.sqrt(len(q)))
    return np.stack(outputs)[None, None]

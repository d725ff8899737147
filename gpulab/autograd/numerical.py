"""`gradcheck`: backward against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.autograd.engine import grad
from gpulab.graph import autocast, enable_grad, no_grad
from gpulab.ops.creation import tensor
from gpulab.tensors.tensor import Tensor

_DIRECTIONS = 3
_ROUNDING = 4 * float(np.finfo(np.float32).eps)  # how far off, relatively, an output may be by rounding alone


class GradcheckError(RuntimeError):
    """Backward does not give the derivative of forward."""


def gradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 2e-3,
    atol: float = 1e-4,
    rtol: float = 5e-3,
    nondet_tol: float = 0.0,
    samples: int = 128,
    raise_exception: bool = True,
) -> bool:
    """Whether the gradients of `func(*inputs)` agree with finite differences, for inputs that require gradients.

    Each element of an input, or `samples` of them at random, is moved both ways by `eps` (times its size, above 1).
    The outputs are weighted at random, since a plain sum hides errors. The device has no float64, so the steps are
    longer than PyTorch's and the tolerance grows by what float32 rounding can add. At a kink, any slope between the
    two sides passes. Raises GradcheckError with the worst element, unless `raise_exception` is False.
    """
    arguments: list[Any] = list(inputs) if isinstance(inputs, (tuple, list)) else [inputs]
    varied = [i for i, x in enumerate(arguments) if isinstance(x, Tensor) and x.requires_grad]
    if not varied:
        raise ValueError("gradcheck: no input requires gradients")
    for i in varied:
        if arguments[i].dtype is not dtypes.float32:
            raise TypeError(f"gradcheck: input {i} is {arguments[i].dtype}, too coarse for differences; use float32")
    values = {i: arguments[i].detach().numpy() for i in varied}
    random = np.random.default_rng(0)

    def run(replaced: dict[int, Tensor]) -> list[Tensor]:
        with autocast(False):
            result = func(*(replaced.get(i, x) for i, x in enumerate(arguments)))
        results = result if isinstance(result, (tuple, list)) else [result]
        return [y for y in results if isinstance(y, Tensor) and y.dtype.is_floating_point]

    with enable_grad():
        leaves = [arguments[i] for i in varied]
        outputs = run({})
    tracked = [i for i, y in enumerate(outputs) if y.requires_grad]
    problem = None if tracked else "no output has a gradient"
    if tracked:
        outputs = [outputs[i] for i in tracked]
        weights = [[random.standard_normal(y.shape).astype(np.float32) for y in outputs] for _ in range(_DIRECTIONS)]
        analytic = [_backward(outputs, leaves, each) for each in [*weights, weights[0]]]
        matrix = np.stack([_joined(each) for each in weights])
        centre = _joined([y.detach().numpy() for y in outputs])

        def moved(i: int, element: int, step: float) -> tuple[np.ndarray, np.ndarray]:
            """The slopes on one side, and how much of them may be rounding."""
            array = values[i].copy()
            array.flat[element] += step * max(1.0, abs(array.flat[element]))
            step = float(array.flat[element]) - float(values[i].flat[element])
            with no_grad():
                results = run({j: tensor(array) for j in varied if arguments[j] is arguments[i]})
            change = _joined([results[j].numpy() for j in tracked]) - centre
            noise = _ROUNDING * np.linalg.norm(matrix * (np.abs(centre) * (change != 0)), axis=1)
            # An output that did not move at all may have been held back by rounding too.
            noise = np.maximum(noise, _ROUNDING * np.abs(centre).mean()) if centre.size else noise
            return matrix @ change / step, noise / abs(step)

        for position, i in enumerate(varied):
            claimed = np.stack([each[position].reshape(-1) for each in analytic])
            if not np.allclose(claimed[0], claimed[-1], rtol=0, atol=nondet_tol, equal_nan=True):
                problem = f"the gradient of input {i} changes from one backward pass to the next"
                break
            elements = np.sort(random.permutation(values[i].size)[:samples])
            if not elements.size:
                continue
            # Axes: element, side, slope or noise, direction.
            sides = np.array([[moved(i, element, step) for step in (eps, -eps)] for element in elements])
            if problem := _disagreement(i, values[i], elements, claimed[:-1, elements].T, sides, atol, rtol):
                break
    if problem and raise_exception:
        raise GradcheckError(f"gradcheck: {problem}")
    return problem is None


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.astype(np.float64).reshape(-1) for array in arrays])


def _backward(outputs: list[Tensor], leaves: list[Tensor], weights: list[np.ndarray]) -> list[np.ndarray]:
    seeds = [tensor(each, y.dtype) for each, y in zip(weights, outputs, strict=True)]
    found = grad(outputs, leaves, seeds, retain_graph=True, allow_unused=True)
    return [np.zeros(x.shape) if g is None else g.numpy() for x, g in zip(leaves, found, strict=True)]


def _disagreement(
    position: int, x: np.ndarray, elements: np.ndarray, claimed: np.ndarray, sides: np.ndarray, atol: float, rtol: float
) -> str | None:
    slopes, noise = sides[:, :, 0], sides[:, :, 1].max(axis=1)
    central = slopes.mean(axis=1)
    outside = np.maximum(slopes.min(axis=1) - claimed, claimed - slopes.max(axis=1))
    excess = np.nan_to_num(outside - (atol + rtol * np.abs(central) + noise), nan=np.inf)
    wrong = (excess > 0).any(axis=1)
    if not wrong.any():
        return None
    worst = np.unravel_index(excess.argmax(), excess.shape)
    index = tuple(map(int, np.unravel_index(elements[worst[0]], x.shape)))
    text = (
        f"the gradient of input {position} is wrong at {wrong.sum()} of the {len(elements)} elements tried. "
        f"At {list(index)}, where the input is {x[index]:.4g}, backward gives {claimed[worst]:.4g} "
        f"and finite differences give {central[worst]:.4g}."
    )
    if np.isfinite(claimed).all() and np.isfinite(central).all() and central.any():
        factor = (claimed * central).sum() / (central * central).sum()
        if not claimed.any():
            text += " Backward gives zero everywhere."
        elif claimed.size > _DIRECTIONS and np.abs(claimed - factor * central).max() < 0.01 * np.abs(claimed).max():
            text += f" Everywhere backward gives {factor:.3g} times the right value."
    return text

"""`gradcheck`: backward against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpulab import dtypes
from gpulab.autograd.differences import Differences, Slope, joined, typical
from gpulab.autograd.engine import grad
from gpulab.graph import autocast, enable_grad
from gpulab.ops.creation import tensor
from gpulab.tensors.tensor import Tensor

_WEIGHTINGS = 3
_PILOTS = 3  # elements that the length of the step is fitted to
_BLURRED = 0.5  # bounds this far apart, as a share of the slope, prove nothing
_NEGLIGIBLE = 1e-3  # of a typical slope


class GradcheckError(RuntimeError):
    """Backward does not give the derivative of forward."""


class Comparison(NamedTuple):
    """Of one input's gradient. If it is neither `wrong` nor `unknown`, it is right; each of those says why."""

    wrong: str = ""
    unknown: str = ""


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

    Each element of an input is moved both ways by about `eps` (times its size, above 1). In an input of more than
    `samples` elements, all are moved together to search for a wrong one, and that many are then tried alone.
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
    for i in varied:

        def run(x: Tensor, replaced: Tensor = arguments[i]) -> Any:
            return func(*(x if each is replaced else each for each in arguments))

        found = compare_gradient(run, arguments[i], f"input {i}", samples, eps, atol, rtol, nondet_tol)
        if problem := found.wrong or found.unknown:
            if raise_exception:
                raise GradcheckError(f"gradcheck: {problem}")
            return False
    return True


@np.errstate(all="ignore")
def compare_gradient(
    func: Callable[[Tensor], Any],
    x: Tensor,
    name: str,
    samples: int,
    eps: float = 2e-3,
    atol: float | None = None,
    rtol: float = 5e-3,
    nondet_tol: float = 0.0,
) -> Comparison:
    """`gradcheck` for one input, of any floating type. Without `atol`, that is a small share of a typical slope."""

    def run(x: Tensor) -> list[Tensor]:
        with autocast(False):
            result = func(x)
        results = result if isinstance(result, (tuple, list)) else [result]
        return [y for y in results if isinstance(y, Tensor) and y.dtype.is_floating_point]

    with enable_grad():
        results = run(x)
    tracked = [i for i, y in enumerate(results) if y.requires_grad]
    if not tracked:
        return Comparison(wrong="no output has a gradient")
    outputs = [results[i] for i in tracked]
    if not (x.numel() and any(y.numel() for y in outputs)):
        return Comparison()

    def run_tracked(x: Tensor) -> list[Tensor]:
        return [y for i, y in enumerate(run(x)) if i in tracked]

    def backward(weights: np.ndarray) -> np.ndarray:
        return np.stack([_gradient(outputs, x, row) for row in weights])

    differences = Differences(run_tracked, x, outputs, _WEIGHTINGS, eps)
    if not differences.finite.any():
        return Comparison(unknown=f"no output is finite, so {name} has no gradient to compare")
    claimed = backward(differences.weights)
    if not np.allclose(claimed[:1], backward(differences.weights[:1]), rtol=0, atol=nondet_tol, equal_nan=True):
        return Comparison(wrong=f"the gradient of {name} changes from one backward pass to the next")
    # Where outputs are not finite, a right backward may spread that.
    candidates = np.flatnonzero(np.isfinite(claimed).all(axis=0) | differences.finite.all())
    if not candidates.size:
        return Comparison(unknown=f"some outputs are not finite, and neither is any of the gradient of {name}")
    elements = differences.random.permutation(candidates)[:samples].tolist()
    differences.fit_step({element: claimed[:, element] for element in elements[:_PILOTS]})
    if len(elements) < len(candidates):
        likely = [*differences.doubtful(backward), *_extremes(differences.values, claimed[0], x.shape)]
        elements += np.intersect1d(likely, candidates).tolist()
    return _judge(differences, {element: claimed[:, element] for element in sorted(elements)}, name, atol, rtol)


def _gradient(outputs: list[Tensor], x: Tensor, weights: np.ndarray) -> np.ndarray:
    parts = np.split(weights.astype(np.float32), np.cumsum([y.numel() for y in outputs])[:-1])
    seeds = [tensor(part.reshape(y.shape), y.dtype) for part, y in zip(parts, outputs, strict=True)]
    (found,) = grad(outputs, [x], seeds, retain_graph=True, allow_unused=True)
    return np.zeros(x.numel()) if found is None else joined([found])


def _extremes(values: np.ndarray, claimed: np.ndarray, shape: tuple[int, ...]) -> list[int]:
    """Where mistakes gather: the corners, the extreme values, and the largest gradient, or one that is NaN."""
    corners = [0, shape[-1] - 1, values.size - shape[-1], values.size - 1]
    return [*corners, *(int(each.argmax()) for each in (values, -values, -np.abs(values), np.abs(claimed)))]


def _judge(
    differences: Differences, claims: dict[int, np.ndarray], name: str, atol: float | None, rtol: float
) -> Comparison:
    slopes: dict[int, Slope] = {}
    for element in claims:
        quick = differences.slope(element)
        for slope in [quick] if np.isfinite(quick.width) else differences.careful_slopes(element)[:1]:
            slopes[element] = slope
    sizes = {e: max(np.linalg.norm(slope.central), np.linalg.norm(claims[e])) for e, slope in slopes.items()}
    size = typical(np.array(list(sizes.values())))
    slack = _NEGLIGIBLE * size if atol is None else atol

    def excess(element: int, slope: Slope) -> np.ndarray:
        outside = np.maximum(slope.low - claims[element], claims[element] - slope.high)
        return np.nan_to_num(outside - slack - rtol * np.abs(slope.central), nan=np.inf)

    excesses = {element: excess(element, slope).max() for element, slope in slopes.items()}
    suspects = sorted((element for element in slopes if excesses[element] > 0), key=lambda e: -excesses[e])
    for cleared, element in enumerate(suspects):
        careful = differences.careful_slopes(element) or [slopes[element]]
        # Beside a pole the function is far from straight over any step, and no bounds hold.
        is_straight = careful[0].width <= _BLURRED * max(size, float(np.linalg.norm(careful[0].central)))
        if (is_straight or np.isnan(claims[element]).any()) and all(
            excess(element, each).max() > 0 for each in careful
        ):
            count = f"{len(suspects) - cleared} of the {len(slopes)} elements tried"
            row = int(excess(element, careful[0]).argmax())
            return Comparison(
                f"the gradient of {name} is wrong at {count}. "
                + _example(differences, element, name, row, claims[element][row], careful[0].central[row])
                + _pattern(np.array([claims[e] for e in slopes]), np.array([each.central for each in slopes.values()]))
            )
    if not slopes:
        return Comparison(unknown=f"{name} lies at the edge of the function's domain, where no slope can be measured")
    if size and all(slope.width > max(_BLURRED * max(size, sizes[e]), slack) for e, slope in slopes.items()):
        return Comparison(unknown=f"a small change of {name} is lost in the rounding of the outputs")
    return Comparison()


def _example(differences: Differences, element: int, name: str, row: int, claimed: float, measured: float) -> str:
    """Where it can, it gives the plain derivative, which the reader can work out by hand."""
    index = [int(i) for i in np.unravel_index(element, differences.x.shape)]
    weights = differences.sole_weights(element)
    weight, remark = (1.0, ", for random gradients of the outputs") if weights is None else (weights[row], "")
    return (
        f"At {index}, where {name} is {differences.values[element]:.4g}, backward gives {claimed / weight:.4g} "
        f"and finite differences give {measured / weight:.4g}{remark}."
    )


def _pattern(claimed: np.ndarray, central: np.ndarray) -> str:
    if not (np.isfinite(claimed).all() and central.any()):
        return ""
    if not claimed.any():
        return " Backward gives zero everywhere."
    factor = (claimed * central).sum() / (central * central).sum()
    if len(claimed) > 1 and np.allclose(claimed, factor * central, rtol=0.01, atol=0.02 * typical(claimed)):
        return f" Everywhere backward gives {factor:.3g} times the right value."
    return ""

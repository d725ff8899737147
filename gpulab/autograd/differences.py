"""Finite differences without float64: the bounds that a function's slope must lie between."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpulab import dtypes
from gpulab.graph import no_grad
from gpulab.ops.creation import tensor
from gpulab.tensors.tensor import Tensor

# How far off, relatively, a result may be by rounding alone.
ROUNDING = {dtypes.float32: 2.0**-21, dtypes.float16: 2.0**-10, dtypes.bfloat16: 2.0**-7}

_STRIDE = 8  # from one length of step to the next
_UNEVEN = (1.0, 0.71, 0.43)  # so that the steps round in different ways
_SMOOTH = 0.25  # without a kink, the two sides' errors mostly cancel
_PRECISE = 0.01  # of a typical slope


class Slope(NamedTuple):
    """Each array has a number for each weighting of the outputs. They are NaN at the edge of the function's domain."""

    central: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def width(self) -> float:
        return float(np.linalg.norm(self.high - self.low))


def joined(tensors: Sequence[Tensor]) -> np.ndarray:
    return np.concatenate([x.detach().numpy().astype(np.float64).reshape(-1) for x in tensors])


def typical(values: np.ndarray) -> float:
    """The median size of the values that are finite and not zero."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.median(sizes)) if sizes.size else 0.0


class Differences:
    """The slopes of `run` around `x`, where it gives `outputs`. Elements are numbered flat.

    Outputs that are not finite there have no slope, and so no weight.
    """

    def __init__(
        self, run: Callable[[Tensor], list[Tensor]], x: Tensor, outputs: list[Tensor], weightings: int, eps: float
    ) -> None:
        self.run, self.x, self.values = run, x, joined([x])
        self.step = max(eps, 4 * ROUNDING[x.dtype])  # times an element's size, above 1
        self.random = np.random.default_rng(0)
        centre = joined(outputs)
        self.finite = np.isfinite(centre)
        self.centre = np.where(self.finite, centre, 0)
        self.rounding = np.abs(self.centre) * np.concatenate([np.full(y.numel(), ROUNDING[y.dtype]) for y in outputs])
        # A huge output, such as a mask's -1e9, counts for so little that its rounding cannot drown the others.
        sizes = self.rounding[self.rounding > 0]
        self.coarsest = min(sizes.max(), _STRIDE * np.median(sizes), 1e3 * np.quantile(sizes, 0.1)) if sizes.size else 0
        shares = np.where(self.rounding > self.coarsest, self.coarsest / self.rounding, self.finite)
        self.weights = self.random.standard_normal((weightings, centre.size)) * shares

    def slope(self, element: int, step: float | None = None) -> Slope:
        """A quick look, from one step each way. Its bounds are too tight for a kink, so they may only raise a doubt."""
        return self._measure(element, step or self.step, (1.0,), _SMOOTH)

    def careful_slopes(self, element: int) -> list[Slope]:
        """The tightest bounds among many lengths of step, and then any others that are as credible.

        Long steps suffer from curvature, and short ones from rounding.
        """
        steps = [self.step * _STRIDE**power for power in (1, 0, -1, -2)]
        if 0 < (size := abs(self.values[element])) < _STRIDE**-2:
            steps.append(self.step * size)  # a pole at zero is nearer than all of those
        slopes = [each for step in steps if np.isfinite((each := self._measure(element, step, _UNEVEN)).width)]
        if not slopes:
            return []
        at = int(np.argmin([slope.width for slope in slopes]))
        best = slopes[at]
        finer = [each for each in slopes[at:] if ((best.central < each.low) | (best.central > each.high)).any()]
        return [best, *(each for each in slopes if each.width <= 2 * best.width), *finer]

    def sole_weights(self, element: int) -> np.ndarray | None:
        """The weights of the one output that an element moves, if it moves just one."""
        moved = np.flatnonzero(self._moved(element, self.step)[1])
        return self.weights[:, moved[0]] if len(moved) == 1 else None

    def fit_step(self, claims: Mapping[int, np.ndarray]) -> None:
        """Lengthens or shortens the step until it gives tight bounds at these elements, or they get no tighter."""

        def blur(step: float) -> float:
            slopes = [self.slope(element, step) for element in claims]
            size = typical(np.linalg.norm([*claims.values(), *(slope.central for slope in slopes)], axis=-1))
            return size and (typical(np.array([slope.width for slope in slopes])) or np.inf) / size

        least, first = blur(self.step), self.step
        for factors in ((_STRIDE, _STRIDE**2), (1 / _STRIDE,)):
            for factor in factors:
                if least <= _PRECISE or (found := blur(first * factor)) >= least:
                    break
                least, self.step = found, first * factor

    def doubtful(self, backward: Callable[[np.ndarray], np.ndarray]) -> list[int]:
        """The elements whose gradients are likeliest to be wrong. `backward` gives one for each row of weights."""
        element, is_smooth = self._search(backward, self.step)
        # A sum of many kinks is crossed by any long move, and by few short ones.
        return [element] if is_smooth else [element, self._search(backward, self.step / _STRIDE)[0]]

    def _search(self, backward: Callable[[np.ndarray], np.ndarray], step: float) -> tuple[int, bool]:
        """Moves all elements at once, and then follows the half where the outputs change least as backward says."""
        count = self.values.size
        reach = np.where(self.values == 0, step, np.minimum(step, np.abs(self.values) / 2))  # most kinks are at zero
        moves = reach * self.random.uniform(0.5, 1, count) * self.random.choice((-1, 1), count)

        def both_ways(first: int, end: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            (ahead, rise), (behind, fall) = (self._moved(slice(first, end), way * moves[first:end]) for way in (1, -1))
            return ahead - behind, np.where(np.isfinite(rise - fall), rise - fall, 0), np.abs(rise + fall)

        distance, change, bend = both_ways(0, count)
        # An output that crosses a kink or bends sharply would lead the search astray, so it counts for little.
        smooth = 2 * step * typical(change) or 1.0
        weights = self.weights * np.nan_to_num(smooth / (smooth + bend + self.rounding))
        claimed = backward(weights) * distance
        claimed[~np.isfinite(claimed)] = 0
        first, end, error = 0, count, claimed.sum(axis=1) - weights @ change
        while end - first > 1:
            middle = (first + end) // 2
            left = claimed[:, first:middle].sum(axis=1) - weights @ both_ways(first, middle)[1]
            if np.linalg.norm(left) >= np.linalg.norm(error - left):
                end, error = middle, left
            else:
                first, error = middle, error - left
        return first, typical(bend) <= smooth + self.coarsest

    def _moved(self, where: int | slice, step: float | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far the elements really moved once they were rounded, and how far every output did."""
        values = self.values.copy()
        values[where] += step * np.maximum(1, np.abs(values[where]))
        x = tensor(values.astype(np.float32).reshape(self.x.shape), self.x.dtype)
        with no_grad():
            outputs = joined(self.run(x))
        return joined([x])[where] - self.values[where], np.where(self.finite, outputs - self.centre, 0)

    def _measure(self, element: int, step: float, shares: Sequence[float], reach: float = 1.0) -> Slope:
        """The bounds reach that far from the central slope towards those of the two sides, and on by the noise."""
        slopes, noise = [], np.zeros(len(self.weights))
        for share in (way * share for way in (1, -1) for share in shares):
            distance, change = self._moved(element, share * step)
            slopes.append(self.weights @ change / distance)
            rounded = np.linalg.norm(self.weights[:, change != 0] * self.rounding[change != 0], axis=1)
            # An output that did not move at all may have been held back by rounding too.
            noise = np.maximum(noise, np.maximum(rounded, self.coarsest / 2) / abs(distance))
        sides = np.where(np.isfinite(slopes), slopes, np.nan).reshape(2, len(shares), -1)
        noise += np.ptp(sides, axis=1).max(axis=0)  # rounding inside the function shows only as scatter
        central = sides.mean(axis=(0, 1))
        below, above = reach * (central - sides.min(axis=(0, 1))), reach * (sides.max(axis=(0, 1)) - central)
        return Slope(central, central - below - noise, central + above + noise)

"""A line search for the strong Wolfe conditions: Nocedal and Wright's algorithms 3.5 and 3.6."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from gpulab.tensors.tensor import Tensor

_DECREASE, _CURVATURE, _SMALLEST_MOVE = 1e-4, 0.9, 1e-9


class Point(NamedTuple):
    """The loss after a step of length t along the line, its slope along the line, and its gradient."""

    t: float
    loss: float
    slope: float
    gradient: Tensor


def strong_wolfe(
    evaluate: Callable[[float], Point], start: Point, t: float, largest_element: float, most_trials: int
) -> Point:
    """A point that is enough lower and flatter than the start, or the best of t and so many further trials."""

    def too_high(point: Point) -> bool:
        return point.loss > start.loss + _DECREASE * point.t * start.slope

    def is_flat(point: Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * start.slope

    # Go outwards until a minimum lies between the last two points.
    last, point, trials = start, evaluate(t), 0
    while trials < most_trials and not (too_high(point) or (trials > 1 and point.loss >= last.loss)):
        if is_flat(point):
            return point
        if point.slope >= 0:
            break
        further = _cubic_minimum(last, point, point.t + 0.01 * (point.t - last.t), 10 * point.t)
        last, point, trials = point, evaluate(further), trials + 1
    if trials >= most_trials:
        return min(start, point, key=_loss)

    (low, high), was_near_end = sorted((last, point), key=_loss), False
    for _ in range(trials, most_trials):
        left, right = sorted((low.t, high.t))
        if (right - left) * largest_element < _SMALLEST_MOVE:
            break
        t, margin = _cubic_minimum(low, high, left, right), 0.1 * (right - left)
        # Trials beside an end hardly narrow the interval, so the second in a row is moved inwards.
        is_near_end = not left + margin <= t <= right - margin
        if is_near_end and (was_near_end or t in (left, right)):
            t, is_near_end = min(max(t, left + margin), right - margin), False
        point, was_near_end = evaluate(t), is_near_end
        if too_high(point) or point.loss >= low.loss:
            high = point
        elif is_flat(point):
            return point
        else:
            low, high = point, low if point.slope * (high.t - low.t) >= 0 else high
    return low


def _loss(point: Point) -> float:
    return point.loss


def _cubic_minimum(a: Point, b: Point, least: float, most: float) -> float:
    """Of the cubic through two points with their slopes, within bounds; or if it has none, the bounds' middle."""
    a, b = (a, b) if a.t <= b.t else (b, a)
    try:
        bend = a.slope + b.slope - 3 * (b.loss - a.loss) / (b.t - a.t)
        root = math.sqrt(bend * bend - a.slope * b.slope)
        t = b.t - (b.t - a.t) * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        t = math.nan
    return (least + most) / 2 if math.isnan(t) else min(max(t, least), most)

"""`gl.compare`: two models on one input, layer by layer, and the first layer at which they part."""

from __future__ import annotations

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpulab.errors import type_name
from gpulab.inspect.model.recorded_pass import INPUT, LayerCall, host_array, record_pass
from gpulab.inspect.text import ABSENT, counted, text_table
from gpulab.nn.module import Module
from gpulab.tensors.tensor import Shape

COLUMNS = ("layer", "kind", "output", "gradient", "weights", "weight gradient")
_MOST_ROWS = 40
# A gradient that is zero in theory, such as a key bias's, is all rounding. It is measured against this share of the
# largest gradient.
_LEAST_SHARE = 1e-3
# At a ReLU's kink or a tie in pooling, rounding decides where a gradient goes. This share of elements may differ,
# unless they do so again once the values have been nudged off the kinks.
_AT_KINKS = 1e-3


class LayerDifference(NamedTuple):
    """One call of a layer. Each figure is the largest difference over the largest of their values, or None."""

    name: str
    their_name: str
    kind: str
    output: float | None  # infinite if the shapes differ, or where there are NaNs
    gradient: float | None  # at the output
    weights: float | None
    weight_gradient: float | None
    shapes: tuple[Shape, ...]
    their_shapes: tuple[Shape, ...]
    spot: str = ""  # which elements of the gradient depart

    @property
    def figures(self) -> tuple[float | None, ...]:
        return self.output, self.gradient, self.weights, self.weight_gradient


@dataclass(frozen=True, repr=False)
class ModelComparison:
    """`layers` are in the order in which they finish, so the model itself comes last."""

    layers: list[LayerDifference]
    tolerance: float
    unpaired: list[str]  # our calls that theirs has no match for
    notes: list[str]

    def departs(self, figure: float | None) -> bool:
        return figure is not None and figure > self.tolerance

    @property
    def first(self) -> LayerDifference | None:
        """The first layer whose output departs; or else, going backward, the first whose gradients do."""
        forward = (each for each in self.layers if self.departs(each.output))
        backward = (each for each in self.layers[::-1] if any(map(self.departs, (each.gradient, each.weight_gradient))))
        return next(forward, None) or next(backward, None)

    def verdict(self) -> str:
        if (first := self.first) is None:
            worst = max((x for each in self.layers for x in each.figures if x is not None), default=0.0)
            return f"They agree in {counted(len(self.layers), 'layer')}: the largest difference is {worst:.1e}."
        name = first.name if first.name == INPUT else f"{first.name} ({first.kind})"
        if first.shapes != first.their_shapes:
            return f"They part at {name}: it gives {list(first.shapes)}, and theirs {list(first.their_shapes)}."
        if self.departs(first.output):
            cause = "Its weights differ." if self.departs(first.weights) else "Look at it, and at the ops just before."
            return f"They part at {name}, whose output {_differs(first.output)}. {cause}"
        if self.departs(first.gradient):
            return (
                f"The outputs agree, but the gradient that reaches {name} {_differs(first.gradient)}{first.spot}. "
                f"Look at the backward of what takes {'it' if first.name == INPUT else 'its output'}."
            )
        return f"The outputs agree, but the gradient of the weights of {name} {_differs(first.weight_gradient)}."

    def shown(self, most: int = _MOST_ROWS) -> list[LayerDifference]:
        """The layers around the first that departs, or else those that differ most, in order."""
        if (first := self.first) is not None:
            start = max(0, min(self.layers.index(first) - min(4, most // 2), len(self.layers) - most))
            return self.layers[start : start + most]
        worst = sorted(self.layers, key=lambda each: -max(x or 0.0 for x in each.figures))[:most]
        return [each for each in self.layers if each in worst]

    def cells(self, layer: LayerDifference) -> list[str]:
        name = layer.name if layer.name == layer.their_name else f"{layer.name} = {layer.their_name}"
        return [name, layer.kind, *(ABSENT if x is None else f"{x:.1e}" if x else "0" for x in layer.figures)]

    def __repr__(self) -> str:
        rows = [[">" * (each is self.first), *self.cells(each)] for each in self.shown()]
        more = [f"{len(self.layers) - len(rows):,} more are in .layers"] * (len(rows) < len(self.layers))
        return "\n".join([self.verdict(), *self.notes, text_table(("", *COLUMNS), rows, COLUMNS[2:]), *more])


def compare(
    ours: Module,
    theirs: Any,
    *inputs: Any,
    tolerance: float = 1e-3,
    names: Mapping[str, str] | None = None,
    gradients: bool = True,
) -> ModelComparison:
    """Runs both models on the inputs, forward and backward, and gives each layer's difference.

    `theirs` is a PyTorch module or another of ours. Layers are paired by `names`, from ours to theirs, then by equal
    names, and the rest by their kinds and order. The gradients start from one random direction at the outputs. Both
    models are left as they were.
    """
    if not isinstance(ours, Module):
        order = "; ours comes first" if isinstance(theirs, Module) else ""
        raise TypeError(f"compare: expected a gpulab module, got {type_name(ours)}{order}")
    if not hasattr(theirs, "named_modules"):
        raise TypeError(f"compare: expected a PyTorch or gpulab module to compare with, got {type_name(theirs)}")
    if not inputs:
        raise TypeError("compare: give an input to run them on")
    for model, given in ((ours, (names or {}).keys()), (theirs, (names or {}).values())):
        if unknown := sorted(set(given) - {name for name, _ in model.named_modules()}):
            raise ValueError(f"compare: {type(model).__name__} has no layer {unknown[0]!r}")
    notes = []
    for of_inputs in (True, False) if gradients else (False,):
        try:
            own, other = (record_pass(model, inputs, gradients, of_inputs) for model in (ours, theirs))
            break
        except (RuntimeError, TypeError) as error:  # the inputs' own gradient is more than training asks for
            if not of_inputs:
                raise
            notes.append(f"The gradient of the input is left out: {error}")
    pairs = [(own.calls[0], other.calls[0]), *_paired(own.calls[1:], other.calls[1:], names or {})]
    largest = max((np.abs(x).max(initial=0) for x in other.learned.values()), default=0.0)
    rows = [_row(a, b, own.learned, other.learned, _LEAST_SHARE * largest, tolerance) for a, b in pairs]
    spared = [i for i, pair in enumerate(pairs) if (rows[i].gradient or 0) <= tolerance < _gradient_gap(*pair)]
    if spared and not any((row.output or 0) > tolerance for row in rows):
        seeds = ({pair[side].name: seed for seed, pair in enumerate(pairs) if _are_alike(*pair)} for side in (0, 1))
        ours_again, theirs_again = (
            {call.name: call for call in record_pass(model, inputs, gradients, of_inputs, nudged).calls}
            for model, nudged in zip((ours, theirs), seeds, strict=True)
        )
        for i in spared:
            a, b = pairs[i]
            if _comes_again(a, b, ours_again.get(a.name), theirs_again.get(b.name), tolerance):
                rows[i] = rows[i]._replace(gradient=_gradient_gap(a, b))
    paired = {a.name for a, _ in pairs}
    unpaired = [call.name for call in own.calls if call.name not in paired]
    rows = rows if (rows[0].gradient or 0) > tolerance else rows[1:]
    return ModelComparison(rows, tolerance, unpaired, _notes(ours, theirs, unpaired) + notes)


def _row(
    a: LayerCall,
    b: LayerCall,
    ours: dict[int, np.ndarray],
    theirs: dict[int, np.ndarray],
    floor: float,
    tolerance: float,
) -> LayerDifference:
    own, other = ({} if call.layer is None else dict(call.layer.named_parameters(recurse=False)) for call in (a, b))
    weights = [(x, other[name]) for name, x in own.items() if name in other and x.shape == other[name].shape]
    count = min(len(a.outputs), len(b.outputs))
    off_kinks = _difference(list(_reached(a, b).values()), spared=_AT_KINKS)
    return LayerDifference(
        a.name or "the model",
        b.name or "the model",
        "" if a.layer is None else type(a.layer).__name__,
        _difference(list(zip(a.outputs, b.outputs, strict=False))),
        _gradient_gap(a, b) if (off_kinks or 0) > tolerance else off_kinks,
        _difference([(host_array(x), host_array(y)) for x, y in weights]),
        _difference([(ours[id(x)], theirs[id(y)]) for x, y in weights if id(x) in ours and id(y) in theirs], floor),
        tuple(x.shape for x in a.outputs[:count]),
        tuple(x.shape for x in b.outputs[:count]),
        _spot(a, b, tolerance),
    )


def _are_alike(a: LayerCall, b: LayerCall) -> bool:
    """Whether both are innermost layers, or the inputs, and so can be nudged in the same way."""
    has_layers = any(call.layer is not None and list(call.layer.children()) for call in (a, b))
    return not has_layers and len(a.outputs) == len(b.outputs)


def _reached(a: LayerCall, b: LayerCall) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    return {i: (a.gradients[i], b.gradients[i]) for i in a.gradients.keys() & b.gradients.keys()}


def _gradient_gap(a: LayerCall, b: LayerCall) -> float:
    return _difference(list(_reached(a, b).values())) or 0.0


def _departures(a: LayerCall, b: LayerCall, tolerance: float) -> dict[int, np.ndarray]:
    """For each output whose gradient departs: ours less theirs, with zeros where that is within the tolerance."""
    found = {}
    for i, (x, y) in _reached(a, b).items():
        if x.shape == y.shape and np.isfinite(x).all() and np.isfinite(y).all():
            gaps = x.astype(np.float64) - y
            found[i] = np.where(np.abs(gaps) > tolerance * (np.abs(y).max(initial=0) or 1), gaps, 0)
    return {i: gaps for i, gaps in found.items() if gaps.any()}


def _spot(a: LayerCall, b: LayerCall, tolerance: float) -> str:
    for gaps in _departures(a, b, tolerance).values():
        worst = list(map(int, np.unravel_index(np.abs(gaps).argmax(), gaps.shape)))
        return f", in {np.count_nonzero(gaps):,} of {counted(gaps.size, 'element')} and most at {worst}"
    return ""


def _comes_again(
    a: LayerCall, b: LayerCall, a_again: LayerCall | None, b_again: LayerCall | None, tolerance: float
) -> bool:
    """A wrong backward makes the same mistake on nearly the same values. Rounding at a kink does not."""
    later = _departures(a_again, b_again, 0) if a_again and b_again else {}
    return any(
        np.linalg.norm((later[i] - gaps)[gaps != 0]) < np.linalg.norm(gaps) / 2
        for i, gaps in _departures(a, b, tolerance).items()
        if i in later and later[i].shape == gaps.shape
    )


def _notes(ours: Any, theirs: Any, unpaired: list[str]) -> list[str]:
    notes = []
    if ours.training != theirs.training:
        notes.append("One is in training mode and the other is not.")
    elif any(each.training and "Drop" in type(each).__name__ and getattr(each, "p", 1) for each in theirs.modules()):
        notes.append("They are in training mode, and dropout draws other numbers in each: call eval() on both.")
    if unpaired:
        listed = ", ".join(unpaired[:4]) + (f" and {len(unpaired) - 4} more" if len(unpaired) > 4 else "")
        notes.append(f"Theirs has no match for {listed}; pair layers with names={{ours: theirs}}.")
    return notes


def _differs(by: float | None) -> str:
    return "has NaN or infinities in other places" if by == math.inf else f"differs by {by:.1e}"


def _difference(pairs: list[tuple[Any, Any]], floor: float = 0.0, spared: float = 0.0) -> float | None:
    found = []
    for a, b in pairs:
        if a.shape != b.shape:
            return math.inf
        a, b = a.astype(np.float64), b.astype(np.float64)
        finite = np.isfinite(b)
        if not np.array_equal(a[~finite], b[~finite], equal_nan=True) or not np.isfinite(a[finite]).all():
            return math.inf
        gaps, scale = np.abs(a[finite] - b[finite]), np.abs(b[finite]).max(initial=0)
        rank = gaps.size - 1 - int(spared * np.count_nonzero(b[finite]))
        gap = np.partition(gaps, rank)[rank] if gaps.size else 0.0
        found.append(float(gap / (max(scale, floor) or 1)))
    return max(found, default=None)


def _paired(
    ours: list[LayerCall], theirs: list[LayerCall], names: Mapping[str, str]
) -> list[tuple[LayerCall, LayerCall]]:
    def renamed(name: str) -> str:
        path, mark, count = name.partition("#")
        prefix = max((each for each in names if f"{path}.".startswith(f"{each}.")), key=len, default=None)
        return name if prefix is None else names[prefix] + path[len(prefix) :] + mark + count

    def outline(call: LayerCall) -> tuple[str, tuple[Shape, ...]]:
        return type(call.layer).__name__, tuple(x.shape for x in call.outputs[:1])

    left, partners = {call.name: call for call in theirs}, {}
    for call in sorted(ours, key=lambda call: renamed(call.name) == call.name):
        other = left.get(name := renamed(call.name))
        # A number in a Sequential names another layer once one has been put in or left out before it.
        is_chance = other and name == call.name and name[-1:].isdigit() and outline(call)[0] != outline(other)[0]
        if other is not None and not (is_chance and len(ours) != len(theirs)):
            partners[call.name] = left.pop(name)
    a, b = [call for call in ours if call.name not in partners], list(left.values())
    matcher = difflib.SequenceMatcher(None, list(map(outline, a)), list(map(outline, b)), autojunk=False)
    for i, j, count in matcher.get_matching_blocks():
        partners |= {a[i + k].name: b[j + k] for k in range(count)}
    return [(call, partners[call.name]) for call in ours if call.name in partners]

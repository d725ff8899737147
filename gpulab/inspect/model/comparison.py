"""`gl.compare`: two models on one input, layer by layer, and the first layer at which they part."""

from __future__ import annotations

import difflib
import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpulab import autograd
from gpulab.capturing import trees
from gpulab.capturing.arguments import is_host_data
from gpulab.errors import type_name
from gpulab.graph import enable_grad
from gpulab.inspect.model.restore_state import without_side_effects
from gpulab.inspect.text import ABSENT, counted, text_table
from gpulab.nn.module import Module
from gpulab.ops.creation import as_tensor
from gpulab.ops.matmul.precision import get_float32_convolution_precision, set_float32_convolution_precision
from gpulab.tensors.tensor import Shape, Tensor
from gpulab.tensors.transfer import as_array
from gpulab.training import named_inputs
from gpulab.training.foreign import is_from_pytorch

COLUMNS = ("layer", "kind", "output", "gradient", "weights", "weight gradient")
_MOST_ROWS = 40
# A gradient that is zero in theory, such as a key bias's, is all rounding. It is measured against this share of the
# largest gradient.
_LEAST_SHARE = 1e-3
# At a ReLU's kink or a tie in pooling, rounding decides where a gradient goes. This share of elements may differ.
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
        name = f"{first.name} ({first.kind})"
        if first.shapes != first.their_shapes:
            return f"They part at {name}: it gives {list(first.shapes)}, and theirs {list(first.their_shapes)}."
        if self.departs(first.output):
            cause = "Its weights differ." if self.departs(first.weights) else "Look at it, and at the ops just before."
            return f"They part at {name}, whose output {_differs(first.output)}. {cause}"
        if self.departs(first.gradient):
            return (
                f"The outputs agree, but the gradient that reaches {name} {_differs(first.gradient)}. "
                "Look at the backward of what takes its output."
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


@dataclass
class _Call:
    name: str
    layer: Any
    outputs: list[np.ndarray]
    gradients: dict[int, np.ndarray] = field(default_factory=dict)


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
    (our_calls, our_gradients), (their_calls, their_gradients) = (_run(x, inputs, gradients) for x in (ours, theirs))
    largest = max((np.abs(x).max(initial=0) for x in their_gradients.values()), default=0.0)
    pairs, rows = _paired(our_calls, their_calls, names or {}), []
    for a, b in pairs:
        own, other = (dict(call.layer.named_parameters(recurse=False)) for call in (a, b))
        weights = [(x, other[name]) for name, x in own.items() if name in other and x.shape == other[name].shape]
        learned = [(our_gradients.get(id(x)), their_gradients.get(id(y))) for x, y in weights]
        reached = [(a.gradients[i], b.gradients[i]) for i in a.gradients.keys() & b.gradients.keys()]
        count = min(len(a.outputs), len(b.outputs))
        rows.append(
            LayerDifference(
                a.name or "the model",
                b.name or "the model",
                type(a.layer).__name__,
                _difference(list(zip(a.outputs, b.outputs, strict=False))),
                _difference(reached, spared=_AT_KINKS),
                _difference([(_array(x), _array(y)) for x, y in weights]),
                _difference([pair for pair in learned if all(x is not None for x in pair)], _LEAST_SHARE * largest),
                *(tuple(x.shape for x in call.outputs[:count]) for call in (a, b)),
            )
        )
    paired = {a.name for a, _ in pairs}
    unpaired = [call.name for call in our_calls if call.name not in paired]
    return ModelComparison(rows, tolerance, unpaired, _notes(ours, theirs, unpaired))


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


def _array(x: Any) -> np.ndarray:
    return np.array(as_array(x)[0])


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


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or hasattr(type(value), "__torch_function__")


def _tensors(value: Any) -> list[Any]:
    leaves: list[Any] = []
    trees.flatten(value, leaves)
    return list(filter(_is_tensor, leaves))


def _run(model: Any, inputs: tuple[Any, ...], with_gradients: bool) -> tuple[list[_Call], dict[int, np.ndarray]]:
    """Each call, and the gradient of each parameter by its id."""
    calls: list[_Call] = []
    counts = Counter[str]()

    def keep(name: str, layer: Any, args: Any, result: Any) -> None:
        if "" in counts:  # the model has finished, and a checkpointed block runs again for backward
            return
        counts[name] += 1
        outputs = _tensors(result)
        calls.append(call := _Call(name + f"#{counts[name]}" * (counts[name] > 1), layer, list(map(_array, outputs))))
        for number, x in enumerate(outputs):
            if x.requires_grad and not x.is_leaf:
                x.register_hook(functools.partial(lambda key, g: call.gradients.update({key: _array(g)}), number))

    is_ours = isinstance(model, Module)
    with _ours_aside(model) if is_ours else _theirs_aside(model) as (convert, grad), ExitStack() as hooks:
        for name, layer in model.named_modules():
            hooks.enter_context(layer.register_forward_hook(functools.partial(keep, name)))
        leaves: list[Any] = []
        structure = trees.flatten(inputs, leaves)
        leaves = [convert(_array(x)) if _is_tensor(x) or is_host_data(x) else x for x in leaves]
        run = functools.wraps(model.forward, updated=())(functools.partial(model))  # with the names of its parameters
        outputs = _tensors(named_inputs.call(run, trees.rebuild(structure, iter(leaves))))
        learned = [x for x in model.parameters() if x.requires_grad]
        terms = [
            (x.float() * convert(np.random.default_rng(number).standard_normal(tuple(x.shape), np.float32))).sum()
            for number, x in enumerate(outputs)
            if x.requires_grad and with_gradients
        ]
        found = grad(sum(terms), learned, allow_unused=True) if terms and learned else ()
        return calls, {id(x): _array(g) for x, g in zip(learned, found, strict=False) if g is not None}


@contextmanager
def _ours_aside(model: Module) -> Iterator[tuple[Any, Any]]:
    """Convolutions run in true float32, so that a layer departs for a reason of its own."""
    before = get_float32_convolution_precision()
    set_float32_convolution_precision("highest")
    try:
        with without_side_effects(model), enable_grad():
            yield as_tensor, autograd.grad
    finally:
        set_float32_convolution_precision(before)


@contextmanager
def _theirs_aside(model: Any) -> Iterator[tuple[Any, Any]]:
    """What makes its inputs and its gradients. Its buffers and PyTorch's random state are put back afterwards."""
    if not is_from_pytorch(model):
        raise TypeError(f"compare: expected a PyTorch or gpulab module to compare with, got {type_name(model)}")
    import torch

    like = next((x for x in model.parameters() if x.is_floating_point()), torch.zeros(()))

    def convert(array: np.ndarray) -> Any:
        x = torch.as_tensor(array, device=like.device)
        return x.to(like.dtype) if x.is_floating_point() else x

    buffers = [(layer, dict(layer._buffers)) for layer in model.modules()]
    try:
        for layer, own in buffers:
            layer._buffers.update({name: x.clone() for name, x in own.items() if x is not None})
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            yield convert, torch.autograd.grad
    finally:
        for layer, own in buffers:
            layer._buffers.update(own)


def _paired(ours: list[_Call], theirs: list[_Call], names: Mapping[str, str]) -> list[tuple[_Call, _Call]]:
    def renamed(name: str) -> str:
        path, mark, count = name.partition("#")
        prefix = max((each for each in names if f"{path}.".startswith(f"{each}.")), key=len, default=None)
        return name if prefix is None else names[prefix] + path[len(prefix) :] + mark + count

    def outline(call: _Call) -> tuple[str, tuple[Shape, ...]]:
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

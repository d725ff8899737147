"""What a PyTorch model does for one kind of input, as plain data: ops, and the calls of layers that nest them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from types import CodeType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from gpulab.dtypes import DType

Place: TypeAlias = tuple[str, int] | None  # the user's file and line
Axes: TypeAlias = frozenset[tuple[int, int]]  # for each, which input and which of its axes

# PyTorch prints a few functions of sizes under its own name.
_SIZE_FUNCTIONS = SimpleNamespace(sym_float=float, sym_int=int, sym_max=max, sym_min=min, _sym_sqrt=math.sqrt)
_SIZE_SCOPE = {"math": math, "torch": _SIZE_FUNCTIONS}


class FromTorchError(RuntimeError):
    """A PyTorch model cannot be read, or does something that gpulab cannot."""


def where(layer: str, place: Place) -> str:
    return (f"in layer {layer}" if layer else "in the model itself") + (f", at {place[0]}:{place[1]}" if place else "")


@dataclass(frozen=True, slots=True)
class Size:
    """A number that follows from the inputs' sizes, as a Python expression such as `s0 * s1`."""

    text: str
    is_from_data: bool = False  # whether it also follows from a tensor's values, as a count of nonzeros does

    def of(self, symbols: dict[str, Any]) -> Any:
        return eval(_compiled(self.text), _SIZE_SCOPE, symbols)


@functools.lru_cache(maxsize=4096)
def _compiled(text: str) -> CodeType:
    return compile(text, "<size>", "eval")


@dataclass(eq=False, slots=True)
class Value:
    """A tensor of the program. Those that are views of each other in PyTorch have the same `memory`."""

    shape: tuple[int | Size, ...]
    dtype: DType
    memory: object = field(default_factory=object)


@dataclass(frozen=True, eq=False)
class Literal:
    """A tensor that the source spells out."""

    array: np.ndarray
    dtype: DType


@dataclass(frozen=True)
class TheirLayer:
    """One of the model's own layers among its results, as from `get_input_embeddings()`."""

    number: int


@dataclass(eq=False, slots=True)
class Step:
    """One op of the table in `aten.py`. An op that gives several tensors has a tuple for its `result`."""

    op: str
    args: tuple[Any, ...]
    result: Any
    kwargs: dict[str, Any] = field(default_factory=dict)
    place: Place = None
    grad: bool = True  # false under the source's own no_grad
    autocast: bool = True  # false where the source turns it off
    is_random: bool = False
    binds: tuple[tuple[str, int, int], ...] = ()  # sizes known only afterwards: a symbol, which result, which axis


@dataclass(frozen=True, slots=True)
class Bundle:
    """Nested arguments or results, taken apart. A leaf is a Value, a Size or a Python object."""

    structure: Any
    leaves: tuple[Any, ...]


@dataclass(eq=False, slots=True)
class Call:
    """One call of a layer. Hooks come between `arguments` and `parameters`, and between `returned` and `results`.

    A layer that is not imported computes by itself, and has no `body`. If a layer is one op and has no weights,
    that op is its `twin`, which a pattern may take in its place.
    """

    layer: int  # its number in the survey
    arguments: Bundle
    parameters: tuple[Any, ...]
    body: list[Node] | None
    returned: tuple[Any, ...]
    results: Bundle
    place: Place = None
    grad: bool = True
    autocast: bool = True
    twin: Step | None = None


Node: TypeAlias = Step | Call


@dataclass(frozen=True, eq=False)
class Routine:
    """The `backward` of one of the model's own autograd functions, as an argument of the step that records it."""

    name: str
    parameters: tuple[Value, ...]  # the gradients of the results, and then what it uses of the forward pass
    body: list[Node]
    returned: tuple[Value | None, ...]
    trouble: str | None = None  # why it cannot run


@dataclass(eq=False)
class Program:
    """It is right for inputs whose sizes, taken as `symbols`, meet the `conditions` and give its inputs' shapes."""

    inputs: list[Value]
    state: list[Value]  # the tensors of the layers, in the survey's order
    borrowed: dict[Value, tuple[int, str]]  # tensors that it expects of layers that were put in by hand
    body: list[Node]
    outputs: Bundle  # the result, the arguments if it changes them, and the attributes that it assigns
    symbols: dict[str, tuple[int, int]]  # which input, which axis
    conditions: list[Size]

    def bind(self, shapes: tuple[tuple[int, ...], ...]) -> dict[str, Any] | None:
        """The symbols' values, or None if it is not right for inputs of these shapes."""
        symbols = {name: shapes[which][axis] for name, (which, axis) in self.symbols.items()}
        try:
            fits = all(condition.of(symbols) for condition in self.conditions)
            return symbols if fits and shapes == tuple(shape_of(x, symbols) for x in self.inputs) else None
        except ZeroDivisionError:
            return None


def shape_of(value: Value, symbols: dict[str, Any]) -> tuple[int, ...]:
    return tuple([size if isinstance(size, int) else size.of(symbols) for size in value.shape])


def values_in(item: Any) -> list[Value]:
    if type(item) is Value:
        return [item]
    return [value for each in item for value in values_in(each)] if type(item) in (tuple, list) else []


def map_values(function: Callable[[Value], Any], item: Any) -> Any:
    if type(item) is Value:
        return function(item)
    return type(item)(map_values(function, each) for each in item) if type(item) in (tuple, list) else item


def reads_of(step: Step) -> list[Value]:
    return values_in([*step.args, *step.kwargs.values()])


def events(body: list[Node]) -> Iterator[tuple[Node, list[Value], list[Value]]]:
    """What happens, in order: a node, what it reads and what it makes. A call comes twice, on entry and on exit."""
    for node in body:
        if isinstance(node, Step):
            yield node, reads_of(node), values_in(node.result)
        else:
            yield node, values_in(node.arguments.leaves), values_in(node.parameters)
            yield from events(node.body or [])
            yield node, values_in(node.returned), values_in(node.results.leaves)


def steps_in(body: list[Node]) -> Iterator[Step]:
    for node in body:
        yield from (node,) if isinstance(node, Step) else steps_in(node.body or [])


def overwritten(program: Program) -> set[object]:
    """The memory that it changes in place."""
    return {step.result.memory for step in steps_in(program.body) if step.op == "overwrite"}


def rewritten(program: Program, rewrite: Callable[[Step], Step | Value]) -> Program:
    """A copy with each step put through a function, which may instead give the value that stands for its result."""
    same: dict[Value, Value] = {}

    def renamed(item: Any) -> Any:
        return map_values(lambda value: same.get(value, value), item)

    def renamed_step(step: Step) -> Step:
        return replace(step, args=renamed(step.args), kwargs={k: renamed(x) for k, x in step.kwargs.items()})

    def rewrite_all(body: list[Node]) -> Iterator[Node]:
        for node in body:
            if isinstance(node, Call):
                yield replace(
                    node,
                    arguments=Bundle(node.arguments.structure, renamed(node.arguments.leaves)),
                    twin=node.twin and renamed_step(node.twin),
                    body=None if node.body is None else list(rewrite_all(node.body)),
                    returned=renamed(node.returned),
                )
            elif isinstance(new := rewrite(renamed_step(node)), Value):
                same[node.result] = new
            else:
                yield new

    body = list(rewrite_all(program.body))
    return replace(program, body=body, outputs=Bundle(program.outputs.structure, renamed(program.outputs.leaves)))

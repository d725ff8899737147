"""Makes the layers of a parsed block, keeping every earlier layer that is still asked for."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from gpulab import dtypes, nn
from gpulab.building import shapes
from gpulab.building.arguments import complete
from gpulab.building.layers import Apply, Chain
from gpulab.building.parsing import Spec, Written
from gpulab.building.shapes import Flow
from gpulab.building.source import Source
from gpulab.errors import type_name
from gpulab.runtime import device as runtime
from gpulab.runtime.origin import scope


@dataclass(eq=False)
class Built:
    """A layer with the whole call that made it: `spec`'s arguments, the input size, and a Built for each Spec."""

    spec: Spec
    make: Any
    args: list[Any]
    kwargs: dict[str, Any]
    module: nn.Module
    kept: bool  # whether it was there before, with its weights
    settings: tuple[str, Hashable]  # as it was made, to tell if it has been changed by hand since
    output: Flow
    returns_tuple: bool = False

    def children(self) -> list[Built]:
        return [value for value in [*self.args, *self.kwargs.values()] if isinstance(value, Built)]

    def is_intact(self) -> bool:
        """Whether a container still holds just the layers that it was given."""
        if self.make not in (nn.Sequential, Chain):
            return True
        return list(self.module.children()) == [child.module for child in self.children()]

    def walk(self) -> Iterator[Built]:
        yield self
        for child in self.children():
            yield from child.walk()


def settings_of(module: nn.Module) -> tuple[str, Hashable]:
    own = module.extra_repr() if shapes.is_built_in(type(module)) else ""
    return own, tuple(name for name, _ in module.named_parameters(remove_duplicate=False))


class Builder:
    """One pass over a network's blocks. `input` ends up as int64 if an Embedding reads it."""

    def __init__(self, flow: Flow, training: bool) -> None:
        self.input, self.training = flow, training

    def block(self, source: Source, spec: Spec, flow: Flow, before: Built | None) -> Built:
        earlier = list(before.walk())[1:] if before else []
        specs = list(spec.walk())[1:]
        pairs = align([_identity(each.spec) for each in earlier], [_identity(each) for each in specs])
        partners = {specs[new]: earlier[old] for new, old in pairs.items()} | ({spec: before} if before else {})
        return self._build(spec, flow, source, partners)

    def _build(self, spec: Spec, flow: Flow, source: Source, partners: dict[Spec, Built]) -> Built:
        def inner(value: Any) -> Any:
            if not isinstance(value, Spec):
                return value
            child = self._build(value, flow, source, partners)
            if child.returns_tuple and spec.make in (nn.Residual, nn.Parallel):
                old = partners.get(spec)
                chains = [each for each in (old.children() if old else ()) if each.make is Chain]
                same = next((each for each in chains if each.kwargs["0"].module is child.module), None)
                child = self._make(Spec(Chain, value.line), Chain, [], {"0": child}, same, child.output)
            return child

        if spec.make is nn.Sequential:
            layers = {}
            for name, each in spec.kwargs.items():
                layers[name] = self._build(each, flow, source, partners)
                flow = layers[name].output
            kind = Chain if any(layer.returns_tuple for layer in layers.values()) else nn.Sequential
            return self._make(spec, kind, [], layers, partners.get(spec), flow)

        args, kwargs = spec.args, spec.kwargs
        with source.blaming(spec.line, f"\nIts input is {flow}."), _made_at(source, spec.line):
            if spec.make is not None:
                args, kwargs = complete(spec, flow)
            args, kwargs = [inner(value) for value in args], {name: inner(value) for name, value in kwargs.items()}
            built = self._make(spec, spec.make, args, kwargs, partners.get(spec), flow)
            if flow is self.input and any(isinstance(each.module, nn.Embedding) for each in built.walk()):
                self.input = flow = flow._replace(dtype=dtypes.int64)
            built.output, built.returns_tuple = shapes.probe(built.module, flow)
            if 0 in built.output.shape:
                raise ValueError(f"its output {built.output} is empty")
        return built

    def _make(self, spec: Spec, make: Any, args: list, kwargs: dict, before: Built | None, flow: Flow) -> Built:
        same = before and _call(make, args, kwargs) == _call(before.make, before.args, before.kwargs)
        if before and same and before.is_intact():
            return replace(before, spec=spec, args=args, kwargs=kwargs, kept=True, output=flow)
        values, named = [_value(each) for each in args], {name: _value(each) for name, each in kwargs.items()}
        if make is None:
            return Built(spec, make, args, kwargs, values[0], True, settings_of(values[0]), flow)
        module = make(named) if make in (nn.Sequential, Chain) else make(*values, **named)
        if not isinstance(module, nn.Module):
            raise TypeError(f"{make.__name__} must give a layer, not {type_name(module)}")
        given = {id(m) for value in [*values, *named.values()] if isinstance(value, nn.Module) for m in value.modules()}
        for each in module.modules():
            each.training = each.training if id(each) in given else self.training
        runtime.current().stream.flush()  # so that running out of memory is this line's error
        return Built(spec, make, args, kwargs, module, False, settings_of(module), flow)


@contextmanager
def _made_at(source: Source, line: int) -> Iterator[None]:
    """So that the memory report names this line for the layer's weights."""
    before, scope.place = scope.place, (source.file, line) if source.file else scope.place
    try:
        yield
    finally:
        scope.place = before


def mark_places(block: Built, source: Source) -> None:
    """Makes the dispatches of each layer name its line. Where the user wrote `forward`, they name that."""
    for built in block.walk() if source.file else ():
        code = built.module.function if built.make is Apply else type(built.module).forward
        vars(built.module)["_gl_place"] = (source.file, built.spec.line) if shapes.is_built_in(code) else None


def align(old: Sequence[Hashable], new: Sequence[Hashable]) -> dict[int, int]:
    """For positions in `new`, the position of the same item in `old`.

    Among equal layers the fewest edits decide, so that each keeps its own weights. Items that moved are paired last.
    """
    if old == new:
        return {i: i for i in range(len(new))}
    reward = -len(old) - len(new)  # a pair outweighs any number of edits
    edits = [[len(old) - i + len(new) - j for j in range(len(new) + 1)] for i in range(len(old) + 1)]
    for i in reversed(range(len(old))):
        for j in reversed(range(len(new))):
            both = edits[i + 1][j + 1] + (reward if old[i] == new[j] else 1)
            edits[i][j] = min(both, edits[i + 1][j] + 1, edits[i][j + 1] + 1)
    pairs, i, j = {}, 0, 0
    while i < len(old) and j < len(new):
        if edits[i][j] == edits[i + 1][j + 1] + (reward if old[i] == new[j] else 1):
            if old[i] == new[j]:
                pairs[j] = i
            i, j = i + 1, j + 1
        elif edits[i][j] == edits[i + 1][j] + 1:
            i += 1
        else:
            j += 1
    spare = sorted(set(range(len(old))) - set(pairs.values()))
    for j in range(len(new)):
        if j not in pairs and (moved := next((i for i in spare if old[i] == new[j]), None)) is not None:
            pairs[j] = moved
            spare.remove(moved)
    return pairs


def _value(argument: Any) -> Any:
    if isinstance(argument, Built):
        return argument.module
    return argument.value if isinstance(argument, Written) else argument


def _identity(spec: Spec) -> Hashable:
    return spec.make if spec.make is nn.Sequential else _call(spec.make, spec.args, spec.kwargs)


def _call(make: Any, args: list, kwargs: dict) -> Hashable:
    in_order = make in (nn.Sequential, Chain)
    return make, _key(args), _key(list(kwargs.items())) if in_order else _key(kwargs)


def _key(value: Any) -> Hashable:
    """Equal for arguments that make the same layer."""
    if isinstance(value, Spec):
        return Spec
    if isinstance(value, Written) and inspect.isfunction(value.value):
        return Written, value.text, _key(value.value.__defaults__), _key(value.value.__kwdefaults__)
    if isinstance(value, (tuple, list)):
        return tuple(map(_key, value))
    if isinstance(value, dict):
        return frozenset((name, _key(item)) for name, item in value.items())
    if value is None or isinstance(value, (numbers.Number, str)):
        return value
    return object, id(_value(value))

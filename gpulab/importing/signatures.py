"""The programs of one imported layer, and the choice among them: one for each signature, made on first need."""

from __future__ import annotations

import sys
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gpulab.capturing.arguments import constant, is_host_data
from gpulab.graph import mode
from gpulab.importing import objects
from gpulab.importing.constants import Constants
from gpulab.importing.planning import Plan, plan
from gpulab.importing.program import Axes, FromTorchError, Program
from gpulab.importing.running import Run
from gpulab.importing.survey import Survey
from gpulab.nn.module import Module
from gpulab.ops.creation import as_tensor
from gpulab.runtime import device as runtime
from gpulab.tensors.tensor import Shape, Tensor

T = TypeVar("T")

_MOST_KEPT = 16


@dataclass
class _Family:
    """The programs for signatures that differ only in their inputs' sizes."""

    first: tuple[Shape, ...]
    varying: Axes = frozenset()
    failed: set[Axes] = field(default_factory=set)  # those that could not be symbols together
    programs: list[Program] = field(default_factory=list)


class Programs:
    def __init__(self) -> None:
        self.exports = 0
        self.example: tuple[Any, list[Any]] | None = None  # the inputs of the import, taken apart and on the host
        self._families: OrderedDict[Hashable, _Family] = OrderedDict()
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._constants: OrderedDict[Hashable, Constants] = OrderedDict()

    def __deepcopy__(self, memo: dict[int, Any]) -> Programs:
        copied = Programs()
        copied._families, copied._plans = self._families.copy(), self._plans.copy()
        copied.example = self.example
        return copied

    def __reduce__(self) -> tuple[Any, ...]:
        return Programs, ()

    def run(self, layer: Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.prepare(layer, method, args, kwargs).finish(args, kwargs)

    def prepare(self, layer: Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run:
        structure, leaves = objects.flatten((args, kwargs))
        for leaf in leaves:
            if isinstance(leaf, objects.Withheld):
                raise FromTorchError(
                    f"{type(layer).__name__} was called in a way of its own, and has no {leaf.kind} there: only the "
                    "whole model has one. Call the model so that it makes none, as with use_cache=False"
                )
        leaves = [as_tensor(leaf) if is_host_data(leaf) else leaf for leaf in leaves]
        inputs, survey = [leaf for leaf in leaves if isinstance(leaf, Tensor)], Survey(layer)
        described = tuple([(leaf.ndim, leaf.dtype) if isinstance(leaf, Tensor) else constant(leaf) for leaf in leaves])
        shapes = tuple([tuple(x.shape) for x in inputs])
        with runtime.current().lock:
            family = _kept(self._families, (method, structure, described, survey.described), lambda: _Family(shapes))
            for program in family.programs:
                if (symbols := program.bind(shapes)) is not None:
                    break
            else:
                program = _compiling(lambda: self._read(family, survey, method, structure, leaves, shapes))
                family.programs[:] = [program, *family.programs][:_MOST_KEPT]
                symbols = program.bind(shapes)
            as_written = mode.observer is not None
            key = program, survey.watched, as_written
            planned = _kept(self._plans, key, lambda: _compiling(lambda: plan(program, survey, as_written)))
            constants = _kept(self._constants, (planned, shapes, runtime.current()), Constants)
        assert symbols is not None
        return Run(planned, survey, inputs, symbols, constants)

    def _read(
        self, family: _Family, survey: Survey, method: str, structure: Any, leaves: list[Any], shapes: tuple[Shape, ...]
    ) -> Program:
        """A size stays fixed until a second one has been seen, because symbols make an export several times slower."""
        from gpulab.importing.exporting import Export
        from gpulab.importing.translating import Translator

        sizes = {(which, axis): size for which, shape in enumerate(shapes) for axis, size in enumerate(shape)}
        family.varying |= {(which, axis) for (which, axis), size in sizes.items() if size != family.first[which][axis]}
        self.exports += 1
        failed: list[Axes] = []
        varying = frozenset(each for each in family.varying if sizes[each] > 1)
        for free in (varying, frozenset(each for each in varying if each[1] == 0)):  # or else only the batch
            if free and free not in family.failed:
                with suppress(Exception):  # much that PyTorch cannot do with symbols it can do with numbers
                    program = Translator(Export(survey, method, structure, leaves, free)).program()
                    if program.bind(shapes) is not None:
                        family.failed.update(failed)
                        return program
                failed.append(free)
        program = Translator(Export(survey, method, structure, leaves, frozenset())).program()
        family.failed.update(failed)  # only now is it known that the inputs were not to blame
        return program


def _kept(cache: OrderedDict[Hashable, T], key: Hashable, make: Callable[[], T]) -> T:
    found = cache[key] = cache.pop(key, None) or make()
    if len(cache) > _MOST_KEPT:
        cache.popitem(last=False)
    return found


def _compiling(make: Callable[[], T]) -> T:
    """Counts the time as compiling. A capture must not take the model's PyTorch code for part of the step."""
    device, started = runtime.current(), time.perf_counter()
    if (observer := sys.getprofile() if device.stream.trace is not None else None) is not None:
        sys.setprofile(None)
    try:
        return make()
    finally:
        device.counters.compile += time.perf_counter() - started
        if observer is not None:
            sys.setprofile(observer)

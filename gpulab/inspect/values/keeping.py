"""`gl.values`: keeps each op's result and gradient."""

from __future__ import annotations

import functools
import math
import warnings
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.errors import type_name
from gpulab.graph import no_grad
from gpulab.inspect.text import code_at, counted, place_label, shorten, text_table
from gpulab.inspect.values.observing import WEIGHTS, Call, Site, Watcher
from gpulab.nn.module import Module
from gpulab.runtime.memory.pool import format_bytes
from gpulab.runtime.origin import users_line
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Shape, Tensor, allocate, dense_strides

Layers: TypeAlias = str | Module | Iterable[str | Module] | None
Names: TypeAlias = str | Iterable[str] | None

BUDGET = 2**30
_MOST_PRINTED = 200
_PRODUCTS = {"matmul", "bmm", "baddbmm", "mm", "einsum"}
# What may come between the softmax of hand-written attention and its product with the values, apart from views.
_ON_THE_WAY = {"dropout", "to", "cast", "type_as", "reshape", "contiguous", "clone", "mul", "masked_fill", "nan_to_num"}


@dataclass(eq=False, repr=False)
class Op:
    """One result of an op: `value`, and `grad` once a backward pass has reached it.

    `label` is unique among those of its block. `count` is how often the line had called this op before in the same
    layer and pass, and `output` is which of the op's results it is. `is_attention` marks attention's weights.
    """

    name: str
    layer: str
    file: str
    line: int
    label: str
    shape: Shape
    dtype: DType
    count: int
    output: int
    site: Site
    calls_outside: Counter[Site]
    modules: list[weakref.ref[Module]]
    is_attention: bool = False
    grad: Tensor | None = None
    _value: Tensor | None = None

    @property
    def is_kept(self) -> bool:
        """False if the budget had no room for it. It can still be patched."""
        return self._value is not None

    @property
    def value(self) -> Tensor:
        if self._value is None:
            raise LookupError(f"values: {self.label} did not fit the budget; raise budget=, or choose layer= or name=")
        return self._value

    @property
    def place(self) -> str:
        return place_label(self.file, self.line)

    @property
    def code(self) -> str:
        return code_at(self.file, self.line)

    def __repr__(self) -> str:
        return f"<{self.label} {self.shape} {self.dtype.name} at {self.place}>"


class _Filter:
    def __init__(self, layer: Layers, name: Names) -> None:
        self._layers, self._names = _listed("layer", layer, (str, Module)), _listed("name", name, (str,))

    def takes(self, name: str, layer: str, modules: Iterable[Module | None]) -> bool:
        def is_inside(wanted: str | Module) -> bool:
            if isinstance(wanted, Module):
                return any(module is wanted for module in modules)
            return fnmatchcase(path, wanted) or fnmatchcase(path, f"{wanted}.*")

        path = layer.partition("#")[0]  # a probe step numbers a layer's calls
        is_named = self._names is None or any(fnmatchcase(name, wanted) for wanted in self._names)
        return is_named and (self._layers is None or any(map(is_inside, self._layers)))


def _listed(keyword: str, given: Any, kinds: tuple[type, ...]) -> list[Any] | None:
    if given is None:
        return None
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, kinds) else [given]
    for each in listed:
        if not isinstance(each, kinds):
            expected = "a name or a gpulab module" if Module in kinds else "an op's name"
            raise TypeError(f"values: {keyword} is {expected}, or a list of them, not a {type_name(each)}")
    if Module in kinds:  # a list of layers is never called itself
        listed += [inner for each in listed if isinstance(each, Module) for inner in each.children()]
    return listed


class Values(Watcher):
    """The results of the ops that ran in a block, in order. `seen["blocks.0.attn:softmax"]` finds one by its label."""

    def __init__(self, layer: Layers, name: Names, budget: float) -> None:
        super().__init__()
        if not isinstance(budget, (int, float)) or not budget >= 0:
            raise ValueError(f"values: the budget is a number of bytes, such as 2**30, not {budget!r}")
        self.ops: list[Op] = []
        self.budget: float = budget
        self.nbytes: int = 0  # with room for the gradients
        self._filter: _Filter = _Filter(layer, name)
        self._labels: Counter[str] = Counter()
        self._passed_over: dict[tuple[str, str], None] = {}
        self._copies: dict[tuple[int, int, DType], Tensor] = {}  # of whole storages, by serial and version
        self._softmaxes: dict[int, Op] = {}  # by the serial of each storage that has come from one

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._copies.clear()
        self._softmaxes.clear()
        if not any(error) and (trouble := self.caveat):
            warnings.warn_explicit(f"values: {trouble}", UserWarning, *users_line())

    @property
    def caveat(self) -> str:
        if self._passed_over and not self.ops:
            layers, names = (
                ", ".join(filter(None, dict.fromkeys(each))) for each in zip(*self._passed_over, strict=True)
            )
            return f"No op fits the filter. Names: {shorten(names, 300)}. Layers: {shorten(layers, 300) or 'none'}."
        if dropped := sum(not op.is_kept for op in self.ops):
            share = f"{dropped:,} of {counted(len(self.ops), 'value')}"
            return f"{share} did not fit {format_bytes(self.budget)}. Raise the budget, or choose layers or names."
        return ""

    @property
    def attention(self) -> list[Op]:
        """The weights of each attention, fused or written by hand."""
        return [op for op in self.ops if op.is_attention]

    def select(self, layer: Layers = None, name: Names = None) -> list[Op]:
        """The ops that `gl.values` would have kept with these filters."""
        wanted = _Filter(layer, name)
        return [op for op in self.ops if wanted.takes(op.name, op.layer, [module() for module in op.modules])]

    def __getitem__(self, label: str) -> Op:
        if not isinstance(label, str):
            raise TypeError(f"values: takes an op's label, not a {type_name(label)}; the list is in .ops")
        for op in self.ops:
            if op.label == label:
                return op
        raise KeyError(f"there is no op {label!r}; there are: {shorten(', '.join(op.label for op in self.ops), 400)}")

    def see(self, call: Call, results: list[Tensor]) -> list[Tensor]:
        self._follow_softmax(call, results)
        if self._takes(call):
            count = self.number(call.site)
            made = {i: x for i, x in enumerate(results) if x not in call.inputs or call.has_changed(x)}
            label = self._label(call) if made else ""
            for output, x in made.items():
                op = self._add(call, label + f"[{output}]" * (len(results) > 1), x.shape, x.dtype, count, output)
                self._keep(op, x)
                if op.name == "softmax" and x.ndim > 1:
                    self._softmaxes[x.storage.serial] = op
        return results

    def wants_weights(self, call: Call, shape: Shape) -> bool:
        with_gradient = any(x.requires_grad for x in call.inputs)
        return self._takes(call) and self.nbytes + 4 * math.prod(shape) * (1 + with_gradient) <= self.budget

    def miss_weights(self, call: Call, shape: Shape) -> None:
        if self._takes(call):
            self._add(call, self._label(call), shape, dtypes.float32, self.number(call.site), 0)

    def _takes(self, call: Call) -> bool:
        if not (is_taken := self._filter.takes(call.site.name, call.origin.layer, call.modules)):
            self._passed_over[call.origin.layer, call.site.name] = None
        return is_taken

    def _label(self, call: Call) -> str:
        label = f"{call.origin.layer}:{call.site.name}".removeprefix(":")
        self._labels[label] += 1
        return label + f"#{self._labels[label]}" * (self._labels[label] > 1)

    def _add(self, call: Call, label: str, shape: Shape, dtype: DType, count: int, output: int) -> Op:
        (file, line, layer, _), site, modules = call.origin, call.site, list(map(weakref.ref, call.modules))
        op = Op(site.name, layer, file, line, label, shape, dtype, count, output, site, self._outside, modules)
        op.is_attention = site.name == WEIGHTS
        self.ops.append(op)
        return op

    def _keep(self, op: Op, x: Tensor) -> None:
        """A copy, since x may be changed in place later. Views of one result share it."""
        key = x.storage.serial, x.storage.version, x.dtype
        whole, has_gradient = self._copies.get(key), x.requires_grad and x.node is not None
        needed = x.nbytes * ((whole is None) + has_gradient)
        if self.nbytes + needed > self.budget:
            return
        self.nbytes += needed
        if whole is not None:
            op._value = Tensor(whole.storage, x.dtype, x.shape, x.strides, x.offset)
        else:
            op._value = copy(x, out=allocate(x.shape, x.dtype, dense_strides(x.shape, x.strides)), name="keep")
            is_alike = all(n == 1 or a == b for n, a, b in zip(x.shape, x.strides, op._value.strides, strict=True))
            if is_alike and x.nbytes == x.storage.nbytes:
                self._copies[key] = op._value
        if has_gradient:
            x.register_hook(functools.partial(_add_gradient, weakref.ref(op)))

    def _follow_softmax(self, call: Call, results: list[Tensor]) -> None:
        """A softmax is attention's if it goes on into a product."""
        for op in filter(None, [self._softmaxes.get(x.storage.serial) for x in call.inputs]):
            if call.site.name in _PRODUCTS:
                op.is_attention = True
            elif call.site.name in _ON_THE_WAY:
                self._softmaxes[results[0].storage.serial] = op

    def __repr__(self) -> str:
        rows = [[op.label, op.shape, op.dtype.name, op.place, shorten(op.code, 60)] for op in self.ops[:_MOST_PRINTED]]
        rest = f"and {len(self.ops) - _MOST_PRINTED:,} more\n" * (len(self.ops) > _MOST_PRINTED)
        return f"{text_table(['op', 'shape', 'type', 'line', 'code'], rows)}\n{rest}{self.caveat}".rstrip()


def _add_gradient(reference: weakref.ref[Op], gradient: Tensor) -> None:
    if (op := reference()) is not None:
        with no_grad():
            op.grad = copy(gradient, name="keep") if op.grad is None else op.grad + gradient


def values(layer: Layers = None, name: Names = None, budget: float = BUDGET) -> Values:
    """Keeps the result of each op in a block, and its gradient when `backward()` runs, in the block or later.

        with gl.values(layer="blocks.*.attn", name="softmax") as seen:
            model(x).sum().backward()
        op = seen.ops[0]                        # op.name, op.layer, op.line, op.value, op.grad

    `layer` is a module or its path, and takes in the layers inside it. `name` is an op's. Both may be lists, and may
    have `*` in them. An op that does not fit `budget`, the bytes for values and gradients, is listed without them.
    """
    return Values(layer, name, budget)

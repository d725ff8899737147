"""Makes up calls of a kernel: at awkward sizes for checking, and at a large one for timing."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.errors import ShaderError
from gpulab.kernels import arguments
from gpulab.kernels.kernel import Kernel
from gpulab.ops.creation import tensor
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler.sizes import infer_sizes
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Shape, Tensor

Inputs = Callable[..., Mapping[str, Any]]
Sizes = dict[str, int]
Ranges = dict[str, tuple[float, float]]  # for made-up floats that cannot be standard normal

# Round sizes show that the idea is right. Those beside them, and the primes, leave a workgroup or a tile part full.
_LENGTHS = (1, 2, 3, 31, 64, 255, 256, 257, 1000, 1024, 4099)
_MIXES = ((1,), (2, 3, 5), (16,), (17, 33, 7), (37, 21, 50), (64,), (65, 63, 47), (131, 137, 35))
_LONG, _SHORT = 1031, (3, 2, 1)
_MOST_WORK = 1 << 20  # the product of a check's sizes


@dataclass(frozen=True)
class Example:
    """The arguments of one call, and the sizes that they were made for."""

    sizes: Sizes
    given: dict[str, Any]
    made_up: list[str] = field(default_factory=list)  # the float tensors and constants that are random

    @property
    def label(self) -> str:
        return " ".join(f"{name}={size}" for name, size in self.sizes.items()) or "the given tensors"

    def within(self, ranges: Ranges) -> Example:
        """The same call with some of its made-up floats drawn evenly from these ranges."""
        given = dict(self.given)
        for name in ranges.keys() & self.made_up:
            random, old = np.random.default_rng([self.made_up.index(name), *self.sizes.values()]), given[name]
            values = random.uniform(*ranges[name], np.shape(old)).astype(np.float32)
            given[name] = tensor(values, old.dtype) if isinstance(old, Tensor) else values.tolist()
        return replace(self, given=given)

    def fresh(self, kernel: Kernel) -> dict[str, Any]:
        """The arguments, with a copy of each tensor that the kernel writes."""
        return self.given | {name: copy(self.given[name]) for name in kernel.written if name in self.given}


class Examples:
    """`inputs` takes sizes and returns arguments. `fixed` has arguments too, and for a size a number or a list.

    Inputs that neither gives are random, in the shapes that the kernel declares.
    """

    def __init__(self, kernel: Kernel, inputs: Inputs | None, fixed: Mapping[str, Any]) -> None:
        if not isinstance(kernel, Kernel):
            raise TypeError(f"needs a gl.Kernel, not {arguments.describe(kernel)}")
        self.kernel, self.inputs = kernel, inputs
        if inputs is not None and not callable(inputs):
            raise TypeError(
                f"{kernel.name}: inputs is a function from sizes to a dict of arguments, not "
                f"{arguments.describe(inputs)}; give fixed tensors by their own names"
            )
        self.wanted = list(inspect.signature(inputs).parameters) if inputs else []
        if not (inputs or kernel.declared.operands or fixed.keys() & kernel.roles.keys()):
            self.inputs, self.wanted = self._vectors, [self._length_name(fixed)]
        self.names = list(dict.fromkeys([*self.wanted, *_sizes_to_choose(kernel, fixed)]))
        with arguments.blamed_on(kernel.name):
            arguments.refuse_unknown(fixed, list(dict.fromkeys([*kernel.names, *self.names])))
            fixed = {name: size for name, size in kernel.declared.defaults.items() if name in self.names} | dict(fixed)
            self.chosen = {
                name: [arguments.as_size(name, size) for size in listed(fixed[name])]
                for name in self.names
                if name in fixed
            }
            if empty := [name for name, sizes in self.chosen.items() if not sizes]:
                raise ValueError(f"{empty[0]} has no size to try")
        self.fixed = self._on_device({name: value for name, value in fixed.items() if name not in self.chosen})
        self.free = [name for name in self.names if name not in self.chosen]

    def awkward(self) -> list[Example]:
        """Calls at sizes that bring out mistakes at the edges, the smallest first."""
        found: dict[str, Example] = {}
        for mix in _awkward_sizes(len(self.free)):
            # A size such as `n - taps + 1` rules some orders out.
            for sizes, mirrored in zip(self._with_chosen([mix]), self._with_chosen([mix[::-1]]), strict=True):
                if example := self._make(sizes) or self._make(mirrored):
                    found.setdefault(example.label, example)
        if not found:
            raise ShaderError(f"{self.kernel.name}: at these sizes one of its tensors would have no elements")
        return sorted(found.values(), key=lambda example: math.prod(example.sizes.values()))

    def large(self) -> Example:
        """One call that keeps the device busy, though not for long even if the kernel is naive."""
        elements, work = (1 << 18, 1 << 22) if runtime.current().info.is_software else (1 << 24, 1 << 30)
        return self._largest("time", elements, work)

    def small(self) -> Example:
        """One call with several subgroups and tiles along each axis, whose tensors can still be drawn."""
        given = math.prod(sizes[0] for sizes in self.chosen.values())
        return self._largest(
            "trace", math.inf, given * (1024 if len(self.names) == 1 else 64 ** min(len(self.free), 3))
        )

    def _largest(self, verb: str, elements: float, work: int) -> Example:
        if several := [name for name, sizes in self.chosen.items() if len(sizes) != 1]:
            name, given = several[0], self.chosen[several[0]]
            raise ValueError(
                f"{self.kernel.name}: is {verb}d at one size, but {name} has {len(given)} values; "
                f"run it once for each, as with {name}={given[0]}"
            )
        if empty := [name for name, sizes in self.chosen.items() if sizes == [0]]:
            raise ValueError(f"{self.kernel.name}: with {empty[0]}=0 there is nothing to {verb}")
        for size in (1 << power for power in reversed(range(25))):
            (sizes,) = self._with_chosen([(size,) * len(self.free)])
            counts = [math.prod(shape) for shape in self._shapes(sizes).values()] or [math.prod(sizes.values())]
            if max(counts) <= elements and math.prod(sizes.values()) <= work:
                break
        if example := self._make(sizes):
            return example
        raise ShaderError(f"{self.kernel.name}: at {sizes} one of its tensors would have no elements")

    def _with_chosen(self, mixes: list[tuple[int, ...]]) -> Iterator[Sizes]:
        for mix, chosen in itertools.product(mixes, itertools.product(*self.chosen.values())):
            sizes = dict(zip([*self.free, *self.chosen], mix + chosen, strict=True))
            yield {name: sizes[name] for name in self.names}

    def _shapes(self, sizes: Sizes) -> dict[str, Shape]:
        values = self.kernel.constants | self.fixed | sizes
        return {name: tuple(dim(values) for dim in each.dims) for name, each in self.kernel.declared.operands.items()}

    def _make(self, sizes: Sizes) -> Example | None:
        kernel, random = self.kernel, np.random.default_rng(list(sizes.values()))
        made = self.inputs(**{name: sizes[name] for name in self.wanted}) if self.inputs else {}
        if not isinstance(made, Mapping):
            raise TypeError(f"{kernel.name}: inputs must return a dict of arguments, not {arguments.describe(made)}")
        given = self._on_device(made) | self.fixed
        theirs = set(self.fixed if self.inputs == self._vectors else given)
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        told = kernel.constants | {name: value for name, value in given.items() if name not in tensors}
        told |= {name: sizes[name] for name in self.chosen}
        with arguments.blamed_on(kernel.name):
            infer_sizes(kernel.declared.operands, {name: x.shape for name, x in tensors.items()}, told)
        sizes = sizes | {name: told[name] for name in self.names if name in told and name in kernel.declared.sizes}
        for name, shape in self._shapes(sizes).items():
            if min(shape, default=1) < min([1, *sizes.values()]):
                return None
            if name not in given and name not in kernel.allocated:
                given[name] = _random(
                    random, shape, kernel.declared.operands[name].dtype, min(sizes.values(), default=2)
                )
        for each in kernel.interface.constants:
            if each.kind == "float" and each.name not in given and each.name not in kernel.declared.defaults:
                given[each.name] = random.uniform(0.5, 1.5, len(each.words)).astype(np.float32).squeeze().tolist()
        given |= {name: size for name, size in sizes.items() if name in kernel.pushed and name not in given}
        if missing := [name for name in kernel.pushed if name not in given and name not in kernel.declared.defaults]:
            raise ShaderError(f"{kernel.name}: cannot make up a value for {missing[0]}; give one, as in {missing[0]}=1")
        floats = [each.name for each in kernel.interface.constants if each.kind == "float"]
        floats += [name for name, x in given.items() if isinstance(x, Tensor) and x.dtype.is_floating_point]
        made_up = [name for name in floats if name in given.keys() - theirs and kernel.roles.get(name) != "output"]
        return Example(sizes, given, made_up)

    def _on_device(self, given: Mapping[str, Any]) -> dict[str, Any]:
        found = dict(given)
        with arguments.blamed_on(self.kernel.name):
            for binding in self.kernel.interface.bindings:
                if binding.name in given:
                    found[binding.name] = arguments.as_operand(binding, "input", given[binding.name]).detach()
        return found

    def _length_name(self, fixed: Mapping[str, Any]) -> str:
        whole = [each.name for each in self.kernel.interface.constants if each.kind in ("int", "uint")]
        unset = [name for name in whole if name not in fixed] or whole
        if len(unset) > 1 or self.kernel.interface.workgroup[1] > 1:
            raise ShaderError(
                f"{self.kernel.name}: cannot tell the shapes of its buffers. Declare them, as in `input float "
                "x[rows][columns];`, or give inputs=, a function from sizes to a dict of the call's arguments"
            )
        return unset[0] if unset else "n"

    def _vectors(self, **sizes: int) -> dict[str, Any]:
        """For a shader that declares no shapes: buffers of one length, and a thread for each element."""
        (length,) = sizes.values()
        random = np.random.default_rng(length)
        made: dict[str, Any] = {}
        for each in self.kernel.interface.bindings:
            count = (each.least_bytes + length * each.stride) // each.dtypes[0].itemsize
            made[each.name] = _random(random, (count,), each.dtypes[0], length)
        has_grid = {"threads", "groups"} & {*self.fixed, *self.kernel.declared.formulas}
        return made if has_grid else made | {"threads": length}


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple, range, np.ndarray)) else [value]


def _sizes_to_choose(kernel: Kernel, fixed: Mapping[str, Any]) -> list[str]:
    """A size that only absent operands have may keep a default of 0, and still leave work to do."""
    declared = kernel.declared
    used = {name for operand in declared.operands.values() for dim in operand.dims for name in dim.names}
    return [name for name in declared.sizes if name in used or name in fixed or declared.defaults.get(name) != 0]


def _awkward_sizes(count: int) -> list[tuple[int, ...]]:
    if count < 2:
        return [(length,) * count for length in _LENGTHS[: None if count else 1]]
    mixes = [[mix[axis % len(mix)] for axis in range(count)] for mix in _MIXES]
    mixes += [[_LONG if axis == long else _SHORT[axis % 3] for axis in range(count)] for long in range(count)]
    for mix in mixes:
        while math.prod(mix) > _MOST_WORK:
            mix[mix.index(max(mix))] //= 2
    return [tuple(mix) for mix in mixes]


def _random(random: np.random.Generator, shape: Shape, dtype: DType, bound: int) -> Tensor:
    """Integers stay below every size, so they can serve as indices."""
    if dtype.is_floating_point:
        return tensor(np.asarray(random.standard_normal(shape, np.float32)), dtype)
    return tensor(random.integers(0, 2 if dtype is dtypes.bool else max(bound, 1), shape), dtype)

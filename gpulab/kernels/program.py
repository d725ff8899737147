"""A kernel compiled for one device and one choice of constants, and its dispatch."""

from __future__ import annotations

import functools
import math
import re
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpulab import dtypes
from gpulab.errors import LimitError, ShaderError
from gpulab.kernels import reflection
from gpulab.kernels.instrumenting import find_stops
from gpulab.kernels.listing import Listing
from gpulab.kernels.reflection import Binding, Interface
from gpulab.kernels.sanitizer import Sanitizer
from gpulab.kernels.stand_ins import stand_in, write_back
from gpulab.runtime.compiler import codegen, frame, watchdog
from gpulab.runtime.compiler.declarations import ONE_AXIS, THREAD_COUNT, Declarations
from gpulab.runtime.compiler.dispatch import Call, make_node
from gpulab.runtime.compiler.expressions import scalar
from gpulab.runtime.compiler.lowering import Slot, lower
from gpulab.runtime.compiler.scanning import locate, without_comments
from gpulab.runtime.compiler.shaders import Shader
from gpulab.runtime.compiler.sizes import Grid
from gpulab.runtime.compiler.views import View, collapse
from gpulab.runtime.memory.pool import ALIGNMENT
from gpulab.runtime.spirv import specialization
from gpulab.runtime.spirv.module import Module, Op
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.runtime.vulkan.executables import DriverReport
from gpulab.runtime.vulkan.pipelines import Pipelines, Wanted, compile_glsl
from gpulab.tensors.launch import dispatch
from gpulab.tensors.mapping import layout_of
from gpulab.tensors.tensor import Tensor, allocate

_REMEMBERED_FOLDS = 16
# Words in a refusal, and what to look for in the text.
_CAUSES = {
    "uses double": r"\b(double|dvec\d|\d[\d.]*lf)\b",
    "64-bit": r"\bu?int64_t\b",
    "float atomics": r"\batomic[A-Z]",
    "a workgroup has": r"local_size",
    "SUBGROUP_SIZE": r"local_size",
    "shared memory": r"\bshared\b",
    "uniform block": r"\buniform\b",
}


class Build(NamedTuple):
    """What a program is compiled for, beyond its text and its device."""

    constants: tuple[tuple[str, Any], ...] = ()
    guard: bool = True
    watch: bool = False
    edits: tuple[tuple[str, str], ...] = ()  # of built-in files, which it may include


# For whoever meets a dispatch, and wants the text behind it.
PROGRAMS: weakref.WeakValueDictionary[Shader, Program] = weakref.WeakValueDictionary()


class Program:
    """A kernel in its two forms, which one generator writes from the same text.

    The standalone form has every operand as an array. It gives the interface and the compile errors, and the sanitizer
    watches it. The fusible form reaches what it can through accessors, and runs wherever it means the same.
    """

    def __init__(self, name: str, listing: Listing, info: DeviceInfo, build: Build) -> None:
        self.name, self.listing, self.info, self.build = name, listing, info, build
        self.declared = declared = listing.parse(name)
        text, slots = lower(declared, dict(build.constants), only_arrays=True)
        is_own = re.search(r"(#define|\bu?int)\s+SUBGROUP_SIZE\b", declared.own_code)
        needs_size = "SUBGROUP_SIZE" in declared.code and "subgroups" in info.features and not is_own
        constants, size = tuple(declared.all_constants().items()), info.subgroup_size if needs_size else 0
        self._arrays = Shader(name, text, slots, constants, declared, checked=build.guard, subgroup_size=size)
        self._standalone = functools.lru_cache(_REMEMBERED_FOLDS)(self._compile)
        self._fusible: dict[bool, Shader | None] = {}  # once it has been tried, for short work and for long
        self.folds: weakref.WeakKeyDictionary[Shader, Grid | None] = weakref.WeakKeyDictionary()  # of standalone forms
        self._standalone(None)

    @property
    def standalone(self) -> Shader:
        """Its complete form, for a grid within the device's limits."""
        return self._standalone(None)

    def driver_report(self, pipelines: Pipelines) -> DriverReport:
        shader = self.standalone
        views = tuple(View(i, dtypes.int32, 0, ()) for i in range(len(shader.slots)))
        call = Call(self.name, shader, views, tuple((word, 0) for word, _ in shader.constants), (1, 1, 1), 0)
        assembly = codegen.assemble(make_node(0, call, tuple(range(len(views)))), self.info, False)
        return pipelines.reports([Wanted(shader, assembly)])[0]

    def _compile(self, fold: Grid | None) -> Shader:
        name, listing, declared, build = self.name, self.listing, self.declared, self.build
        try:
            with_prelude = bool(declared.operands) or "#include" in without_comments(listing.text)
            glsl = codegen.standalone(self._arrays, self.info, fold, build.watch, with_prelude)
            module = Module(compile_glsl(glsl, lines=build.watch))
        except ShaderError as error:
            raise listing.explain(name, str(error)) from None
        try:
            self.specialisable = specialization.specialisation_constants(module)
            specialization.specialise(module, dict(build.constants))
            self.interface = interface = _as_declared(reflection.reflect(module), declared)
            reflection.check_limits(module, interface, self.info)
            if (size := self._arrays.subgroup_size) and interface.workgroup[0] % size:
                raise LimitError(f"uses SUBGROUP_SIZE, so local_size_x must be a multiple of {size}")
            if all(binding.role == "input" for binding in interface.bindings) and not declared.operands:
                raise ShaderError("writes to no buffer")
        except (ShaderError, LimitError) as error:
            causes = (re.search(code, declared.own_code) for words, code in _CAUSES.items() if words in str(error))
            cause = next(causes, None)
            excerpt = f"\n{listing.excerpt(*locate(declared.text, cause.start()))}" if cause else ""
            raise type(error)(f"{name}: {error}{excerpt}") from None
        if declared.body is not None and (misfit := _unfit_for_a_body(module, interface, declared)):
            raise listing.error_at(name, *locate(declared.text, misfit[0]), misfit[1])
        self.sanitizer = Sanitizer(module, interface, declared.orders_subgroups) if build.watch else None
        slots = tuple(Slot(each.name, each.role, "float", (), frozenset()) for each in interface.bindings)
        words = tuple((f"word {i}", "uint") for i in range(interface.push_words))
        shader = replace(self._arrays, text=glsl, slots=slots, constants=words, declared=None, spirv=module.assemble())
        PROGRAMS[shader], self.folds[shader] = self, fold
        return shader

    def _lower(self, values: Mapping[str, Any], is_long: bool) -> Shader | None:
        """The fusible form, if there is one. `values` are those of any call."""
        declared, roles = self.declared, {each.name: each.role for each in self.interface.bindings}
        if roles.keys() != declared.operands.keys() or "push_constant" in declared.code:
            return None  # it has buffers or constants in plain GLSL, or the sanitizer's
        chosen = dict(self.build.constants)
        specialised = {name: chosen.get(name, default) for name, (_, _, default) in self.specialisable.items()}
        text, slots = lower(declared, specialised | chosen)
        if all(slot.buffers for slot in slots) and not is_long:
            return None  # nothing could be fused, and it need not run in pieces
        slots = tuple(replace(slot, access=roles[slot.name]) if slot.buffers else slot for slot in slots)
        changed = tuple(pair for pair in chosen.items() if pair[0] in specialised)
        shader = replace(self._arrays, text=text, slots=slots, specialisation=changed)
        views = tuple(
            View(i, declared.operands[slot.name].dtype, 0, collapse([(math.prod(slot.sizes(values)), 1)]))
            for i, slot in enumerate(slots)
        )
        call = Call(self.name, shader, views, tuple(_constants(shader, values).items()), (1, 1, 1), 0)
        try:
            compile_glsl(codegen.assemble(make_node(0, call, tuple(range(len(views)))), self.info, False).source)
        except ShaderError:  # it changes `i` in a function, say, or has a name that the accessors need
            return None
        PROGRAMS[shader] = self
        return shader

    def _fusible_for(self, tensors: Mapping[str, Tensor], values: Mapping[str, Any], is_long: bool) -> Shader | None:
        """The fusible form, unless this call breaks what it takes for granted."""
        if not all(x.numel() for x in tensors.values()):
            return None
        if is_long not in self._fusible:
            self._fusible[is_long] = self._lower(values, is_long)
        if (shader := self._fusible[is_long]) is None:
            return None
        buffers = [x.storage.buffer for x in tensors.values()]
        for slot in shader.slots:
            if slot.access != "input":
                x = tensors[slot.name]
                if buffers.count(x.storage.buffer) > 1 or (slot.prefix and values[THREAD_COUNT] != x.numel()):
                    return None
        return shader

    def dispatch(
        self, tensors: Mapping[str, Tensor], values: Mapping[str, Any], push: list[int], grid: Grid, flops: int
    ) -> None:
        """Adds the dispatch to the stream, between copies of the tensors that cannot be reached as they lie."""
        if shader := self._fusible_for(tensors, values, flops > watchdog.longest_dispatch(self.info)):
            arguments = _constants(shader, values)
        else:
            fold = None if 0 in grid or frame.fits(grid, self.info) else grid
            shader, grid = self._standalone(fold), frame.folded(grid, self.info.groups) if fold else grid
            arguments = {word: bits for (word, _), bits in zip(shader.constants, push, strict=True)}
        stand_ins = []
        for binding, slot in zip(self.interface.bindings, shader.slots, strict=True):
            x = bound = tensors[binding.name]
            if not x.numel():
                bound = allocate((1,), dtypes.bool)  # Vulkan binds no empty range; one byte holds no element
            elif not (_can_access(slot, x) if shader.has_accessors and not slot.buffers else _can_bind(binding, x)):
                bound = stand_in(self.name, binding, x)
                stand_ins += [(binding, bound, x)] * (binding.role != "input")
            arguments[slot.name] = bound
        dispatch(shader, self.name, grid, flops, arguments)
        for binding, bound, x in stand_ins:
            write_back(self.name, binding, bound, x)


def _constants(shader: Shader, values: Mapping[str, Any]) -> dict[str, Any]:
    """In a form that tells all values apart, as keys: 0.0 equals -0.0, and a NaN nothing."""
    found: dict[str, Any] = {}
    for name, kind in shader.constants:
        value = values[name]
        if "vec" in kind:
            found[name] = tuple(scalar(each, codegen.COMPONENTS[kind[0]]) for each in np.ravel(value).tolist())
        else:
            found[name] = scalar(value, kind) if kind == "float" else int(value)
    return found


def _as_declared(interface: Interface, declared: Declarations) -> Interface:
    """The compiled code knows an operand by its array's name, and an int64 as two words."""
    bindings = []
    for binding in interface.bindings:
        operand = declared.operands.get(binding.name) or declared.operands.get(binding.name.removeprefix("data_"))
        binding = replace(binding, name=operand.name) if operand else binding
        is_wide = operand and operand.type == "int64"
        bindings.append(replace(binding, type="int64", dtypes=(dtypes.int64,)) if is_wide else binding)
    return replace(interface, bindings=tuple(bindings))


def _can_access(slot: Slot, x: Tensor) -> bool:
    """Accessors take any strides and convert, but do not check that a whole number fits."""
    return x.dtype.kind == slot.kind and (slot.access == "input" or x.dtype is not dtypes.uint8)


def _unfit_for_a_body(module: Module, interface: Interface, declared: Declarations) -> tuple[int, str] | None:
    """What takes a `main` of the user's own, and where it stands."""
    code, body = declared.own_code, declared.body or 0
    if not code[body:].strip():
        advice = "after the declarations, say what thread i does, or name a function `main`"
        return len(code.rstrip()) - 1, f"has no statement to run; {advice}"
    if interface.workgroup[1:] != (1, 1):
        return max(code.find("local_size"), 0), ONE_AXIS
    if any(each[0] == Op.BARRIER for each in module.code):
        waiting = {"barrier", "subgroupBarrier", *(callee for _, callee in find_stops(module).values() if callee)}
        call = re.compile(rf"\b({'|'.join(waiting)})\s*\(").search(code, body)
        return (
            call.start() if call else body,
            "a body's spare threads return at once, and would miss its barrier; write `void main()`",
        )
    return None


def _can_bind(binding: Binding, x: Tensor) -> bool:
    if x.dtype not in binding.dtypes or not x.is_contiguous() or layout_of(x)[1] * x.dtype.itemsize % ALIGNMENT:
        return False
    # The guards are exact to a word, and for a binding that is smaller than one of its elements, to that element.
    is_fenced = x.nbytes % 4 == 0 and x.nbytes >= ALIGNMENT
    return binding.role == "input" or is_fenced or x.nbytes == x.storage.buffer.nbytes

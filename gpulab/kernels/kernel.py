"""`gl.Kernel`: the user's GLSL as a callable over tensors."""

from __future__ import annotations

import functools
import math
import os
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpulab.dtypes import DType
from gpulab.errors import LimitError, ShaderError
from gpulab.graph import needs_gradient, record
from gpulab.kernels import arguments, remembered, summary
from gpulab.kernels.diagnosis import diagnose
from gpulab.kernels.listing import Listing, normalised
from gpulab.kernels.program import Build, Program
from gpulab.kernels.reflection import Interface
from gpulab.kernels.stand_ins import unsigned
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler import shaders
from gpulab.runtime.compiler.declarations import THREAD_COUNT
from gpulab.runtime.compiler.sizes import Grid, declared_extent, declared_flops, grid_of
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.runtime.vulkan.executables import DriverReport
from gpulab.tensors.tensor import Shape, Tensor, allocate
from gpulab.tuning import store

_REMEMBERED_PROGRAMS = 128
_REMEMBERED_LAUNCHES = 256


@dataclass(frozen=True)
class Launch:
    """A call with everything worked out. `tensors` has the outputs too, and `values` the sizes and constants."""

    program: Program
    tensors: dict[str, Tensor]
    values: dict[str, Any]
    push: list[int]
    grid: Grid
    flops: int

    def run(self, **extra: Tensor) -> None:
        self.program.dispatch(self.tensors | extra, self.values, self.push, self.grid, self.flops)


@dataclass(frozen=True)
class _NoBackward:
    name: str

    def __call__(self, *gradients: Tensor) -> None:
        raise RuntimeError(f"backward: the kernel {self.name} has none; pair it by gl.differentiable({self.name}, ...)")


def _described(argument: tuple[str, Any]) -> Hashable:
    """All that a launch depends on in an argument, or None if that is not simple to say."""
    name, value = argument
    if isinstance(value, Tensor):
        return name, value.dtype, value.shape, value.strides
    return (name, repr(value)) if type(value) in (int, float, bool, tuple) else None


def _has_history(x: Tensor) -> bool:
    """Whether writing to x would spoil a gradient that could otherwise be had."""
    node = (x if x.base is None else x.base).node
    return needs_gradient(x) and not (node and isinstance(node.backward, _NoBackward))


class Kernel:
    """A compute shader that is called with tensors, by the shader's own names.

    `source` is GLSL or the path of a file. It is either a whole shader, whose buffers, push constants, specialisation
    constants and workgroup size are read from it:

        saxpy = gl.Kernel(glsl)
        saxpy(x=x, y=y, a=2.0, n=n, threads=n)        # or groups=; both take up to three numbers

    or a body with declarations, which runs once for each element `i` of its first output:

        scale = gl.Kernel("input float x[n]; output float y[n]; constant float a; y[i] = a * x[i];")
        y = scale(x, a=2.0)

    A call returns the tensors that the kernel writes. Specialisation constants and `#define NAME number` are arguments
    too, each value with its own pipeline. No index can reach another tensor, unless `guard` is False. Compile errors
    and wrong arguments raise `gl.ShaderError`.
    """

    def __init__(
        self, source: str | os.PathLike[str] | Listing, name: str | None = None, *, guard: bool = True
    ) -> None:
        if isinstance(source, os.PathLike) or (
            isinstance(source, str) and source.strip() and not {";", "\n", "{"} & set(source)
        ):
            path = Path(source).expanduser()
            source, name = Listing(normalised(path.read_text(encoding="utf-8")), str(path)), name or path.stem
        self.name = self.__name__ = name or "kernel"
        self.fixed: dict[str, Any] = {}  # by `specialise`
        self.on_tuned: Callable[[], None] | None = None
        self._family = weakref.WeakSet([self])  # it and all that `specialise` makes of it
        self._define(source if isinstance(source, Listing) else Listing(normalised(source)), guard)

    def _define(self, listing: Listing, guard: bool) -> None:
        """Sets all that follows from the text, or nothing if that does not compile."""
        try:
            compiled = functools.lru_cache(_REMEMBERED_PROGRAMS)(functools.partial(Program, self.name, listing))
            program = compiled(runtime.current().info, Build(guard=guard, edits=shaders.overrides()))
        except ShaderError as error:
            raise diagnose(self.name, listing) or error from None

        declared = program.declared
        self.listing, self.guard, self.declared, self._compile = listing, guard, declared, compiled
        self._failed_edit = ""
        self._launches: dict[Hashable, tuple[Launch, dict[str, tuple[Shape, DType]]]] = {}
        self._choices: dict[tuple[DeviceInfo, str], list[remembered.Choice]] = {}
        self._interface = program.interface
        self.roles = {each.name: each.role for each in program.interface.bindings}
        self.roles |= {name: operand.role for name, operand in declared.operands.items()}
        self._tunable = declared.defined_numbers()
        self._kinds = {name: "float" if isinstance(value, float) else "int" for name, value in self._tunable.items()}
        for key, (_, kind, default) in program.specialisable.items():
            self._tunable[key], self._kinds[key] = default, kind
        self.pushed = [each.name for each in program.interface.constants if each.name != THREAD_COUNT]
        self.allocated = [name for name, operand in declared.operands.items() if operand.role == "output"]
        self.written = [name for name, role in self.roles.items() if role != "input"]
        self.required = [name for name in [*self.roles, *self.pushed] if name not in [*self.allocated, *declared.sizes]]
        self._own_names = [*self.roles, *self.pushed, *self._tunable]
        self._grid_names = [name for name in ("threads", "groups") if name not in self._own_names]
        self.names = [*self._own_names, *self._grid_names]
        self.fixed = {name: value for name, value in self.fixed.items() if name in self._tunable}

    def edit(self, listing: Listing, *, guard: bool = True) -> None:
        """Gives the kernel a new text in place, so that whatever was made from it follows.

        If that does not compile, calls go on with the old text, but `refuse_stale` raises until an edit succeeds.
        """
        try:
            self._define(listing, guard)
        except BaseException as error:
            for kernel in self._family:
                kernel._failed_edit = str(error).removeprefix(f"{self.name}: ") or type(error).__name__
            raise
        for kernel in set(self._family) - {self}:
            kernel._define(listing, guard)
        runtime.renew_captures()

    def refuse_stale(self) -> None:
        """A verdict on the old text would be taken for one on the text that the user sees."""
        if self._failed_edit:
            raise ShaderError(
                f"{self.name}: its cell did not compile when it last ran; mend it and run it again. {self._failed_edit}"
            )

    def snapshot(self) -> Kernel:
        """The kernel as it is now, which later edits do not reach."""
        twin = object.__new__(Kernel)
        vars(twin).update(vars(self))
        return twin

    @property
    def interface(self) -> Interface:
        """Its buffers, push constants and workgroup, with the constants that `specialise` fixed."""
        return self.interface_with(self.fixed) if self.fixed else self._interface

    def interface_with(self, constants: dict[str, Any]) -> Interface:
        return self._program_with(constants).interface

    def driver_report(self) -> DriverReport:
        """Its registers, spills, shared memory and assembly, as far as the driver tells, with nothing fused into it."""
        stream = runtime.current().stream
        with stream.lock:
            return self._program_with(summary.in_use(self)[-1]).driver_report(stream.pipelines)

    def _program_with(self, constants: dict[str, Any]) -> Program:
        build = Build(self._changed(constants), self.guard, edits=shaders.overrides())
        return self._compile(runtime.current().info, build)

    @property
    def source(self) -> str:
        """The text as it was written."""
        return self.listing.text

    @property
    def constants(self) -> dict[str, Any]:
        """The constants that are compiled in, and that `tune` can sweep, with their values before any tuning."""
        return self._tunable | self.fixed

    @property
    def label(self) -> str:
        return " ".join([self.name, *(f"{name}={value}" for name, value in self.fixed.items())])

    def specialise(self, **constants: Any) -> Kernel:
        """The same kernel with other values for some of its `constants`."""
        variant = self.snapshot()
        with arguments.blamed_on(self.name):
            arguments.refuse_unknown(constants, self._tunable)
            variant.fixed = self.fixed | self.typed(constants)
        variant.interface_with(variant.fixed)  # values that the device cannot run are refused here
        self._family.add(variant)
        return variant

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        given = self.bind(positional, named)
        launch = self.prepare(given)
        inputs = [x for name, x in launch.tensors.items() if name not in self.written]
        if changed := [name for name in self.written if _has_history(launch.tensors[name])]:
            raise ShaderError(f"{self.name}: would overwrite {changed[0]}, which requires gradients; use gl.no_grad()")
        launch.run()
        results = self.results(launch, given)
        # Without this, backward would stop here in silence and leave the layers below untrained.
        record(self.name, [x if x.base is None else x.base for x in results], inputs, _NoBackward(self.name))
        return results[0] if len(results) == 1 else tuple(results)

    def results(self, launch: Launch, given: dict[str, Any]) -> list[Tensor]:
        """What a call that has run returns. A `uint` output that it made becomes int64, which holds all its values."""
        wide = [name for name in self.allocated if name not in given and self.declared.operands[name].type == "uint"]
        return [unsigned(launch.tensors[name]) if name in wide else launch.tensors[name] for name in self.written]

    def bind(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        """All arguments by name. Positional ones are the buffers that must be given, and then the constants."""
        if len(positional) > len(self.required):
            raise ShaderError(
                f"{self.name}: got {len(positional)} arguments, but takes only {', '.join(self.required)}"
            )
        given = dict(zip(self.required, positional, strict=False))
        if twice := given.keys() & named.keys():
            raise ShaderError(f"{self.name}: got {', '.join(sorted(twice))} both by position and by name")
        return given | named

    def prepare(self, given: dict[str, Any], *, guard: bool | None = None, watch: bool = False) -> Launch:
        """Checks a call's arguments and allocates its outputs, but runs nothing."""
        info = runtime.current().info
        build = Build(guard=self.guard if guard is None else guard, watch=watch, edits=shaders.overrides())
        key = (info, build, *self.fixed.items(), *map(_described, given.items()))
        if None not in key and (known := self._launches.get(key)):
            launch, outputs = known
            tensors = {name: x for name, x in given.items() if name in self.roles}
            tensors |= {name: allocate(*layout) for name, layout in outputs.items()}
            return Launch(launch.program, tensors, launch.values, launch.push, launch.grid, launch.flops)
        launch = self._work_out(given, info, build)
        if len(self._launches) >= _REMEMBERED_LAUNCHES:
            self._launches.clear()
        outputs = {name: (x.shape, x.dtype) for name, x in launch.tensors.items() if name not in given}
        self._launches[key] = replace(launch, tensors={}), outputs
        return launch

    def _work_out(self, given: dict[str, Any], info: DeviceInfo, build: Build) -> Launch:
        with arguments.blamed_on(self.name):
            arguments.refuse_unknown(given, self.names)
            if missing := [name for name in self.required if name not in given and name not in self.declared.defaults]:
                raise ShaderError(f"missing {', '.join(missing)}; it takes {', '.join(self.names)}")
            tensors = {
                each.name: arguments.as_operand(each, self.roles[each.name], given[each.name])
                for each in self.interface.bindings
                if each.name in given
            }
            chosen = self.typed(self.fixed) | (self.typed(given) or self.tuned_for(given))
            values = (
                self.declared.defaults
                | self._tunable
                | {name: given[name] for name in self.pushed if name in given}
                | chosen
            )
            for name in self.declared.sizes:
                if name in values:
                    values[name] = arguments.as_size(name, values[name])
            for name, shape in arguments.match_shapes(self.declared.operands, tensors, values).items():
                tensors[name] = allocate(shape, self.declared.operands[name].dtype)

            build = build._replace(constants=self._changed(chosen))
            program = self._compile(info, build)
            grid = self._grid(program, given, values)
            flops = declared_flops(self.declared, values)
            return Launch(program, tensors, values, arguments.pack_constants(program.interface, values), grid, flops)

    def signature(self, given: dict[str, Any]) -> tuple[str, int]:
        """What the best constants may depend on in a call, and how many elements it has."""
        operands = self.declared.operands
        shapes = {name: tuple(given[name].shape) for name in self.roles if name in given and name not in self.allocated}
        whole = [each.name for each in self.interface.constants if each.kind != "float"] + self._grid_names
        told = {size for name in shapes.keys() & operands.keys() for dim in operands[name].dims for size in dim.names}
        numbers = {name: arguments.as_text(given[name]) for name in whole if name in given and name not in told}
        return repr(shapes | numbers), sum(map(math.prod, shapes.values()))

    def choices(self) -> list[remembered.Choice]:
        """What `tune` has found for this kernel on the current device."""
        info = runtime.current().info
        key = info, self._tuned_text
        if key not in self._choices:
            self._choices[key] = remembered.load(store.path_for(self._tuned_text, info)) if self._tunable else []
        return self._choices[key]

    @property
    def _tuned_text(self) -> str:
        """What choices are stored under. Fixed constants may change the results, so such a variant has its own."""
        return self.source + "".join(f"\0{name}={value}" for name, value in sorted(self.fixed.items()))

    def tuned_for(self, given: dict[str, Any]) -> dict[str, Any]:
        """The constants that `tune` chose for a call like this one, if it has."""
        if not (choices := self.choices()):
            return {}
        choice = remembered.nearest(choices, *self.signature(given), given.keys().isdisjoint(self._grid_names))
        return self.typed(choice.constants) if choice else {}

    def remember(self, choice: remembered.Choice) -> bool:
        """Makes calls use a choice from now on. Says whether it could be saved for later sessions too."""
        info = runtime.current().info
        path = store.path_for(self._tuned_text, info)
        choices = remembered.merged([*self.choices(), *remembered.load(path), choice])
        self._choices[info, self._tuned_text] = choices
        self._launches.clear()
        runtime.renew_captures()
        if self.on_tuned:
            self.on_tuned()
        return remembered.save(path, choices)

    def as_code(self) -> str:
        """An expression that makes this kernel again."""
        text = f'"""\n{self.source.strip()}\n"""' if set('"\\').isdisjoint(self.source) else repr(self.source)
        constants = ", ".join(f"{name}={value}" for name, value in self.fixed.items())
        made = f"gl.Kernel({text}, {self.name!r}{'' if self.guard else ', guard=False'})"
        return f"{made}.specialise({constants})" if constants else made

    def typed(self, given: dict[str, Any]) -> dict[str, Any]:
        """Those of the arguments that are compiled in, each as a number of its own type."""
        return {
            name: arguments.as_number(name, kind, given[name]) for name, kind in self._kinds.items() if name in given
        }

    def _changed(self, chosen: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
        return tuple(sorted((name, value) for name, value in chosen.items() if value != self._tunable[name]))

    def _grid(self, program: Program, given: dict[str, Any], values: dict[str, Any]) -> Grid:
        workgroup = program.interface.workgroup
        asked = {name: given[name] for name in self._grid_names if name in given}
        asked = asked or declared_extent(self.declared, values, workgroup)
        if len(asked) != 1:
            raise ShaderError("needs either threads= or groups=, to say how many to start")
        ((unit, value),) = asked.items()
        x, y, z = grid_of(self.declared, unit, arguments.as_extent(unit, value), workgroup, values)
        if x * y * z >= 1 << 32:
            raise LimitError(f"{self.name}: {x} x {y} x {z} workgroups are too many")
        return x, y, z

    def __deepcopy__(self, memo: dict[int, Any]) -> Kernel:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Kernel, guard=self.guard), (self.listing, self.name), {"fixed": self.fixed}

    def __repr__(self) -> str:
        rows = [f"  {kind:9}{text}" for kind, text in summary.rows(self)]
        return "\n".join([f"Kernel {self.name}: {summary.workgroups(self)}", *rows])

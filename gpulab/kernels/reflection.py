"""Reads a kernel's interface from its compiled code, and sets what a call may change there."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.errors import LimitError, ShaderError
from gpulab.runtime.memory.pool import format_bytes
from gpulab.runtime.spirv.bounds import check_shared
from gpulab.runtime.spirv.module import Mark, Module, Op, Storage
from gpulab.runtime.spirv.specialization import type_name, workgroup_constants
from gpulab.runtime.vulkan.adapters import DeviceInfo

_LOCAL_SIZE = 17  # the execution mode
_OWN_STORAGE = (Storage.PRIVATE, Storage.LOCAL)
_OWN_BYTES = 128 << 10  # no device reports a limit, but far beyond this a driver's compiler never finishes
_HELD_BY = {
    "float": (dtypes.float32,),
    "float16_t": (dtypes.float16,),
    "bfloat16_t": (dtypes.bfloat16,),
    **dict.fromkeys(("int", "uint"), (dtypes.int32,)),
    **dict.fromkeys(("int16_t", "uint16_t"), (dtypes.float16, dtypes.bfloat16)),
    **dict.fromkeys(("int8_t", "uint8_t"), (dtypes.bool, dtypes.uint8)),
}
# SPIR-V's capabilities, each with the device feature that it needs. A driver may crash on one that is not switched on.
_FEATURES = {
    **dict.fromkeys((0, 1, *range(61, 69)), ""),  # shaders, and subgroup operations
    **{9: "float16", 22: "int16", 4433: "storage16", 4448: "storage8", 4466: "preserve_nan", 4467: "round_float16"},
    **{5345: "memory_model", 5346: "memory_model", 6022: "cooperative_matrix", 5116: "bfloat16", 5118: "bfloat16"},
    **dict.fromkeys((*range(5430, 5435), 5439), "cooperative_matrix2"),
    **{10: "double", 11: "64-bit integers", 39: "8-bit arithmetic", 5347: "buffer references"},
    **dict.fromkeys((5612, 6033), "float atomics"),
    **dict.fromkeys((4435, 4450), "push constants of fewer than 32 bits"),
}


@dataclass(frozen=True)
class Binding:
    """A buffer. Blocks that share a binding number are one buffer, with the first one's name."""

    name: str
    type: str  # of its scalars, in GLSL
    dtypes: tuple[DType, ...]  # that it can hold as they are
    role: str  # input, output (never read) or inout
    least_bytes: int  # up to its array without a size
    stride: int  # of that array, or 0
    variables: tuple[int, ...]


@dataclass(frozen=True)
class Constant:
    """A push constant. `words` are the places of its scalars in the block."""

    name: str
    kind: str
    words: tuple[int, ...]


@dataclass(frozen=True)
class Interface:
    bindings: tuple[Binding, ...]
    constants: tuple[Constant, ...]
    workgroup: tuple[int, int, int]
    shared_bytes: int

    @property
    def push_words(self) -> int:
        return 1 + max((word for constant in self.constants for word in constant.words), default=-1)


def reflect(module: Module) -> Interface:
    """The interface. The module's bindings are numbered anew, from 0 and in set 0, as the runtime binds them."""
    if others := module.variables(Storage.UNIFORM) + module.variables(Storage.OPAQUE):
        name = module.names.get(others[0]) or module.names.get(module.pointee(others[0]))
        raise ShaderError(
            f"{name} is a uniform block, an image or a sampler; use a `buffer` or `layout(push_constant)`"
        )
    uses = defaultdict(set)
    for instruction in module.code:
        if access := module.access(instruction):
            uses[module.chains(access[0])[0]].add(access[1])
    places = defaultdict(list)
    for variable in module.variables(Storage.BUFFER):
        places[module.marks[variable].get(Mark.SET, 0), module.marks[variable][Mark.BINDING]].append(variable)
    bindings = tuple(_binding(module, places[place], uses) for place in sorted(places))
    numbers = {variable: number for number, binding in enumerate(bindings) for variable in binding.variables}
    for decoration in module.find(Op.DECORATE):
        if decoration[2] in (Mark.SET, Mark.BINDING):
            decoration[3] = numbers[decoration[1]] if decoration[2] == Mark.BINDING else 0
    constants = tuple(each for block in module.variables(Storage.PUSH) for each in _constants(module, block))
    names = [each.name for each in bindings] + [each.name for each in constants]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ShaderError(f"two of its buffers and constants are called {twice}")
    x, y, z = [module.value(each) for each in workgroup_constants(module)] or next(
        mode[3:] for mode in module.find(Op.EXECUTION_MODE) if mode[2] == _LOCAL_SIZE
    )
    return Interface(bindings, constants, (x, y, z), module.shared_bytes())


def check_limits(module: Module, interface: Interface, info: DeviceInfo) -> None:
    """Raises if the device cannot run this; a driver need not notice by itself."""
    for _, capability in module.find(Op.CAPABILITY):
        feature = _FEATURES.get(capability, f"SPIR-V capability {capability}")
        if feature and feature not in info.features:
            reason = info.missing.get(feature, "gpulab does not switch it on")
            raise ShaderError(f"uses {feature}, which {info.name} cannot run: {reason}")
    for array in module.find(Op.ARRAY):
        if not 0 < (module.length(array[1]) or 0) < 1 << 31:
            raise ShaderError("with these constants an array has no elements")
    own = [each[2] for each in module.header + module.code if each[0] == Op.VARIABLE and each[3] in _OWN_STORAGE]
    if (nbytes := sum(module.size(module.pointee(variable)) for variable in own)) > _OWN_BYTES:
        most = format_bytes(_OWN_BYTES)
        raise LimitError(f"each thread has {format_bytes(nbytes)} of variables, and may have {most}; use a buffer")
    threads = math.prod(interface.workgroup)
    if not 0 < threads <= info.threads or interface.workgroup[2] > 64:
        shape = " x ".join(map(str, interface.workgroup))
        raise LimitError(f"a workgroup has {shape} threads, and {info.name} allows 1 to {info.threads} (64 along z)")
    check_shared(module, info)
    for what, needed, limit in [
        ("push constants", 4 * interface.push_words, info.push_bytes),
        ("buffers", len(interface.bindings), info.bindings),
    ]:
        if needed > limit:
            show: Callable[[int], str] = str if what == "buffers" else format_bytes
            raise LimitError(f"needs {show(needed)} of {what}, and {info.name} allows {show(limit)}")


def _binding(module: Module, variables: list[int], uses: Mapping[int, set[str]]) -> Binding:
    variables = sorted(variables, key=lambda variable: module.size(module.pointee(variable)))  # scalars before vectors
    blocks = [module.pointee(variable) for variable in variables]
    if any(module.defined[block][0] != Op.STRUCT for block in blocks):
        raise ShaderError(f"{module.names[variables[0]]} is an array of buffers; declare each with its own binding")
    alone = len(module.defined[blocks[0]]) == 3
    name = module.names.get(variables[0]) or (module.members[blocks[0], 0] if alone else module.names[blocks[0]])
    types = list(dict.fromkeys(type_name(module, each) for block in blocks for each in module.scalars(block)))
    least, strides = 0, []
    for block in blocks:
        for member, type_id in enumerate(module.defined[block][2:]):
            end, stride = module.marks[block, member][Mark.OFFSET], module.marks[type_id].get(Mark.STRIDE, 0)
            if module.defined[type_id][0] == Op.RUNTIME_ARRAY:
                strides.append(stride)
            else:
                end += max(module.size(type_id), stride * (module.length(type_id) or 0))
            least = max(least, end)
    used = set().union(*(uses[variable] for variable in variables))
    if not used and Mark.WRITE_ONLY in module.marks[blocks[0], 0]:
        used = {"write"}
    role = "input" if used <= {"read"} else "output" if used == {"write"} else "inout"
    held = tuple(dict.fromkeys(dtype for each in types for dtype in _HELD_BY.get(each, ())))
    return Binding(name, " and ".join(types), held, role, least, min(strides, default=0), tuple(variables))


def _constants(module: Module, variable: int) -> Iterator[Constant]:
    block = module.pointee(variable)

    def words(type_id: int, offset: int) -> list[int]:
        opcode, _, *operands = module.defined[type_id]
        if opcode in (Op.STRUCT, Op.MATRIX):
            raise ShaderError("a push constant is a scalar, a vector or an array of them, not a matrix or a struct")
        if (length := module.length(type_id)) is None:
            return [offset // 4]
        stride = module.marks[type_id].get(Mark.STRIDE, 4)
        return [word for i in range(length) for word in words(operands[0], offset + i * stride)]

    for member, type_id in enumerate(module.defined[block][2:]):
        places = tuple(words(type_id, module.marks[block, member][Mark.OFFSET]))
        yield Constant(module.members[block, member], type_name(module, next(iter(module.scalars(type_id)))), places)

"""Rewrites a compiled shader so that no index can leave its array.

A device's own robustness covers buffers at best. A stray index into shared memory or a local array is undefined
everywhere, and on a software device it is a stray pointer in this process. So each index is clamped to its array.
"""

from __future__ import annotations

from gpulab.arithmetic import ceil_div
from gpulab.errors import LimitError
from gpulab.runtime.memory.pool import format_bytes
from gpulab.runtime.spirv.module import Instruction, Module, Op, Storage
from gpulab.runtime.vulkan.adapters import DeviceInfo

_MINIMUM, _MAXIMUM = 38, 41  # of unsigned integers, in GLSL.std.450


def check_shared(module: Module, info: DeviceInfo) -> None:
    """A driver may accept a shader with too much shared memory, and then lose the device when it runs."""
    if (needed := module.shared_bytes()) > info.shared_bytes:
        limit = format_bytes(info.shared_bytes)
        raise LimitError(f"needs {format_bytes(needed)} of shared memory, and {info.name} allows {limit}")


def confine(spirv: bytes, info: DeviceInfo) -> bytes:
    """The shader with its indices clamped; those into buffers only if the device does not see to them."""
    module, buffers = Module(spirv), "robust_access2" not in info.features
    check_shared(module, info)
    code: list[Instruction] = []
    for instruction in module.code:
        if instruction[0] == Op.CHAIN:
            _clamp_chain(module, code, instruction, buffers)
        elif instruction[0] in (Op.TILE_LOAD, Op.TILE_STORE):
            _confine_tile(module, code, instruction)
        code.append(instruction)
    module.code = code
    return module.assemble()


def tile_fits(module: Module, code: list[Instruction], instruction: Instruction) -> tuple[int, int, int]:
    """For a cooperative matrix in memory, the ids of: its last index, its array's length, and whether it fits."""
    is_load = instruction[0] == Op.TILE_LOAD
    chain = module.defined[instruction[3 if is_load else 1]]
    _, _, component, _, rows, columns, _ = module.defined[
        instruction[1] if is_load else module.defined[instruction[2]][1]
    ]
    layout, stride = instruction[4:6] if is_load else instruction[3:5]
    lines, along = map(module.value, (columns, rows) if module.value(layout) else (rows, columns))
    width = ceil_div(along * module.size(component), module.size(module.pointee(chain[2])))
    length = module.bound(code, chain, list(module.hops(chain))[-1])
    assert length is not None
    start, stride = module.as_uint(code, chain[-1]), module.as_uint(code, stride)
    reach = module.emit(code, Op.MULTIPLY, stride, module.number(lines - 1))
    end = module.emit(code, Op.ADD, module.emit(code, Op.ADD, start, reach), module.number(width))
    share = module.emit(code, Op.DIVIDE, length, module.number(max(lines - 1, 1)))
    boolean = module.type(Op.BOOL)
    # The first two tests keep the sum in the third from wrapping round.
    fits, *others = (
        module.emit(code, Op.AT_MOST, *pair, type=boolean) for pair in [(start, length), (stride, share), (end, length)]
    )
    for other in others:
        fits = module.emit(code, Op.AND, fits, other, type=boolean)
    return module.emit(code, Op.SUBTRACT, end, module.number(1)), length, fits


def _extended(module: Module, code: list[Instruction], function: int, *arguments: int) -> int:
    return module.emit(code, Op.EXTENDED, module.find(Op.IMPORT)[0][1], function, *arguments)


def _clamp_chain(module: Module, code: list[Instruction], chain: Instruction, buffers: bool) -> None:
    for hop in module.hops(chain):
        index, length = chain[hop.position], module.length(hop.type)
        if length is not None:
            if module.defined[index][0] == Op.CONSTANT and module.value(index) < length:
                continue
            last = module.number(length - 1)
        elif buffers and (count := module.bound(code, chain, hop)) is not None:
            last = module.emit(
                code, Op.SUBTRACT, _extended(module, code, _MAXIMUM, count, module.number(1)), module.number(1)
            )
        else:
            continue
        chain[hop.position] = _extended(module, code, _MINIMUM, module.as_uint(code, index), last)


def _confine_tile(module: Module, code: list[Instruction], instruction: Instruction) -> None:
    """Robustness does not cover cooperative matrices. One that does not fit has all its rows at the array's start."""
    pointer, stride = (3, 5) if instruction[0] == Op.TILE_LOAD else (1, 4)
    _, result_type, _, *operands = module.defined[instruction[pointer]]
    if module.storage(instruction[pointer]) not in (Storage.BUFFER, Storage.SHARED):
        return
    _, _, fits = tile_fits(module, code, instruction)
    start, instruction[stride] = (
        module.emit(code, Op.SELECT, fits, module.as_uint(code, value), module.number(0))
        for value in (operands[-1], instruction[stride])
    )
    instruction[pointer] = module.emit(code, Op.CHAIN, *operands[:-1], start, type=result_type)

"""Reads and sets the specialisation constants of a compiled shader."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

from gpulab.runtime.compiler.expressions import scalar
from gpulab.runtime.spirv.module import Mark, Module, Op

_WORKGROUP_SIZE = 25  # the built-in
_SPECIALISABLE = (Op.SPEC_TRUE, Op.SPEC_FALSE, Op.SPEC_CONSTANT)


def type_name(module: Module, type_id: int) -> str:
    opcode, _, *operands = module.defined[type_id]
    if opcode == Op.BOOL:
        return "bool"
    name = ("bfloat" if operands[1:] else "float") if opcode == Op.FLOAT else "int" if operands[1] else "uint"
    return name if operands[0] == 32 else f"{name}{operands[0]}_t"


def specialisation_constants(module: Module) -> dict[str, tuple[int, str, Any]]:
    """Each one's id, type and default. A workgroup size that has only an id is called `local_size_x` and so on."""
    axes = dict(zip(workgroup_constants(module), ("local_size_x", "local_size_y", "local_size_z"), strict=False))
    found: dict[str, tuple[int, str, Any]] = {}
    for _, type_id, constant, *_ in sorted(module.find(*_SPECIALISABLE), key=lambda each: each[2] in axes):
        spec_id, name = module.marks[constant].get(Mark.SPEC_ID), module.names.get(constant) or axes.get(constant)
        if spec_id is not None and name and all(spec_id != other for other, _, _ in found.values()):
            kind, bits = type_name(module, type_id), struct.pack("I", module.value(constant))
            if kind in ("float", "int", "uint", "bool"):
                value = struct.unpack({"float": "f", "int": "i"}.get(kind, "I"), bits)[0]
                found[name] = spec_id, kind, bool(value) if kind == "bool" else value
    return found


def specialise(module: Module, values: Mapping[str, Any]) -> None:
    """Gives specialisation constants these values, and all constants with one id the same value."""
    constants = specialisation_constants(module).items()
    bits = {spec_id: scalar(values.get(name, default), kind).bits for name, (spec_id, kind, default) in constants}
    for instruction in module.find(*_SPECIALISABLE):
        if (value := bits.get(module.marks[instruction[2]].get(Mark.SPEC_ID, -1))) is not None:
            if instruction[0] == Op.SPEC_CONSTANT:
                instruction[3] = value
            else:
                instruction[0] = Op.SPEC_TRUE if value else Op.SPEC_FALSE


def workgroup_constants(module: Module) -> list[int]:
    composites = module.find(Op.COMPOSITE, Op.SPEC_COMPOSITE)
    return next((each[3:] for each in composites if module.marks[each[2]].get(Mark.BUILT_IN) == _WORKGROUP_SIZE), [])

"""Keeps `gl_NumWorkGroups` true in a dispatch that runs in pieces, where the device would give the piece's size."""

from __future__ import annotations

from collections.abc import Sequence

from gpulab.runtime.spirv.module import Mark, Module, Op, Storage

_NUM_WORKGROUPS = 24  # the built-in


def pin_grid(spirv: bytes, grid: Sequence[int]) -> bytes:
    """The shader with that built-in turned into a private variable, which starts as `grid`."""
    module = Module(spirv)
    for mark in module.find(Op.DECORATE):
        if mark[2:] != [Mark.BUILT_IN, _NUM_WORKGROUPS]:
            continue
        variable = mark[1]
        vector, declaration = module.pointee(variable), module.defined[variable]
        module.header = [each for each in module.header if each is not mark and each is not declaration]
        sizes = module.emit(module.header, Op.COMPOSITE, *map(module.number, grid), type=vector)
        pointer = module.type(Op.POINTER, Storage.PRIVATE, vector)
        module.header.append([Op.VARIABLE, pointer, variable, Storage.PRIVATE, sizes])
        for instruction in module.code:
            if instruction[0] == Op.CHAIN and instruction[3] == variable:
                instruction[1] = module.type(Op.POINTER, Storage.PRIVATE, module.uint)
    return module.assemble()

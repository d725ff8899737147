"""What follows from a shader's declarations once its tensors are known: the sizes, the grid and the FLOPs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gpulab.arithmetic import ceil_div
from gpulab.errors import ShaderError
from gpulab.runtime.compiler.declarations import ONE_AXIS, THREAD_COUNT, Declarations, Operand

Shape = tuple[int, ...]
Grid = tuple[int, int, int]


def as_declared(operand: Operand, shape: Shape) -> Shape:
    """A tensor's shape with the operand's number of axes. The first takes all that are to spare."""
    spare = len(shape) - len(operand.dims) + 1
    if spare < 0:
        raise ShaderError(f"{operand} has too few axes: its shape is {shape}")
    if not operand.dims and math.prod(shape) != 1:
        raise ShaderError(f"{operand} is one number, but has shape {shape}; give it a size, as in {operand}[n]")
    return (math.prod(shape[:spare]), *shape[spare:]) if operand.dims else ()


def infer_sizes(operands: Mapping[str, Operand], shapes: Mapping[str, Shape], values: dict[str, Any]) -> dict[str, str]:
    """Adds to `values` the sizes that these shapes have, and returns the operand that told each."""
    axes = [
        (name, dim, size)
        for name, shape in shapes.items()
        if name in operands
        for dim, size in zip(operands[name].dims, as_declared(operands[name], shape), strict=True)
    ]
    source = {}
    for name, dim, size in sorted(axes, key=lambda axis: (not axis[1].name, len(axis[1].names))):
        if solved := dim.solve(size, values):
            values[solved[0]], source[solved[0]] = solved[1], name
    return source


def declared_extent(declared: Declarations, values: Mapping[str, Any], workgroup: Grid) -> dict[str, Sequence[int]]:
    """The `threads` or the `groups` to start. By default there is a thread for each element of the first output."""
    for unit in ("threads", "groups"):
        if unit in declared.formulas:
            return {unit: [formula(values) for formula in declared.formulas[unit]]}
    if declared.first_output is None:
        return {}
    *outer, columns = (1, *(dim(values) for dim in declared.first_output.dims))
    return {"threads": (columns, math.prod(outer)) if workgroup[1] > 1 else (columns * math.prod(outer),)}


def grid_of(declared: Declarations, unit: str, extent: Sequence[int], workgroup: Grid, values: dict[str, Any]) -> Grid:
    """The workgroups for so many `threads` or `groups`. For a body, `values` gains the number of threads."""
    counts = (*extent, 1, 1)[:3]
    x, y, z = counts if unit == "groups" else (ceil_div(n, size) for n, size in zip(counts, workgroup, strict=True))
    if declared.body is not None:
        if y * z * workgroup[1] * workgroup[2] > 1:
            raise ShaderError(ONE_AXIS)
        values[THREAD_COUNT] = counts[0] if unit == "threads" else x * workgroup[0]
    return x, y, z


def declared_flops(declared: Declarations, values: Mapping[str, Any]) -> int:
    return sum(formula(values) for formula in declared.formulas.get("flops", ()))

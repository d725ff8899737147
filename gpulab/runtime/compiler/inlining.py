"""The formula that gives what a view holds, so that a reader can compute it instead of loading it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from gpulab import dtypes
from gpulab.runtime.compiler.dispatch import Node, Port, Store
from gpulab.runtime.compiler.expressions import Apply, Expression, as_stored, loads, needs_vec4, scalar, substitute
from gpulab.runtime.compiler.hazards import Access, Hazards
from gpulab.runtime.compiler.views import POSITIONS, View, collapse, positions_within, regroup, select

_MAX_PIECES = 8


def reindex(views: list[View], order: View | None, sizes: tuple[int, ...]) -> dict[View, View] | None:
    """Each view visited in `order`, if all can then be addressed by indices of these sizes."""
    moved = {}
    for view in views:
        new = view if order is None else select(view, order.offset, order.dims)
        if new is None or regroup(new.dims, sizes) is None:
            return None
        moved[view] = new
    return moved


def stored_formula(access: Access) -> Expression:
    assert access.store is not None
    return as_stored(access.store.value, access.view.dtype)


def formula_of(view: View, access: Access, sizes: tuple[int, ...]) -> Expression | None:
    """What a view holds, if one element-wise store made all of it."""
    order = None if view == access.view else positions_within(view, access.view)
    return _in_order(stored_formula(access), order, sizes) if order or view == access.view else None


def formula_of_pieces(view: View, pieces: list[Store], sizes: tuple[int, ...]) -> Expression | None:
    """What a view holds, if each of these stores filled some of its columns, as in a `cat`.

    The columns are cut into blocks of one width. Every block's formula is computed at every position, with loads that
    repeat from block to block and so stay in bounds, and the block's index selects one.
    """
    if len(pieces) > _MAX_PIECES or view.dtype.kind != "float" or not (ends := _tiling(view, pieces)):
        return None
    rows, width = view.count // max(ends.values()), math.gcd(*ends.values())
    blocks = view.count // rows // width
    index = _positions(0, [(rows, 0), (blocks, 1), (width, 0)])
    if blocks > _MAX_PIECES or regroup(index.dims, sizes) is None:
        return None
    formulas = {}
    for i, end in ends.items():
        columns = pieces[i].view.count // rows
        for first in range(0, columns, width):
            order = _positions(first, [(rows, columns), (blocks, 0), (width, 1)])
            if (moved := _in_order(pieces[i].value, order, sizes)) is None:
                return None
            formulas[(end - columns + first) // width] = moved
    formula = formulas[0]
    for block in range(1, blocks):
        is_block = Apply("eq", (index, scalar(block, "int")), "bool")
        formula = Apply("where", (is_block, formulas[block], formula), "float")
    return formula


def still_holds(access: Access, since: int, hazards: Hazards, on_host: set[int]) -> bool:
    """Whether a store's formula would give the same again: its inputs are unchanged from that position on."""
    return not any(
        view.buffer in on_host or any(write.position >= since for write in hazards.writers(view))
        for view in loads([stored_formula(access)])
    )


def would_race(formula: Expression, reader: Node) -> bool:
    """Whether the formula loads what its reader stores. One thread may meet its own element again."""
    return any(
        view.overlaps(write) and not (reader.is_elementwise and view == write)
        for view in loads([formula])
        for write in reader.writes()
    )


def with_formula(port: Port, view: View, formula: Expression) -> Port:
    """A copy of the port that computes `formula` where it loaded `view`."""
    return with_values(port, substitute(port.expressions(), lambda load: formula if load == view else load))


def with_values(port: Port, values: list[Expression]) -> Port:
    """A copy of a fusible port, with these in place of its expressions."""
    if port.load is not None:
        return replace(port, load=values[0])
    return replace(port, stores=[Store(store.view, value) for store, value in zip(port.stores, values, strict=True)])


def _in_order(formula: Expression, order: View | None, sizes: tuple[int, ...]) -> Expression | None:
    moved = None if needs_vec4([formula]) else reindex(loads([formula]), order, sizes)
    return None if moved is None else substitute([formula], moved.__getitem__)[0]


def _positions(offset: int, dims: Iterable[tuple[int, int]]) -> View:
    return View(POSITIONS, dtypes.int32, offset, collapse(dims))


def _tiling(view: View, pieces: list[Store]) -> dict[int, int] | None:
    """The column at which each piece ends, by its index, if side by side they make up the view exactly."""
    places = [positions_within(piece.view, view) for piece in pieces]
    found = sorted((place.offset, i, place) for i, place in enumerate(places) if place)
    if len(found) < len(pieces):
        return None
    first = found[0][2]
    pitch = first.dims[0][1] if first.dims and first.dims[0][1] > 1 else view.count
    rows, end, ends = view.count // pitch, 0, {}
    for start, i, place in found:
        columns = place.count // rows
        if start != end or place.dims != collapse([(rows, pitch), (columns, 1)]):
            return None
        ends[i] = end = start + columns
    return ends if rows * end == view.count and end == pitch else None

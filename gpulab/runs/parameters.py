"""Parameters: the values of plain assignments in a script or a notebook's cells, which a run may replace."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpulab.runs.values import UNKNOWN, as_code, from_code

_MAGIC = re.compile(r"(?m)^([ \t]*)(?:\w+ *= *)?[%!](?=[%!\w./]).*")
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)


class _Place(NamedTuple):
    cell: int
    value: ast.expr


class Assignments:
    """The top-level assignments of some cells, of which a script has one. Those in `declaring` cells are parameters.

    A parameter's value is in its first assignment; or in a later one, if that overwrites it before anything read it.
    """

    def __init__(self, cells: Sequence[str], declaring: Collection[int], where: str, magics: bool = False) -> None:
        self.cells, self.where = cells, where
        self._places: dict[str, _Place] = {}
        self._syntax_error: str | None = None
        read: set[str] = set()
        for number, code in enumerate(cells):
            try:
                statements = _statements(code, magics)
            except SyntaxError as error:
                read |= _words(code)
                if number in declaring:
                    self._syntax_error = f"{where} has a syntax error in line {error.lineno}: {error.msg}"
                continue
            for statement in statements:
                read |= _names_read(statement, code if magics else None)
                for name, value in _assigned_by(statement):
                    if name not in read if name in self._places else number in declaring:
                        self._places[name] = _Place(number, value)

    @property
    def defaults(self) -> dict[str, str]:
        """The code of each value that is a literal, or arithmetic such as `10**6` or `2 * width`."""
        found = {}
        for name, (_, value) in self._places.items():
            if (literal := from_code(code := ast.unparse(value))) is not UNKNOWN:
                found[name] = as_code(literal)
            elif isinstance(value, ast.BinOp) and _is_made_of(value, (ast.Constant, ast.Name, ast.Load)):
                found[name] = code
        return found

    def default(self, name: str) -> Any:
        """A value of the kind that the parameter has, or UNKNOWN."""
        if name not in self._places:
            return UNKNOWN
        value = self._places[name].value
        if isinstance(value, ast.BinOp) and _is_made_of(value, (ast.Constant,)):
            return next(node.value for node in ast.walk(value) if isinstance(node, ast.Constant))
        return from_code(ast.unparse(value))

    def replaced(self, parameters: Mapping[str, Any]) -> list[str]:
        """The cells with new values in them. Every line keeps its number."""
        if parameters and self._syntax_error:
            raise ValueError(self._syntax_error)
        if unknown := [name for name in parameters if name not in self._places]:
            known = ", ".join(self._places) or "nothing"
            raise ValueError(f"{self.where} has no parameter {', '.join(unknown)}; it assigns {known}")
        cells = [code.encode().splitlines(keepends=True) for code in self.cells]  # a tree's columns count bytes
        changes = [(*self._places[name], as_code(value)) for name, value in parameters.items()]
        for cell, old, new in sorted(changes, key=lambda change: (-change[1].lineno, -change[1].col_offset)):
            lines, first, last = cells[cell], old.lineno - 1, (old.end_lineno or 0) - 1
            new = new if first == last else f"({new}" + "\n" * (last - first) + ")"
            before, after = lines[first][: old.col_offset], lines[last][old.end_col_offset :]
            lines[first : last + 1] = [before + new.encode() + after]
        return [b"".join(lines).decode() for lines in cells]


def _statements(code: str, magics: bool) -> list[ast.stmt]:
    """A line magic stands there as `pass`."""
    try:
        return ast.parse(code).body
    except SyntaxError:
        if not magics or re.match(r"\s*%%(?!time\b|capture\b)", code):  # the rest of such a cell is not its code
            raise
        return ast.parse(_MAGIC.sub(r"\1pass", code)).body


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def _names_read(statement: ast.stmt, with_magics: str | None) -> set[str]:
    names = set()
    for node in ast.walk(statement):
        match node:
            case ast.Name(name, ast.Load()) | ast.AugAssign(ast.Name(name)):
                names.add(name)
            case ast.Pass() if with_magics is not None:
                names |= _words(with_magics.split("\n")[node.lineno - 1])
    return names


def _is_made_of(value: ast.expr, leaves: tuple[type, ...]) -> bool:
    return all(isinstance(node, _ARITHMETIC + leaves) for node in ast.walk(value))


def _assigned_by(statement: ast.stmt) -> Iterator[tuple[str, ast.expr]]:
    match statement:
        case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
            yield from _paired(target, value)


def _paired(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        for pair in zip(target.elts, value.elts, strict=True):
            yield from _paired(*pair)

"""Parameters: the values of plain assignments in a script or a notebook's cell, which a run may replace."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def parse_value(text: str) -> Any:
    """A Python literal, or else the text itself."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return plain("", ast.literal_eval(text.strip()))
    return text


def parse_values(text: str) -> list[Any]:
    """Values with commas between them: `1e-3,1e-2`, `relu,gelu` or `[64,64],[128]`."""
    try:
        elements = ast.parse(f"[{text}]", mode="eval").body.elts  # type: ignore[attr-defined]
        pieces = [ast.get_source_segment(f"[{text}]", element) or "" for element in elements]
    except (SyntaxError, AttributeError):
        pieces = text.split(",")
    return [parse_value(piece) for piece in pieces]


def split_setting(setting: str) -> tuple[str, str]:
    name, equals, text = setting.partition("=")
    if not equals or not name.strip().isidentifier():
        raise ValueError(f"a parameter is given as NAME=VALUE, got {setting!r}")
    return name.strip(), text


def plain(name: str, value: Any) -> Any:
    """The value as one that both source code and JSON can hold."""
    if isinstance(value, (np.generic, np.ndarray)):
        value = value.tolist()
    if type(value) in (list, tuple):
        return type(value)(plain(name, item) for item in value)
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: plain(name, item) for key, item in value.items()}
    if value is None or type(value) in (bool, int, str) or (type(value) is float and np.isfinite(value)):
        return value
    raise TypeError(
        f"the parameter {name} must be a finite number, text, a boolean, None, or a list or dict of them; got {value!r}"
    )


def substitute(code: str, parameters: Mapping[str, Any], where: str, magics: bool = False) -> str:
    """The code with new values in the first top-level assignment of each name. Every line keeps its number."""
    if not parameters:
        return code
    try:
        tree = ast.parse(re.sub(r"(?m)^[%!].*", "", code) if magics else code)
    except SyntaxError as error:
        raise ValueError(f"{where} has a syntax error in line {error.lineno}: {error.msg}") from None
    values: dict[str, ast.expr] = {}
    for statement in tree.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None:
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            for name, value in _assigned(targets[0], statement.value) if len(targets) == 1 else ():
                values.setdefault(name, value)
    if unknown := [name for name in parameters if name not in values]:
        raise ValueError(f"{where} has no parameter {', '.join(unknown)}; it assigns {', '.join(values) or 'nothing'}")
    lines = code.encode().splitlines(keepends=True)  # the tree's columns count bytes
    for name in sorted(parameters, key=lambda name: (-values[name].lineno, -values[name].col_offset)):
        old = values[name]
        first, last = old.lineno - 1, (old.end_lineno or 0) - 1
        new = repr(parameters[name]) if first == last else f"({parameters[name]!r}" + "\n" * (last - first) + ")"
        lines[first : last + 1] = [lines[first][: old.col_offset] + new.encode() + lines[last][old.end_col_offset :]]
    return b"".join(lines).decode()


def _assigned(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        for pair in zip(target.elts, value.elts, strict=True):
            yield from _assigned(*pair)

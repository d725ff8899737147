"""Spells layers and values as Python, with the imports and the user's definitions that they need."""

from __future__ import annotations

import ast
import inspect
import keyword
import linecache
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from gpulab import nn
from gpulab.building import layers
from gpulab.building.builder import Built, settings_of
from gpulab.building.parsing import Written
from gpulab.building.source import global_names
from gpulab.dtypes import DType
from gpulab.errors import type_name
from gpulab.nn.module import path_of
from gpulab.tensors.tensor import Tensor

CONSTANTS_SUFFIX = ".constants.safetensors"
_MOST_IN_CODE = 256  # elements of an array; a larger one goes to the file of constants


class Writer:
    """Spells values as code, and gathers the imports, definitions and arguments that the code needs."""

    def __init__(self) -> None:
        self.imports = {"from gpulab import nn"}
        self.definitions: list[str] = []
        self.names: dict[str, Any] = {"nn": nn}
        self.needs: dict[str, Any] = {}
        self.constants: dict[str, np.ndarray] = {}

    def layer(self, built: Built) -> str:
        if built.make is None:
            return self.value(built.args[0])
        if settings_of(built.module) != built.settings:
            raise ValueError(
                f"export: layer {path_of(built.module)} was changed by hand, from {built.make.__name__}"
                f"({built.settings[0]}); undo the change, or write it in the block's cell"
            )
        make = self.value(built.make)
        if built.make in (nn.Sequential, layers.Chain):
            if list(built.kwargs) == list(map(str, range(len(built.kwargs)))):
                return f"{make}({_lines([self.value(each) for each in built.kwargs.values()])})"
            return f"{make}({{{_lines([f'{self.value(k)}: {self.value(v)}' for k, v in built.kwargs.items()])}}})"
        parts = [*map(self.value, built.args), *(f"{name}={self.value(each)}" for name, each in built.kwargs.items())]
        return f"{make}({_lines(parts) if len(built.children()) > 1 else ', '.join(parts)})"

    def value(self, value: Any) -> str:
        if isinstance(value, Built):
            return self.layer(value)
        if isinstance(value, Written):
            if not inspect.isfunction(value.value):
                return self._need(value.text, value.value)
            return self._lambda(value)
        spelled = self.literal(value, with_arrays=False)
        return self._need("argument", value) if spelled is None else spelled

    def file_beside(self, suffix: str) -> str:
        """The path of a file that is named after the module."""
        self._define("gl", sys.modules["gpulab"])
        name = "Path" if self.names.get("Path", Path) is Path else "_Path"
        self.names[name] = Path
        self.imports.add("from pathlib import Path" + f" as {name}" * (name != "Path"))
        return f'{name}(__file__).with_suffix("{suffix}")'

    def literal(self, value: Any, with_arrays: bool = True) -> str | None:
        """An expression for a value, or None if there is none."""
        if isinstance(value, (Tensor, np.ndarray)):
            return self._array(value) if with_arrays else None
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float) and not np.isfinite(value):
            return f'float("{value}")'
        if type(value) is str and value.isidentifier():
            return f'"{value}"'
        if value is None or type(value) in (bool, int, float, str, bytes, slice, range):
            return repr(value)
        if type(value) in (tuple, list, dict):
            contents = [*value, *value.values()] if type(value) is dict else value
            parts = [self.literal(item, with_arrays) for item in contents]
            items = [part for part in parts if part is not None]
            if len(items) < len(parts):
                return None
            if type(value) is dict:
                return "{" + ", ".join(f"{k}: {v}" for k, v in zip(items, items[len(value) :], strict=False)) + "}"
            return f"[{', '.join(items)}]" if type(value) is list else f"({', '.join(items)}{',' * (len(items) == 1)})"
        if isinstance(value, DType):
            self._define("gl", sys.modules["gpulab"])
            return f"gl.{value.name}"
        is_code = inspect.isclass(value) or inspect.isroutine(value) or hasattr(value, "as_code")
        return self._name_of(value) if is_code else None

    def _array(self, value: Tensor | np.ndarray) -> str | None:
        array = value.detach().numpy() if isinstance(value, Tensor) else value
        if array.dtype.kind not in "biuf":
            return None
        if 0 < array.size <= _MOST_IN_CODE:
            numbers = self.literal(array.tolist()) or ""
            data = numbers if len(numbers) <= 60 else f"\n{textwrap.indent(textwrap.fill(numbers, 100), '    ')}"
        else:
            self.constants[key := str(len(self.constants))] = array
            data = f'_CONSTANTS["{key}"]'
        if isinstance(value, Tensor):
            return f"gl.tensor({data}, dtype={self.literal(value.dtype)})"
        self._define("np", np)
        return f'np.array({data}, dtype="{array.dtype}")'

    def _lambda(self, written: Written) -> str:
        """Its defaults are spelled as they are, since their variables may have changed since."""
        function, node = written.value, ast.parse(written.text, mode="eval").body
        assert isinstance(node, ast.Lambda)

        def pinned(value: Any) -> ast.expr:
            return ast.Name(self.literal(value) or self._need("argument", value))

        node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
        self._define_names_in(ast.unparse(node), function.__globals__)
        named = function.__kwdefaults__ or {}
        node.args.defaults = [*map(pinned, function.__defaults__ or ())]
        node.args.kw_defaults = [
            pinned(named[each.arg]) if each.arg in named else None for each in node.args.kwonlyargs
        ]
        return ast.unparse(node)

    def _name_of(self, code: Any) -> str | None:
        name = code.__name__
        if "<" in name:
            return None
        if getattr(nn, name, None) is code:
            return f"nn.{name}"
        if getattr(nn.functional, name, None) is code:
            self._define("F", nn.functional)
            return f"F.{name}"
        self._define(name, code)
        return name

    def _need(self, text: str, value: Any) -> str:
        name = re.sub(r"\W+", "_", text).strip("_")
        is_ours = name in ("self", "gl", "np", "F", "Path") or keyword.iskeyword(name)
        name += "_" * (is_ours or self.names.get(name, value) is not value)
        while self.needs.setdefault(name, value) is not value:
            name += "_"
        return name

    def _define(self, name: str, value: Any) -> None:
        if name in self.names:
            if self.names[name] is not value:
                raise ValueError(
                    f"export: two different things are called {name}. If it was defined anew, run the cells of the "
                    "blocks that use it again; otherwise rename yours"
                )
            return
        self.names[name] = value
        own_name = getattr(value, "__name__", name)
        alias = "" if own_name == name else f" as {name}"
        if hasattr(value, "as_code"):  # a kernel of the user's, or an op or a layer made of some
            self._define("gl", sys.modules["gpulab"])
            self.definitions.append(f"{name} = {value.as_code()}")
        elif inspect.ismodule(value):
            self.imports.add(f"import {own_name}{alias}")
        elif isinstance(value, np.ufunc) and getattr(np, own_name, None) is value:
            self.imports.add(f"from numpy import {own_name}{alias}")
        elif not (inspect.isclass(value) or inspect.isroutine(value)):
            if (spelled := self.literal(value)) is None:
                advice = (
                    "name it on a line of the block, or give it to your layer as an argument"
                    if isinstance(value, nn.Module)
                    else "keep what the layer needs of it in variables of their own: numbers, text or tensors"
                )
                raise ValueError(f"export: a layer uses the variable {name}, a {type_name(value)}; {advice}")
            self.definitions.append(f"{name} = {spelled}")
        elif _is_importable(value):
            self.imports.add(f"from {value.__module__} import {own_name}{alias}")
        else:
            text, variables = definition(value)
            if value.__module__ == layers.__name__:
                text = re.sub(r": (Any|Callable\[\[Any\], Any\])| -> \w+", "", text)  # to spare two imports
            self._define_names_in(text, variables)
            self.definitions += [text, f"{name} = {own_name}"] if alias else [text]

    def _define_names_in(self, text: str, variables: dict[str, Any]) -> None:
        for name in global_names(text):
            if name in variables:
                self._define(name, variables[name])


def _is_importable(value: Any) -> bool:
    home = value.__module__
    return home not in ("__main__", layers.__name__) and getattr(sys.modules.get(home), value.__name__, None) is value


def definition(value: Any) -> tuple[str, dict[str, Any]]:
    """The text that defined a class or function, and its globals. `inspect` cannot find a class in a notebook."""
    members = vars(value).values() if inspect.isclass(value) else [value]
    for function in filter(inspect.isfunction, (inspect.unwrap(getattr(m, "__func__", m)) for m in members)):
        code = function.__code__
        lines = linecache.getlines(code.co_filename)
        for node in ast.parse("".join(lines)).body:
            if isinstance(node, (ast.ClassDef, ast.FunctionDef)) and node.name == value.__name__:
                first = min(each.lineno for each in [node, *node.decorator_list])
                if first <= code.co_firstlineno <= (node.end_lineno or first):
                    return "".join(lines[first - 1 : node.end_lineno]).rstrip(), function.__globals__
    raise ValueError(
        f"export: cannot find the source of {value.__qualname__}; "
        "define it with def, or as a class with a method, at the top level of a cell"
    )


def _lines(parts: list[str]) -> str:
    return "\n" + "".join(textwrap.indent(f"{part},\n", "    ") for part in parts)


def sorted_imports(imports: set[str]) -> str:
    groups: dict[bool, list[str]] = {True: [], False: []}
    for line in sorted(imports, key=lambda line: (line.startswith("from"), line)):
        groups[line.split()[1].partition(".")[0] in sys.stdlib_module_names].append(line)
    return "\n\n".join("\n".join(group) for group in groups.values() if group)

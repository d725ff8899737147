"""Writes a Net as a plain Python module, with the user's own layers copied in."""

from __future__ import annotations

import ast
import inspect
import linecache
import os
import re
import sys
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from gpulab import nn
from gpulab.building import layers
from gpulab.building.builder import Built, settings_of
from gpulab.building.net import Net
from gpulab.building.parsing import Written
from gpulab.building.source import global_names
from gpulab.dtypes import DType
from gpulab.training.files import save

_MODULE = '''"""{title}, for {kind} of shape [batch{sizes}]."""

{imports}


{definitions}class {title}(nn.Module):
    def __init__(self{needs}):
        super().__init__()
{blocks}

    def forward(self, x):
{calls}
        return x
'''
_LOAD = '''

def load({needs}):
    """The network with its saved weights, in evaluation mode."""
    model = {title}({needs}){cast}
    model.load_state_dict(gl.load(Path(__file__).with_suffix(".safetensors")))
    return model.eval()
'''


def to_source(net: Net, name: str = "Network", with_loader: bool = False) -> str:
    """The text of a module that defines the class `name`, with the same layers and `state_dict` keys as the net.

    A module or tensor that a block took from a variable becomes an argument of the class.
    """
    if not isinstance(net, Net):
        raise TypeError(f"export: needs a Net, made of blocks; a {type(net).__name__} is Python already")
    if not name.isidentifier():
        raise ValueError(f"export: {name!r} cannot be a class's name")
    writer = _Writer()
    blocks = []
    for block_name, block in net.blocks().items():
        if block.built is None or block.spec.make is None:
            raise ValueError(f"export: block {block_name} was changed by hand; write the change in its cell")
        blocks.append(textwrap.indent(f"self.{block_name} = {writer.layer(block.built)}", " " * 8))
    if not blocks:
        raise ValueError("export: the network has no blocks")
    while name in writer.names:
        name += "Net"
    if with_loader:
        writer.imports |= {"from pathlib import Path", "import gpulab as gl"}
    needs = ", ".join(writer.needs)
    text = _MODULE.format(
        title=name,
        kind="inputs" if net.input_dtype.is_floating_point else "tokens",
        sizes="".join(f", {size}" for size in net.input_shape),
        imports=_sorted_imports(writer.imports),
        definitions="".join(f"{definition}\n\n\n" for definition in writer.definitions),
        needs=needs and f", {needs}",
        blocks="\n".join(blocks),
        calls="\n".join(f"        x = self.{block}(x)" for block in net.blocks()),
    )
    types = {parameter.dtype.name for parameter in net.parameters()}
    cast = f".to(gl.{types.pop()})" if len(types) == 1 and types != {"float32"} else ""
    return text + (_LOAD.format(title=name, needs=needs, cast=cast) if with_loader else "")


def export(net: Net, path: str | os.PathLike[str], *, weights: bool = True, overwrite: bool = False) -> list[Path]:
    """Writes a Net to `path` as a plain Python module, and its weights beside it. Returns the files.

    The module's `load()` gives a model with the same results. An existing file is replaced only with `overwrite`.
    """
    path = Path(path)
    if path.suffix != ".py":
        raise ValueError(f"export: the file's name must end in .py, got {str(path)!r}")
    title = "".join(word.capitalize() for word in re.findall(r"[^\W_]+", path.stem))
    text = to_source(net, title if title.isidentifier() else "Network", with_loader=weights)
    files = [path, path.with_suffix(".safetensors")] if weights else [path]
    if not overwrite and (taken := [file for file in files if file.exists()]):
        raise FileExistsError(f"export: {taken[0]} exists already, and overwriting was not asked for")
    path.parent.mkdir(parents=True, exist_ok=True)
    if weights:
        save(net.state_dict(), files[1])
    path.write_text(text, encoding="utf-8")
    return files


class _Writer:
    """Spells values as code, and gathers the imports, definitions and arguments that the code needs."""

    def __init__(self) -> None:
        self.imports = {"from gpulab import nn"}
        self.definitions: list[str] = []
        self.names: dict[str, Any] = {"nn": nn}
        self.needs: dict[str, Any] = {}

    def layer(self, built: Built) -> str:
        if built.make is None:
            return self.value(built.args[0])
        if settings_of(built.module) != built.settings:
            raise ValueError(f"export: layer {built.module.path} was changed by hand; write the change in its cell")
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
            self._define_names_in(value.text, value.value.__globals__)
            return value.text
        spelled = self._literal(value)
        return self._need("argument", value) if spelled is None else spelled

    def _literal(self, value: Any) -> str | None:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float) and not np.isfinite(value):
            return f'float("{value}")'
        if type(value) is str and value.isidentifier():
            return f'"{value}"'
        if value is None or type(value) in (bool, int, float, str, bytes):
            return repr(value)
        if type(value) in (tuple, list, dict):
            parts = [self._literal(item) for item in ([*value, *value.values()] if type(value) is dict else value)]
            items = [part for part in parts if part is not None]
            if len(items) < len(parts):
                return None
            if type(value) is dict:
                return "{" + ", ".join(f"{k}: {v}" for k, v in zip(items, items[len(value) :], strict=False)) + "}"
            return f"[{', '.join(items)}]" if type(value) is list else f"({', '.join(items)}{',' * (len(items) == 1)})"
        if isinstance(value, DType):
            self.imports.add("import gpulab as gl")
            return f"gl.{value.name}"
        is_code = inspect.isclass(value) or inspect.isroutine(value) or hasattr(value, "as_code")
        return self._name_of(value) if is_code else None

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
        while self.needs.setdefault(name, value) is not value:
            name += "_"
        return name

    def _define(self, name: str, value: Any) -> None:
        if name in self.names:
            if self.names[name] is not value:
                raise ValueError(f"export: two different things are called {name}; run the blocks' cells again")
            return
        self.names[name] = value
        own_name = getattr(value, "__name__", name)
        alias = "" if own_name == name else f" as {name}"
        if hasattr(value, "as_code"):  # a kernel of the user's, or an op or a layer made of some
            self.imports.add("import gpulab as gl")
            self.definitions.append(f"{name} = {value.as_code()}")
        elif inspect.ismodule(value):
            self.imports.add(f"import {own_name}{alias}")
        elif not (inspect.isclass(value) or inspect.isroutine(value)):
            if (spelled := self._literal(value)) is None:
                raise ValueError(
                    f"export: a layer uses the variable {name}, a {type(value).__name__}; pass it as an argument"
                )
            self.definitions.append(f"{name} = {spelled}")
        elif _is_importable(value):
            self.imports.add(f"from {value.__module__} import {own_name}{alias}")
        else:
            text, variables = _definition(value)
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


def _definition(value: Any) -> tuple[str, dict[str, Any]]:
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
    raise ValueError(f"export: cannot find the source of {value.__qualname__}; define it at the top level of a cell")


def _lines(parts: list[str]) -> str:
    return "\n" + "".join(textwrap.indent(f"{part},\n", "    ") for part in parts)


def _sorted_imports(imports: set[str]) -> str:
    groups: dict[bool, list[str]] = {True: [], False: []}
    for line in sorted(imports, key=lambda line: (line.startswith("from"), line)):
        groups[line.split()[1].partition(".")[0] in sys.stdlib_module_names].append(line)
    return "\n\n".join("\n".join(group) for group in groups.values() if group)

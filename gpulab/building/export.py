"""Writes a Net as a plain Python module, with the user's own layers copied in."""

from __future__ import annotations

import builtins
import os
import re
import runpy
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpulab import nn
from gpulab.building import fidelity
from gpulab.building.net import Net
from gpulab.building.writer import CONSTANTS_SUFFIX, Writer, sorted_imports
from gpulab.dtypes import float32
from gpulab.errors import type_name
from gpulab.filesystem import replacing
from gpulab.inspect.model.restore_state import without_side_effects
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
    model.load_state_dict(gl.load({weights}))
    return model.eval()
'''


def to_source(net: Net, name: str = "Network", with_loader: bool = False) -> str:
    """The text of a module that defines the class `name`, with the same layers and `state_dict` keys as the net.

    A module or tensor that a block took from a variable becomes an argument of the class.
    """
    return _Export(net, name, with_loader).text()


def export(net: Net, path: str | os.PathLike[str], *, weights: bool = True, overwrite: bool = False) -> list[Path]:
    """Writes a Net to `path` as a plain Python module, and its weights beside it. Returns the files.

    The module's `load()` gives a model with the same results: it is built and compared with the network before
    anything is written. An existing file is replaced only with `overwrite`.
    """
    path = Path(path).expanduser()
    if path.suffix != ".py":
        raise ValueError(f"export: the file's name must end in .py, got {str(path)!r}")
    title = "".join(word.capitalize() for word in re.findall(r"[^\W_]+", path.stem))
    module = _Export(net, title if title.isidentifier() else "Network", weights)
    imported = {line.split()[1].partition(".")[0] for line in module.writer.imports}
    if path.stem in {*sys.stdlib_module_names, "numpy", *imported} and not path.with_name("__init__.py").exists():
        raise ValueError(f"export: {path.name} would hide the module {path.stem}; call it {path.stem}_net.py")
    data = {path.with_suffix(".safetensors"): net.state_dict()} if weights else {}
    files = [path, *data, *([path.with_suffix(CONSTANTS_SUFFIX)] if module.writer.constants else [])]
    if not overwrite and (taken := [file for file in files if file.exists()]):
        raise FileExistsError(f"export: {taken[0]} exists already, and overwriting was not asked for")
    with replacing(path.resolve()) as partial:
        partial.write_text(module.text(), encoding="utf-8")
        for file in files[1:]:
            save(data.get(file, module.writer.constants), file)
    return files


class _Export:
    """A network's module, which has been run and found to give the network's results."""

    def __init__(self, net: Net, name: str, with_loader: bool) -> None:
        if not isinstance(net, Net):
            raise TypeError(f"export: needs a Net, made of blocks; a {type_name(net)} is Python already")
        if not name.isidentifier():
            raise ValueError(f"export: {name!r} cannot be a class's name")
        self.net, self.name, self.with_loader, self.writer = net, name, with_loader, Writer()
        self.statements = []
        for block_name, block in net.blocks().items():
            if block.built is None or block.spec.make is None:
                raise ValueError(f"export: block {block_name} was changed by hand; write the change in its cell")
            self.statements.append(f"self.{block_name} = {self.writer.layer(block.built)}")
        if not self.statements:
            raise ValueError("export: the network has no blocks")
        if with_loader and "load" in self.writer.names:
            raise ValueError("export: the module defines load(), and a layer uses a load of yours; rename that")
        types = {parameter.dtype for parameter in net.parameters()}
        self.cast = types.pop() if len(types) == 1 and float32 not in types else None
        with self._built() as model:
            mends = fidelity.attributes_to_set(net, model, self.writer)
        if mends:
            self.statements += ["# As they were in the network that was exported.", *mends]
        with self._built() as model:
            fidelity.check(net, model, self.writer)

    def text(self) -> str:
        net, writer, title = self.net, self.writer, self.title()
        needs, loader, definitions = ", ".join(writer.needs), "", writer.definitions
        if self.with_loader:
            cast = f".to(gl.{self.cast.name})" if self.cast else ""
            loader = _LOAD.format(title=title, needs=needs, cast=cast, weights=writer.file_beside(".safetensors"))
        if writer.constants:
            definitions = [f"_CONSTANTS = gl.load({writer.file_beside(CONSTANTS_SUFFIX)}, numpy=True)", *definitions]
        module = _MODULE.format(
            title=title,
            kind="inputs" if net.input_dtype.is_floating_point else "tokens",
            sizes="".join(f", {size}" for size in net.input_shape),
            imports=sorted_imports(writer.imports),
            definitions="".join(f"{definition}\n\n\n" for definition in definitions),
            needs=needs and f", {needs}",
            blocks=textwrap.indent("\n".join(self.statements), " " * 8),
            calls="\n".join(f"        x = self.{block}(x)" for block in net.blocks()),
        )
        return module + loader

    def title(self) -> str:
        """The class's name, which hides no other."""
        title = self.name
        while title in {"Path", *self.writer.names, *self.writer.needs, *vars(builtins)}:
            title += "Net"
        return title

    @contextmanager
    def _built(self) -> Iterator[nn.Module]:
        """A model made by the text so far. It borrows the modules that the network took from variables."""
        with tempfile.TemporaryDirectory() as folder, without_side_effects(self.net):
            path = Path(folder, "exported.py")
            path.write_text(self.text(), encoding="utf-8")
            if self.writer.constants:
                save(self.writer.constants, path.with_suffix(CONSTANTS_SUFFIX))
            try:
                model = runpy.run_path(str(path))[self.title()](**self.writer.needs)
            except Exception as error:
                raise ValueError(
                    f"export: the layers cannot be made again ({type(error).__name__}: {error}). {fidelity.ADVICE}"
                ) from None
            yield model.to(self.cast) if self.cast else model

"""What a run executes, checked and complete in itself, so that it can travel to another process or machine."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import json
import os
import sys
import tokenize
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from gpulab.runs.parameters import plain, substitute

Target = str | os.PathLike[str] | Callable[..., Any]


@dataclass(frozen=True)
class Job:
    kind: Literal["script", "notebook", "function"]
    target: str  # a file's absolute path, or a function's name
    content: bytes = field(repr=False)  # the code with the parameters in it, or the pickled function
    checksum: str | None  # of the code as it was written
    parameters: dict[str, Any]
    seed: int
    arguments: tuple[str, ...]
    directory: str
    import_path: tuple[str, ...]


class Program:
    """A script, notebook or function. It is read once, so editing it does not change the runs that are waiting."""

    def __init__(self, target: Target) -> None:
        self.function = target if callable(target) else None
        self.kind: Literal["script", "notebook", "function"] = "function"
        self.directory, self.source = os.getcwd(), ""
        if callable(target):
            import cloudpickle  # unlike pickle it takes functions from a notebook; nothing of it is stored

            self.name = getattr(target, "__qualname__", type(target).__name__)
            self.pickled, self.import_path = cloudpickle.dumps(target), tuple(map(os.path.abspath, sys.path))
            with contextlib.suppress(OSError, TypeError):
                self.source = inspect.getsource(target)
            return
        path = Path(target).expanduser().resolve()
        if not path.is_file():
            raise FileNotFoundError(f"there is no script or notebook {path}")
        self.name, self.import_path = str(path), (str(path.parent),)
        try:
            if path.suffix == ".ipynb":
                self.kind, self.directory = "notebook", str(path.parent)
                self.notebook = _without_outputs(json.loads(path.read_text(encoding="utf-8-sig")))
                self.source = "\n".join(cell["source"] for cell in _code_cells(self.notebook))
            else:
                with tokenize.open(path) as file:
                    self.kind, self.source = "script", file.read()
        except (ValueError, SyntaxError, KeyError, TypeError) as error:
            what = "a notebook" if path.suffix == ".ipynb" else "a Python script"
            raise ValueError(f"{path} cannot be read as {what} ({type(error).__name__}: {error})") from None

    @property
    def checksum(self) -> str | None:
        return hashlib.sha256(self.source.encode()).hexdigest()[:16] if self.source else None

    def job(self, parameters: Mapping[str, Any], seed: int, arguments: Sequence[str] = ()) -> Job:
        """Raises for a parameter that the program does not have."""
        parameters = {name: plain(name, value) for name, value in parameters.items()}
        if arguments and self.kind != "script":
            raise ValueError(f"only a script takes arguments; give a {self.kind} parameters")
        if self.function is not None:
            try:
                inspect.signature(self.function).bind(**parameters)
            except TypeError as error:
                raise ValueError(f"{self.name} cannot be called with {list(parameters)}: {error}") from None
            content = self.pickled
        elif self.kind == "script":
            content = substitute(self.source, parameters, Path(self.name).name).encode()
        else:
            content = self._notebook_with(parameters)
        return Job(
            self.kind, self.name, content, self.checksum, parameters, seed, tuple(arguments), self.directory,
            self.import_path,
        )  # fmt: skip

    def _notebook_with(self, parameters: dict[str, Any]) -> bytes:
        notebook, name = json.loads(json.dumps(self.notebook)), Path(self.name).name
        if parameters:
            tagged = [cell for cell in _code_cells(notebook) if "parameters" in cell["metadata"].get("tags", ())]
            if not tagged:
                raise ValueError(f'{name} takes no parameters: give the tag "parameters" to the cell that assigns them')
            where = f"the parameters cell of {name}"
            tagged[0]["source"] = substitute(tagged[0]["source"], parameters, where, magics=True)
        return json.dumps(notebook).encode()


def _code_cells(notebook: dict[str, Any]) -> list[dict[str, Any]]:
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def _without_outputs(notebook: dict[str, Any]) -> dict[str, Any]:
    notebook["metadata"].pop("widgets", None)
    for cell in _code_cells(notebook):
        cell |= {"source": "".join(cell["source"]).replace("\r\n", "\n"), "outputs": [], "execution_count": None}
    return notebook

"""What a run executes, checked and complete in itself, so that it can travel to another process or machine."""

from __future__ import annotations

import contextlib
import inspect
import json
import operator
import os
import re
import sys
import tokenize
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from gpulab.runs.fingerprints import code_parts, digest, function_parts
from gpulab.runs.parameters import Assignments
from gpulab.runs.values import UNKNOWN, as_code, plain

Target = str | os.PathLike[str] | Callable[..., Any]

_LONGEST_DEFAULT = 200
_SECRET = re.compile(r"(?i)(^|_)(key|apikey|token|secret|password|passwd|pwd|auth|credentials?)(_|$)")


@dataclass(frozen=True)
class Job:
    kind: Literal["script", "notebook", "function"]
    target: str  # a file's absolute path, or a function's name
    content: bytes = field(repr=False)  # the code with the parameters in it, or the pickled function
    checksum: str | None  # of the code as it was written
    fingerprint: str  # of what the code does
    parameters: dict[str, Any]
    defaults: dict[str, str]  # as code
    shaders: dict[str, str] = field(repr=False)  # the text of those that are swapped
    seed: int
    arguments: tuple[str, ...]
    directory: str
    import_path: tuple[str, ...]


class Program:
    """A script, notebook or function. It is read once, so editing it does not change the runs that are waiting."""

    def __init__(self, target: Target, shaders: Mapping[str, str] | None = None) -> None:
        self.function = target if callable(target) else None
        self.kind: Literal["script", "notebook", "function"] = "function"
        self.directory, self.source, self.shaders = os.getcwd(), "", dict(shaders or {})
        if callable(target):
            self._read_function(target)
        else:
            self._read_file(Path(target).expanduser().resolve())

    def _read_function(self, function: Callable[..., Any]) -> None:
        import cloudpickle  # unlike pickle it takes functions from a notebook; nothing of it is stored

        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.pickled, self.import_path = cloudpickle.dumps(function), tuple(map(os.path.abspath, sys.path))
        with contextlib.suppress(OSError, TypeError):
            self.source = inspect.getsource(function)
        self.fingerprint, defaults = digest(function_parts(function)), {}
        for name, parameter in inspect.signature(function).parameters.items():
            with contextlib.suppress(TypeError):
                defaults[name] = as_code(plain(name, parameter.default))
        self.defaults = _fit_to_record(defaults)

    def _read_file(self, path: Path) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"there is no script or notebook {path}")
        self.name, self.import_path = str(path), (str(path.parent),)
        try:
            if path.suffix == ".ipynb":
                self.kind, self.directory = "notebook", str(path.parent)
                self.notebook = _without_outputs(json.loads(path.read_text(encoding="utf-8-sig")))
                cells = _code_cells(self.notebook)
                self._tagged = [i for i, cell in enumerate(cells) if "parameters" in cell["metadata"].get("tags", ())]
                where = f"the parameters cell of {path.name}"
                self._assignments = Assignments([cell["source"] for cell in cells], self._tagged, where, magics=True)
            else:
                with tokenize.open(path) as file:
                    self.kind, self._assignments = "script", Assignments([file.read()], [0], path.name)
        except (ValueError, SyntaxError, KeyError, TypeError) as error:
            what = "a notebook" if path.suffix == ".ipynb" else "a Python script"
            raise ValueError(f"{path} cannot be read as {what} ({type(error).__name__}: {error})") from None
        self.source = "\n".join(self._assignments.cells)
        self.fingerprint = digest(part for code in self._assignments.cells for part in code_parts(code))
        self.defaults = _fit_to_record(self._assignments.defaults)

    def default(self, name: str) -> Any:
        """What a script or a notebook itself gives a parameter, as far as can be told without running it."""
        return UNKNOWN if self.function else self._assignments.default(name)

    def job(self, parameters: Mapping[str, Any], seed: int, arguments: Sequence[str] = ()) -> Job:
        """Raises for a parameter that the program does not have."""
        parameters = {name: plain(name, value) for name, value in parameters.items()}
        if arguments and self.kind != "script":
            raise ValueError(f"only a script takes arguments; give a {self.kind} parameters")
        return Job(
            kind=self.kind,
            target=self.name,
            content=self._content(parameters),
            checksum=digest([self.source]) if self.source else None,
            fingerprint=self.fingerprint,
            parameters=parameters,
            defaults=self.defaults,
            shaders=self.shaders,
            seed=operator.index(seed),
            arguments=tuple(arguments),
            directory=self.directory,
            import_path=self.import_path,
        )

    def _content(self, parameters: dict[str, Any]) -> bytes:
        if self.function is not None:
            try:
                inspect.signature(self.function).bind(**parameters)
            except TypeError as error:
                raise ValueError(f"{self.name} cannot be called with {list(parameters)}: {error}") from None
            return self.pickled
        if self.kind == "script":
            return self._assignments.replaced(parameters)[0].encode()
        if parameters and not self._tagged:
            name = Path(self.name).name
            raise ValueError(f'{name} takes no parameters: give the tag "parameters" to the cell that assigns them')
        notebook = json.loads(json.dumps(self.notebook))
        for cell, source in zip(_code_cells(notebook), self._assignments.replaced(parameters), strict=True):
            cell["source"] = source
        return json.dumps(notebook).encode()


def _fit_to_record(defaults: dict[str, str]) -> dict[str, str]:
    """Reports are passed around, so text that is named as a secret stays out. So do data and empty containers."""
    return {
        name: code
        for name, code in defaults.items()
        if len(code) <= _LONGEST_DEFAULT and code not in ("[]", "{}") and not name.startswith("_")
        if not (_SECRET.search(name) and re.search("['\"]", code))
    }


def _code_cells(notebook: dict[str, Any]) -> list[dict[str, Any]]:
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def _without_outputs(notebook: dict[str, Any]) -> dict[str, Any]:
    notebook["metadata"].pop("widgets", None)
    for cell in _code_cells(notebook):
        cell |= {"source": "".join(cell["source"]).replace("\r\n", "\n"), "outputs": [], "execution_count": None}
    return notebook

"""Whether a program is still the one that ran: checksums of what it does, which comments and layout do not move."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import hashlib
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpulab.dtypes import DType
from gpulab.kernels import Kernel, KernelOp
from gpulab.nn.module import Module
from gpulab.tensors import transfer
from gpulab.tensors.tensor import Tensor

_PACKAGE = Path(__file__).parents[1]


def digest(parts: Iterable[str | bytes | memoryview]) -> str:
    checksum = hashlib.sha256()
    for part in parts:
        checksum.update(part.encode(errors="replace") if isinstance(part, str) else part)
    return checksum.hexdigest()[:16]


def code_parts(code: str | bytes) -> Iterator[str | bytes]:
    try:
        yield ast.unparse(ast.parse(code))
    except (SyntaxError, ValueError):  # as a cell with magics is
        yield code


def function_parts(function: Any) -> Iterator[str | bytes | memoryview]:
    """Its code, and that of the helpers and the settings and data that it reaches in its own module or notebook."""
    inner = function.func if isinstance(function, functools.partial) else function
    homes, seen = {"__main__", getattr(inner, "__module__", None)}, dict[int, Any]()

    def parts(value: Any) -> Iterator[str | bytes | memoryview]:
        yield f"<{type(value).__name__}>"
        if value is None or isinstance(value, (bool, int, float, complex, str, bytes, Path, range, np.generic, DType)):
            yield str(value)
        elif isinstance(value, (set, frozenset)):
            yield from sorted(digest(parts(item)) for item in value)
        elif isinstance(value, tuple):
            yield from (part for item in value for part in parts(item))
        elif id(value) not in seen:
            seen[id(value)] = value  # kept alive, so that no other object gets its id
            if isinstance(value, np.ndarray) and not value.dtype.hasobject and not isinstance(value, np.memmap):
                yield f"{value.dtype} {value.shape}"
                yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
            else:
                yield from parts(_contents(value, homes))

    return parts(function)


def _contents(value: Any, homes: set[Any]) -> Any:
    """What of an object decides a result. Of a library's own functions and objects, that is only which they are."""
    match value:
        case list():
            return tuple(value)
        case dict():
            return tuple(value.items())
        case types.CodeType():
            return value.co_code, value.co_names, value.co_consts
        case types.FunctionType() if value.__module__ in homes:
            used = [value.__globals__.get(name) for name in dict.fromkeys(_global_names(value.__code__))]
            return value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, used
        case types.CellType():
            with contextlib.suppress(ValueError):  # not assigned yet
                return value.cell_contents
        case functools.partial():
            return value.func, value.args, value.keywords
        case staticmethod() | classmethod():
            return value.__func__
        case property():
            return value.fget
        case types.MethodType():
            return value.__func__, value.__self__
        case type() if value.__module__ in homes:
            own = [(name, item) for name, item in vars(value).items() if name[:2] != "__" or callable(item)]
            return value.__bases__, own
        case type() | types.FunctionType() | types.BuiltinFunctionType() | types.ModuleType():
            return value.__name__
        case np.memmap():
            return value.filename, value.shape
        case np.ndarray():
            return value.tolist()
        case Tensor():
            return transfer.download(value)
        case Kernel():
            return value.listing.text, value.fixed
        case KernelOp():
            return value.forward, value.backwards
        case Module():
            return type(value), repr(value), value.state_dict()
        case _ if type(value).__module__ in (*homes, "types", "argparse"):
            return type(value), getattr(value, "__dict__", None)
        case _ if hasattr(value, "detach"):  # PyTorch
            return transfer.as_array(value)[0]
        case _ if hasattr(value, "to_numpy"):
            return list(getattr(value, "columns", ())), value.to_numpy()
    return None


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def file_checksum(path: str) -> str | None:
    with contextlib.suppress(OSError):
        return digest(code_parts(Path(path).read_bytes()))
    return None


class OwnModules:
    """The checksums of the modules that this process has imported from the user's folders."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._folders, self._seen = tuple(folders), {"__main__", "__mp_main__"}
        self._installed = _PACKAGE, Path(sys.prefix), Path(sys.base_prefix)
        self._checksums: dict[str, str | None] = {}

    def checksums(self) -> dict[str, str | None]:
        """Each is taken when its module is first seen, so that a later edit is not mistaken for what ran."""
        modules, prefixes = sys.modules.copy(), tuple(map(str, self._folders))
        for name in modules.keys() - self._seen:
            self._seen.add(name)
            module = modules[name]
            file = vars(module).get("__file__") if type(module) is types.ModuleType else None
            if isinstance(file, str) and file.endswith(".py") and file.startswith(prefixes) and self._is_own(file):
                self._checksums[file] = file_checksum(file)
        return dict(sorted(self._checksums.items()))

    def _is_own(self, file: str) -> bool:
        return "site-packages" not in file and not any(map(Path(file).is_relative_to, self._installed))

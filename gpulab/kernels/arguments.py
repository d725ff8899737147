"""Checks the arguments of a kernel's call, and works out the sizes that it leaves to its tensors."""

from __future__ import annotations

import contextlib
import difflib
import numbers
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gpulab.errors import LimitError, ShaderError
from gpulab.kernels.reflection import Binding, Interface
from gpulab.kernels.stand_ins import bound_type
from gpulab.ops.creation import tensor
from gpulab.runtime.compiler.declarations import Operand
from gpulab.runtime.compiler.expressions import scalar
from gpulab.runtime.compiler.sizes import as_declared, infer_sizes
from gpulab.tensors.tensor import Shape, Tensor


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of {value.dtype.name} with shape {value.shape}"
    kind = type(value)
    if isinstance(value, (numbers.Number, str)):
        return f"the {kind.__name__} {value!r}"
    library = kind.__module__.partition(".")[0]
    return f"a {library}.{kind.__name__}" if library in ("numpy", "torch", "pandas") else f"a {kind.__name__}"


@contextlib.contextmanager
def blamed_on(kernel: str) -> Iterator[None]:
    """Complaints inside become ShaderErrors that begin with the kernel's name."""
    try:
        yield
    except LimitError:
        raise
    except (ShaderError, ValueError) as error:
        raise ShaderError(f"{kernel}: {str(error).removeprefix(f'{kernel}: ')}") from None


def refuse_unknown(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, list(known), 1)
            raise ShaderError(
                f"has no argument {name}{f' (did you mean {close[0]}?)' if close else ''}; it takes {', '.join(known)}"
            )


def as_number(name: str, kind: str, value: Any) -> Any:
    """A value for a constant of this GLSL type. An int may stand for a float, but no float for an int."""
    is_whole = isinstance(value, (int, np.integer, np.bool_))
    if kind == "float" and (is_whole or isinstance(value, (float, np.floating))):
        return float(value)
    if not is_whole:
        hint = "; pass its item(), or declare a buffer" if isinstance(value, Tensor) else ""
        hint += "; give one value, since only `tune` tries several" * isinstance(value, (tuple, list, range))
        raise ShaderError(
            f"{name} is {'an' if kind == 'int' else 'a'} {kind} constant, but got {describe(value)}{hint}"
        )
    low, end = {"int": (-(1 << 31), 1 << 31), "uint": (0, 1 << 32), "bool": (0, 2)}[kind]
    if not low <= int(value) < end:
        raise ShaderError(f"{name} is {'an' if kind == 'int' else 'a'} {kind} constant, which cannot hold {value}")
    return bool(value) if kind == "bool" else int(value)


def as_size(name: str, value: Any) -> int:
    if not (isinstance(value, (int, np.integer)) and 0 <= value < 1 << 32):
        raise ShaderError(f"{name} is a size, so it is a whole number from 0 to 2**32 - 1, not {describe(value)}")
    return int(value)


def as_operand(binding: Binding, role: str, value: Any) -> Tensor:
    name = binding.name
    if isinstance(value, (np.ndarray, list)) and role == "input":
        value = tensor(value)
    if not isinstance(value, Tensor):
        raise ShaderError(f"{name} is a buffer of {binding.type} and needs a tensor, but got {describe(value)}")
    if (dtype := bound_type(binding, value.dtype)) is None:
        raise ShaderError(
            f"{name} is a buffer of {binding.type}, but got {describe(value)}; "
            f"convert it with .to(gl.{binding.dtypes[0].name})"
        )
    nbytes = value.numel() * dtype.itemsize
    if nbytes < binding.least_bytes:
        raise ShaderError(f"{name} is declared with {binding.least_bytes} bytes, but got {describe(value)}")
    if binding.stride and (nbytes - binding.least_bytes) % binding.stride:
        raise ShaderError(
            f"{name} has elements of {binding.stride} bytes, and {describe(value)} does not fill the last"
        )
    if (
        role != "input"
        and value.numel()
        and any(n > 1 and not step for n, step in zip(value.shape, value.strides, strict=True))
    ):
        raise ShaderError(f"{name} is written, but it is an expanded tensor whose elements share memory; clone() it")
    return value


def pack_constants(interface: Interface, values: Mapping[str, Any]) -> list[int]:
    """The push constants as words."""
    words = [0] * interface.push_words
    for constant in interface.constants:
        name, count, value = constant.name, len(constant.words), values[constant.name]
        parts = np.asarray(value, object).reshape(-1) if count > 1 and not isinstance(value, Tensor) else [value]
        if len(parts) != count:
            raise ShaderError(f"{name} is a constant of {count} numbers, but got {value!r}")
        for word, part in zip(constant.words, parts, strict=True):
            words[word] = scalar(as_number(name, constant.kind, part), constant.kind).bits
    return words


def as_extent(name: str, value: Any) -> tuple[int, ...]:
    """The argument `threads` or `groups` as one to three counts."""
    counts = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if not 1 <= len(counts) <= 3 or not all(isinstance(n, (int, np.integer)) and 0 <= n < 1 << 32 for n in counts):
        raise ShaderError(f"{name} is one to three whole numbers (x, y, z), not {value!r}")
    return tuple(map(int, counts))


def match_shapes(
    operands: Mapping[str, Operand], tensors: Mapping[str, Tensor], values: dict[str, Any]
) -> dict[str, Shape]:
    """Adds to `values` the sizes that the tensors have, and returns the shapes of the operands that were not given.

    An operand's first size takes all the leading axes that a tensor has to spare, and hands them on to the outputs.
    """
    given = {name: as_declared(operands[name], x.shape) for name, x in tensors.items() if name in operands}
    leading: dict[str, Shape] = {}
    source = infer_sizes(operands, given, values)
    for name in given:
        dims, shape = operands[name].dims, tensors[name].shape
        axes = shape[: len(shape) - len(dims) + 1]
        if dims and dims[0].name and len(axes) != 1 and leading.setdefault(dims[0].name, axes) != axes:
            raise ShaderError(
                f"{name} has shape {shape}, but {dims[0].name} already stands for the axes {leading[dims[0].name]}"
            )
    if missing := {size for operand in operands.values() for dim in operand.dims for size in dim.names} - values.keys():
        raise ShaderError(f"no tensor tells the size {', '.join(sorted(missing))}; pass it as an argument")
    shapes = {}
    for name, operand in operands.items():
        wanted = tuple(dim(values) for dim in operand.dims)
        if name in given and wanted != given[name]:
            dim, size = next((dim, a) for dim, a, b in zip(operand.dims, wanted, given[name], strict=True) if a != b)
            teller = source.get(dim.text)
            reason = f" (from {teller}, of shape {tensors[teller].shape})" if teller else ""
            raise ShaderError(f"{operand} has shape {tensors[name].shape}, but {dim} is {size}{reason}")
        if min(wanted, default=0) < 0:
            raise ShaderError(f"{operand} would have shape {wanted}")
        if name not in given:
            shapes[name] = wanted and (*leading.get(operand.dims[0].text, wanted[:1]), *wanted[1:])
    return shapes


def as_text(value: Any) -> str:
    """Whole numbers, alike whatever container or NumPy type they come in."""
    return " ".join(map(str, np.ravel(value).tolist()))

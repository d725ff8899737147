"""What PyTorch lets every op take, in one place: NumPy's keywords, `out=`, and other libraries' arrays and types.

Ops are written for tensors and their own keywords. `gl` and `Tensor` show each of them through `lenient`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.errors import type_name
from gpulab.ops.creation import is_foreign_array, tensor
from gpulab.ops.elementwise.inplace import copy_, set_data
from gpulab.tensors.tensor import Tensor

_OTHER_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other"}
_OTHER_KEYWORDS["from"] = "low"  # which Python reserves, so no function can have it
_ABOUT_MEMORY = {"memory_format", "layout", "pin_memory", "non_blocking"}  # none of them changes a value
_PLAIN = {Tensor, DType, int, float, bool, str, type(None)}  # it gains each other type that needs no converting


def _is_plain(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return _PLAIN.issuperset(map(type, value)) or all(map(_is_plain, value))
    if isinstance(value, Tensor):
        _PLAIN.add(type(value))
    return isinstance(value, Tensor) or type(value) in _PLAIN


def _takes_tensors(annotation: str) -> bool:
    return "Tensor" in annotation or "Operand" in annotation


def _converted(value: Any, annotation: str) -> Any:
    if _takes_tensors(annotation):
        if isinstance(value, (tuple, list)) and "Sequence[Tensor" in annotation:
            return [_converted(each, "Tensor") for each in value]
        return tensor(value) if is_foreign_array(value) else value
    return dtypes.as_dtype(value) if "DType" in annotation and value is not None else value


def _store(op: str, result: Any, out: Any) -> Any:
    if not isinstance(result, Tensor):
        stored = [_store(op, *pair) for pair in zip(result, out, strict=True)]
        return type(result)(*stored) if hasattr(result, "_fields") else tuple(stored)
    if not isinstance(out, Tensor):
        raise TypeError(f"{op}: out must be a gl.Tensor, got {type_name(out)}")
    if dtypes.category(result.dtype) > dtypes.category(out.dtype):
        raise TypeError(f"{op}: a {result.dtype} result cannot be stored in a {out.dtype} tensor")
    if out.shape != result.shape:
        if out.numel():
            raise ValueError(f"{op}: the result has shape {result.shape}, but out has {out.shape}")
        set_data(out, out.new_empty(result.shape))
    return copy_(out, result)


def lenient(op: Callable[..., Any], module: str, name: str) -> Callable[..., Any]:
    """The op as `module` shows it under `name`. A call that it would take anyway goes straight through."""
    parameters = inspect.signature(op).parameters
    annotations = {key: str(each.annotation) for key, each in parameters.items()}
    rest = next((key for key, each in parameters.items() if each.kind is each.VAR_POSITIONAL), None)
    by_position = [annotations[key] for key, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    keywords = parameters.keys() - {rest}

    def translated(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kinds = [*by_position, *[annotations.get(rest or "", "")] * len(args)]
        args, named = tuple(map(_converted, args, kinds)), {}
        for key, value in kwargs.items():
            if key not in parameters and (own := _OTHER_KEYWORDS.get(key)) in parameters.keys() - kwargs.keys():
                key = str(own)
            if key in parameters or key not in _ABOUT_MEMORY:
                named[key] = _converted(value, annotations.get(key, ""))
        if rest in named:  # `zeros(size=(2, 3))`, where `zeros(2, 3)` is allowed too
            args += (*(named.pop(key) for key in list(parameters)[len(args) : len(by_position)] if key in named),)
            args += (named.pop(str(rest)),)
        out = None if "out" in parameters else named.pop("out", None)
        return op(*args, **named) if out is None else _store(op.__name__, op(*args, **named), out)

    def with_keywords(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for key, value in kwargs.items():
            if key not in keywords or (type(value) not in _PLAIN and not _is_plain(value)):
                return translated(args, kwargs)
        return op(*args, **kwargs)

    def check_operands(*args: Any, **kwargs: Any) -> Any:
        for value in args:
            if type(value) not in _PLAIN and not _is_plain(value):
                return translated(args, kwargs)
        return with_keywords(args, kwargs) if kwargs else op(*args)

    def check_keywords(*args: Any, **kwargs: Any) -> Any:
        return with_keywords(args, kwargs) if kwargs else op(*args)

    by_caller = [*by_position, annotations.get(rest or "", "")][name.startswith("Tensor.") :]
    call = functools.wraps(op)(check_operands if any(map(_takes_tensors, by_caller)) else check_keywords)
    call.__module__, call.__qualname__ = module, name  # where pickle finds it
    return call


def _is_op(value: Any) -> bool:
    return inspect.isfunction(value) and inspect.unwrap(value).__module__.startswith(("gpulab.ops", "gpulab.linalg"))


def accept_spellings(namespace: dict[str, Any]) -> None:
    """Makes the ops among a module's `globals()` lenient."""
    for name, value in namespace.items():
        if _is_op(value) and name in namespace.get("__all__", namespace):
            namespace[name] = lenient(value, namespace["__name__"], name)

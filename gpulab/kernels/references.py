"""Calls some other function with a kernel's arguments, and says which of the kernel's values agree with it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.kernels.examples import Example
from gpulab.kernels.kernel import Kernel
from gpulab.kernels.pairing import KernelOp, forward_of
from gpulab.tensors.tensor import Shape, Tensor

Arrays = dict[str, np.ndarray]

_SAMPLE = 1 << 16
_RTOL = {dtypes.float32: 1e-4, dtypes.float16: 4e-3, dtypes.bfloat16: 3e-2}


def host(x: Any) -> np.ndarray:
    """Values as float64, which holds every type of the device exactly."""
    return np.asarray(x.detach().numpy() if hasattr(x, "detach") else x).astype(np.float64)


def bound(function: Callable[..., Any], kernel: Kernel, given: Mapping[str, Any]) -> Callable[[], Any]:
    """`function` with the arguments of a kernel's call: by name if it has the kernel's names, otherwise in order."""
    read = [name for name, role in kernel.roles.items() if role != "output"]
    values = kernel.declared.defaults | dict(given)
    if isinstance(function, (Kernel, KernelOp)):
        other = forward_of(function)
        named = {name: value for name, value in given.items() if name in other.names}
        if not named.keys() >= other.roles.keys() - set(other.allocated):
            named = {name: value for name, value in named.items() if name not in [*other.roles, *other.declared.sizes]}
            named |= dict(zip(other.required, (values[name] for name in kernel.required), strict=False))
        return lambda: function(**named)
    parameters: list[inspect.Parameter] = []
    with contextlib.suppress(ValueError):  # many functions written in C have no signature
        parameters = list(inspect.signature(function).parameters.values())
    parameters = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    needed = [each.name for each in parameters if each.default is each.empty]
    constants = [name for name in kernel.required if name not in kernel.roles]
    named = {each.name: values[each.name] for each in parameters if each.name in constants and each.name not in needed}
    values = kernel.constants | values
    can_name = all(each.kind is not each.POSITIONAL_ONLY for each in parameters)
    if can_name and set(needed) <= values.keys() and set(needed) & set(read):
        return lambda: function(**named, **{name: values[name] for name in needed})
    positional = [values[name] for name in [*read, *constants][: max(len(read), len(needed))]]
    return lambda: function(*positional, **named)


def expected(reference: Callable[..., Any], kernel: Kernel, example: Example) -> Arrays:
    """What the reference gives for each tensor that the kernel writes. It gets arrays, or tensors if it needs them."""
    if not callable(reference):
        raise TypeError(f"{kernel.name}: the reference must be a function, not a {type(reference).__name__}")
    given = example.fresh(kernel)
    if not str(getattr(reference, "__module__", "")).startswith("gpulab"):
        arrays = {
            name: host(x) if x.dtype.is_floating_point else x.numpy()
            for name, x in given.items()
            if isinstance(x, Tensor)
        }
        try:
            with np.errstate(all="ignore"):
                result = bound(reference, kernel, given | arrays)()
        except (TypeError, AttributeError):  # it uses what only tensors have; any other fault comes up again
            result = bound(reference, kernel, given)()
    else:
        result = bound(reference, kernel, given)()
    return by_output(kernel, result)


def by_output(kernel: Kernel, result: Any) -> Arrays:
    """A function's result, a value or a tuple or a dict, under the names of the kernel's outputs."""
    if not isinstance(result, Mapping):
        results = result if isinstance(result, tuple) else (result,)
        result = dict(zip(kernel.written, results, strict=True)) if len(results) == len(kernel.written) else {}
    if not result or not result.keys() <= set(kernel.written) or any(x is None for x in result.values()):
        raise ValueError(
            f"{kernel.name}: writes {', '.join(kernel.written)}, so the reference must return "
            + ("one array" if len(kernel.written) == 1 else "a tuple of these, or a dict of some of them")
        )
    return {name: host(x) for name, x in result.items()}


def common_shape(name: str, got: Shape, wanted: Shape) -> Shape:
    """The shape to compare in. A flat buffer takes the reference's."""
    own, other = ([size for size in shape if size != 1] for shape in (got, wanted))
    if own != other and (min(len(own), len(other)) > 1 or np.prod(own) != np.prod(other)):
        raise ValueError(f"the kernel's {name} has shape {got}, but the reference gives {wanted}")
    return max(got, wanted, key=len)


def typical_size(x: np.ndarray) -> float:
    """The median size of the values that are finite and not zero, or of a sample of them."""
    x = x.reshape(-1)[:: x.size // _SAMPLE | 1]
    sizes = np.abs(x[np.isfinite(x) & (x != 0)])
    return float(np.median(sizes)) if sizes.size else 0.0


def default_rtol(tensors: Mapping[str, Any], output: str) -> float:
    """What rounding explains in the coarsest type among a call's tensors. Whole numbers must be exact."""
    types = [x.dtype for x in tensors.values() if isinstance(x, Tensor)]
    return max(_RTOL.get(dtype, 0.0) for dtype in types) if tensors[output].dtype.is_floating_point else 0.0


def differs(got: np.ndarray, wanted: np.ndarray, rtol: float, atol: float | None = None) -> np.ndarray:
    """Where values are further apart than rounding explains. Sums that cancel keep the error of a typical one."""
    atol = rtol * typical_size(wanted) if atol is None else atol
    flat, right = got.reshape(-1), wanted.reshape(-1)
    apart = np.empty(right.shape, bool)
    for start in range(0, right.size, _SAMPLE):  # in pieces that stay in the cache
        piece = slice(start, start + _SAMPLE)
        apart[piece] = ~np.isclose(flat[piece], right[piece], rtol, atol, equal_nan=True)
    return apart.reshape(wanted.shape)


def agrees(got: Arrays, wanted: Arrays, tensors: Mapping[str, Any], rtol: float | None = None) -> bool:
    return all(
        got[name].size == values.size
        and not differs(got[name], values, default_rtol(tensors, name) if rtol is None else rtol).any()
        for name, values in wanted.items()
        if name in got
    )

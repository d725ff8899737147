"""Calls some other function with a kernel's arguments, and says which of the kernel's values agree with it."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import numbers
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.autograd.differences import ROUNDING, typical
from gpulab.errors import DeviceError, OutOfMemoryError, type_name
from gpulab.kernels.arguments import describe
from gpulab.kernels.examples import Example
from gpulab.kernels.kernel import Kernel
from gpulab.kernels.pairing import KernelOp, forward_of
from gpulab.ops.creation import tensor
from gpulab.tensors.tensor import Shape, Tensor

Arrays = dict[str, np.ndarray]

_SAMPLE = 1 << 16
_RTOL = {dtypes.float32: 1e-4, dtypes.float16: 4e-3, dtypes.bfloat16: 3e-2}
_ADVICE = {
    "truth value|to Python scalars|exactly one element": "It gets whole arrays: use np.where, np.exp and so on",
    "must be Tensor": "PyTorch's functions need torch.from_numpy(x), and cannot be timed here",
    "does not support ufuncs": "It gets tensors: use gpulab's functions, since NumPy's do not run on the GPU",
    "'bitwise_xor'": "A power is written **",
}


def host(x: Any) -> np.ndarray:
    """Values as float64, which holds every type of the device exactly."""
    return np.asarray(x.detach().numpy() if hasattr(x, "detach") else x).astype(np.float64)


def written(kernel: Kernel, name: str, x: Any) -> np.ndarray:
    """The values of one of the kernel's outputs, as `host` gives them."""
    return host(_as_array(kernel, name, x) if isinstance(x, Tensor) else x)


def _as_array(kernel: Kernel, name: str, x: Tensor) -> np.ndarray:
    """An int32 tensor in a `uint` buffer stands for its bits."""
    is_uint = any(each.name == name and each.type == "uint" for each in kernel.interface.bindings)
    if is_uint and x.dtype is dtypes.int32:
        return x.numpy().view(np.uint32)
    return host(x) if x.dtype.is_floating_point else x.numpy()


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
    if isinstance(function, type):
        raise TypeError(f"it is a class; write {function.__name__}() to make one")
    if isinstance(function, np.ufunc) and function.nin < len(read):  # it would take the next one as its output
        raise TypeError(f"it takes {function.nin} of the kernel's {len(read)} inputs")
    parameters: list[inspect.Parameter] = []
    with contextlib.suppress(ValueError):  # many functions written in C have no signature
        parameters = list(inspect.signature(function).parameters.values())
    parameters = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    needed = [each.name for each in parameters if each.default is each.empty]
    constants = [name for name in kernel.required if name not in kernel.roles]
    named = {each.name: values[each.name] for each in parameters if each.name in constants and each.name not in needed}
    values = kernel.constants | values
    can_name = all(each.kind is not each.POSITIONAL_ONLY for each in parameters)
    if can_name and set(needed) <= values.keys() and (set(needed) & set(read) or not read):
        return lambda: function(**named, **{name: values[name] for name in needed})
    positional = [values[name] for name in [*read, *constants][: max(len(read), len(needed))]]
    return lambda: function(*positional, **named)


def expected(reference: Callable[..., Any], kernel: Kernel, example: Example) -> Arrays:
    """What the reference gives for each tensor that the kernel writes. It gets arrays, or tensors if it needs them."""
    if not callable(reference):
        raise TypeError(f"{kernel.name}: the reference must be a function, not a {type_name(reference)}")
    given = example.fresh(kernel)
    with (
        blamed_on_function(f"{kernel.name}: the reference {name_of(reference)}", kernel, example),
        np.errstate(all="ignore"),
    ):
        result = _on_arrays_or_tensors(reference, kernel, given)
    return by_output(kernel, result)


def _on_arrays_or_tensors(reference: Callable[..., Any], kernel: Kernel, given: dict[str, Any]) -> Any:
    if str(getattr(reference, "__module__", "")).startswith("gpulab"):
        return bound(reference, kernel, given)()
    arrays = {name: _as_array(kernel, name, x) for name, x in given.items() if isinstance(x, Tensor)}
    try:
        return bound(reference, kernel, given | arrays)()
    except (TypeError, AttributeError) as error:  # it may use what only tensors have
        first = error
    try:
        return bound(reference, kernel, given)()
    except Exception:
        *_, (frame, _) = traceback.walk_tb(first.__traceback__)
        in_an_op = frame.f_globals["__name__"].startswith("gpulab.") and frame.f_globals["__name__"] != __name__
        if in_an_op or isinstance(getattr(first, "obj", None), np.ndarray):
            raise  # it is written for tensors, so this is its real fault
    raise first


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__).strip("<>")


@contextlib.contextmanager
def blamed_on_function(who: str, kernel: Kernel, example: Example) -> Iterator[None]:
    """An error inside says whose it is and what that was given, since the user made up none of the arguments."""
    try:
        yield
    except (OutOfMemoryError, DeviceError):
        raise
    except Exception as error:
        shapes = [
            f"{name} {x.shape}" for name, x in example.given.items() if kernel.roles.get(name, "output") != "output"
        ]
        advice = next((f" {text}." for words, text in _ADVICE.items() if re.search(words, str(error))), "")
        given = f", given {' and '.join(shapes)}" * bool(shapes)
        raise ValueError(f"{who} failed{given}.{advice}\n{type(error).__name__}: {error}") from error


def leeway(reference: Callable[..., Any], kernel: Kernel, example: Example, wanted: Arrays) -> Arrays:
    """How far the reference moves when made-up inputs move by a rounding. Near a pole or a jump, that is far.

    No float32 kernel can do better, since its first operation rounds as much.
    """
    given, random = example.given, np.random.default_rng(0)
    names = [name for name in example.made_up if getattr(given[name], "dtype", None) is dtypes.float32]
    found = {name: np.zeros(x.shape) for name, x in wanted.items()}
    again = expected(reference, kernel, example)
    is_steady = all(np.array_equal(again[name], x, equal_nan=True) for name, x in wanted.items())
    for mixed in (False, True, True) if names and is_steady else ():
        signs = {name: random.choice((-1, 1), given[name].shape) if mixed else 1 for name in names}
        for step in (ROUNDING[dtypes.float32], -ROUNDING[dtypes.float32]):
            moved = {name: tensor(host(given[name]) * (1 + step * signs[name]), dtypes.float32) for name in names}
            for name, x in expected(reference, kernel, dataclasses.replace(example, given=given | moved)).items():
                with np.errstate(invalid="ignore"):
                    found[name] = np.fmax(found[name], np.abs(x - wanted[name]))
    return found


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
    found = {}
    for name, x in result.items():
        try:
            found[name] = written(kernel, name, x)
        except (TypeError, ValueError):
            raise ValueError(f"{kernel.name}: the reference must give an array for {name}, not {describe(x)}") from None
    return found


def common_shape(name: str, got: Shape, wanted: Shape) -> Shape:
    """The shape to compare in. A flat buffer takes the reference's."""
    own, other = ([size for size in shape if size != 1] for shape in (got, wanted))
    if own != other and (min(len(own), len(other)) > 1 or np.prod(own) != np.prod(other)):
        raise ValueError(f"the kernel's {name} has shape {got}, but the reference gives {wanted}")
    return max(got, wanted, key=len)


def typical_size(x: np.ndarray) -> float:
    """The median size of the values that are finite and not zero, or of a sample of them."""
    return typical(x.reshape(-1)[:: x.size // _SAMPLE | 1])


def default_rtol(tensors: Mapping[str, Any], output: str) -> float:
    """What rounding explains in the coarsest type among a call's tensors. Whole numbers must be exact."""
    types = [x.dtype for x in tensors.values() if isinstance(x, Tensor)]
    return max(_RTOL.get(dtype, 0.0) for dtype in types) if tensors[output].dtype.is_floating_point else 0.0


def refuse_negative(**tolerances: float | None) -> None:
    for name, value in tolerances.items():
        if value is not None and not (isinstance(value, numbers.Real) and value >= 0):
            raise ValueError(f"{name} is a tolerance, so it is a number from 0 up, not {describe(value)}")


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

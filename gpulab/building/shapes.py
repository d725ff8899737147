"""What flows between layers: finding it without running them, and giving a constructor its input size."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from gpulab import dtypes, nn
from gpulab.building.parsing import Spec, Written
from gpulab.dtypes import DType
from gpulab.inspect.dry_run import dry_run
from gpulab.ops.creation import zeros
from gpulab.tensors.tensor import Shape, Tensor

BATCH = 3  # a size that hides no mistake by broadcasting

_CHANNELS = {"in_channels", "num_features", "num_channels", "channels"}
_NOT_SIZES = {"kernel_size", "output_size"}


class Flow(NamedTuple):
    """A batch on its way through the network. `tokens` is the size of the vocabulary, if it holds tokens."""

    shape: Shape
    dtype: DType = dtypes.float32
    tokens: int | None = None

    def __str__(self) -> str:
        sizes = ["batch" if axis == 0 and size == BATCH else str(size) for axis, size in enumerate(self.shape)]
        return f"[{', '.join(sizes)}]" + ("" if self.dtype is dtypes.float32 else f" {self.dtype.name}")


def is_built_in(make: Any) -> bool:
    return str(getattr(make, "__module__", "")).startswith("gpulab.")


def probe(layer: nn.Module, flow: Flow) -> tuple[Flow, bool]:
    """What the layer makes of a flow, and whether that is the first item of a tuple."""

    def run() -> tuple[Flow, bool]:
        result = layer(zeros(flow.shape, dtype=flow.dtype))
        out = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(out, Tensor):
            raise TypeError(f"a layer must return a tensor, or a tuple that begins with one, not {type(out).__name__}")
        return Flow(out.shape, out.dtype, flow.tokens if out.dtype is dtypes.int32 else None), out is not result

    return dry_run(layer, run)


def complete(make: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], flow: Flow) -> tuple[list, dict]:
    """A constructor's arguments, with the input size in front if it takes one and was not given it."""
    signature = inspect.signature(make)
    if "batch_first" in signature.parameters and is_built_in(make):
        kwargs = kwargs | {"batch_first": kwargs.get("batch_first", True)}
    if _wants_size(make, signature, args, kwargs):
        args = [_input_size(make, next(iter(signature.parameters)), flow), *args]
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"{make.__name__}: {error}; it takes {', '.join(signature.parameters) or 'none'}") from None
    for name, value in given.items():
        parameter = signature.parameters[name]
        if is_built_in(make) and isinstance(parameter.default, bool) and not isinstance(value, bool):
            raise TypeError(f"{make.__name__}: {name} must be True or False, not {value!r}")
        if is_built_in(make) and parameter.annotation == "int" and not hasattr(value, "__index__"):
            raise TypeError(f"{make.__name__}: {name} must be a whole number, not {value!r}")
    return args, kwargs


def _wants_size(make: Callable[..., Any], signature: inspect.Signature, args: list, kwargs: dict[str, Any]) -> bool:
    parameters = list(signature.parameters.values())
    if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD or parameters[0].name in kwargs:
        return False
    first = parameters[0]
    annotation = getattr(first.annotation, "__name__", str(first.annotation))
    if first.default is not first.empty or not (first.annotation is first.empty or "int" in annotation):
        return False
    with_size, without = _binds(signature, [0, *args], kwargs), _binds(signature, args, kwargs)
    if not inspect.isclass(make):
        return with_size and not without
    if is_built_in(make.__init__) and (first.name in _NOT_SIZES or issubclass(make, nn.Unflatten)):
        return False
    if not (with_size and without):
        return not without
    # Both readings fit. These are PyTorch's spelling, and would otherwise set `eps` or `padding_idx`.
    if issubclass(make, nn.Embedding) or (is_built_in(make.__init__) and parameters[1].name == "eps"):
        return isinstance(args[0], float)
    return not (isinstance(args[0], (Spec, Written)) and parameters[1].default is not first.empty)


def _binds(signature: inspect.Signature, args: list, kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _input_size(make: Callable[..., Any], name: str, flow: Flow) -> int:
    if flow.tokens is not None:
        return flow.tokens
    if name == "num_embeddings":
        raise ValueError(f"{make.__name__}: give the network --tokens N, or write {make.__name__}(N, width)")
    if len(flow.shape) < 2:
        raise ValueError(f"{make.__name__}: its input has no axis to take {name} from")
    return flow.shape[1 if name in _CHANNELS else -1]

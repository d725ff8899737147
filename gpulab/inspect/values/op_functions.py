"""Which functions are ops to a user: those of `gl`, `F`, `linalg` and `Tensor`, and the few that only layers call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from gpulab import linalg
from gpulab.autograd.function import Function
from gpulab.nn import functional
from gpulab.ops.delta.convolution import short_convolution
from gpulab.ops.elementwise.operators import where
from gpulab.ops.recurrent.cells import step
from gpulab.ops.recurrent.rnn import recurrent
from gpulab.tensors.tensor import Tensor

_HOMES = "gpulab.ops", "gpulab.linalg", "gpulab.methods"
# What these call is listed in their place: the projections and the heads are more use than the one result.
_SEEN_THROUGH = {"as_tensor", "iterate", "multi_head_attention_forward"}

_namespaces: list[Any] = [vars(functional), vars(linalg), vars(Tensor)]
_kernel_classes: list[type] = []


def register(namespace: dict[str, Any], *kernel_classes: type) -> None:
    """Adds what this package cannot import: `gl` itself, and the classes of users' kernels."""
    _namespaces.append(namespace)
    _kernel_classes.extend(kernel_classes)


def op_functions() -> dict[Callable[..., Any], str | Callable[[Any], str]]:
    """Each with its name, or with what finds that in its first argument."""
    found: dict[Callable[..., Any], str | Callable[[Any], str]] = {where: "where"}
    for entry in [entry for namespace in _namespaces for entry in namespace.values()]:
        function: Any = entry.fget if isinstance(entry, property) else entry
        while inspect.isfunction(function):
            if inspect.unwrap(function).__module__.startswith(_HOMES) and function.__name__ not in _SEEN_THROUGH:
                found[function] = function.__name__
            function = getattr(function, "__wrapped__", None)
    found |= {short_convolution: "short_convolution", recurrent: str, step: str}
    found[vars(Function)["apply"].__func__] = lambda subclass: subclass.__name__
    return found | {kind.__call__: lambda kernel: kernel.name for kind in _kernel_classes}

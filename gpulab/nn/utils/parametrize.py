"""Makes a layer's weight a function of other tensors, as `torch.nn.utils.parametrize` does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from gpulab.errors import missing_names, type_name
from gpulab.graph import no_grad
from gpulab.nn.containers import ModuleDict, ModuleList
from gpulab.nn.module import Module, Parameter
from gpulab.ops.creation import tensor
from gpulab.tensors.tensor import Tensor

Layer = TypeVar("Layer", bound=Module)


class ParametrizationList(ModuleList):
    """A weight's `original`, or `original0`, `original1` and so on, and the modules that make the weight of them."""

    def __init__(self, first: Module, weight: Tensor) -> None:
        super().__init__([first])
        originals = self._undone(weight)
        self.is_tensor = isinstance(originals, Tensor)
        self._names = ["original"] if self.is_tensor else [f"original{i}" for i in range(len(originals))]
        if self.is_tensor:  # it stays the same object, which an optimiser or another layer may hold
            overwrite(weight, originals)
            keep(self, "original", weight, weight)
        for name, x in () if self.is_tensor else zip(self._names, originals, strict=True):
            keep(self, name, tensor(x), weight)

    def _undone(self, value: Any) -> Any:
        with no_grad():
            for step in reversed(list(self)):
                value = step.right_inverse(value) if hasattr(step, "right_inverse") else value
        return value

    def right_inverse(self, value: Tensor) -> None:
        """Sets the originals so that they give this weight."""
        if lacking := [type(step).__name__ for step in self if not hasattr(step, "right_inverse")]:
            raise RuntimeError(f"cannot assign to this weight: {lacking[0]} has no right_inverse")
        originals = self._undone(value)
        for name, x in zip(self._names, [originals] if self.is_tensor else originals, strict=True):
            overwrite(getattr(self, name), x)

    def forward(self) -> Tensor:
        values = [getattr(self, name) for name in self._names]
        for step in self:
            values = [step(*values)]
        return values[0]

    def extra_repr(self) -> str:
        return ""


@dataclass
class _Parametrized:
    """What a module asks when the attribute is read or assigned."""

    name: str

    def compute(self, module: Module) -> Tensor:
        return module.parametrizations[self.name]()

    def assign(self, module: Module, value: Tensor) -> None:
        module.parametrizations[self.name].right_inverse(value)


def overwrite(x: Tensor, value: Tensor) -> None:
    if value.shape != x.shape:
        x.grad, x.data = None, tensor(value)
    elif value is not x:
        x.detach().copy_(value.detach())


def keep(module: Module, name: str, x: Tensor, like: Tensor) -> None:
    """Gives a module a parameter or a buffer, whichever `like` is."""
    if isinstance(like, Parameter):
        module.register_parameter(name, x if isinstance(x, Parameter) else Parameter(x, like.requires_grad))
    else:
        module.register_buffer(name, x)


def stored_weight(op: str, module: Module, name: str) -> Tensor:
    if not isinstance(module, Module):
        raise TypeError(f"{op}: expected a gpulab Module, got {type_name(module)}")
    if name in module._gl_computed:
        raise RuntimeError(f"{op}: {name} of this {type(module).__name__} is computed from other tensors already")
    if (weight := (dict(module._parameters) | dict(module._buffers)).get(name)) is None:
        raise ValueError(f"{op}: {type(module).__name__} has no parameter or buffer called {name!r}")
    return weight


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether the module, or this tensor of it, has a parametrization."""
    names = vars(module).get("parametrizations", ())
    return len(names) > 0 if tensor_name is None else tensor_name in names


def register_parametrization(
    module: Layer, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> Layer:
    """From now on, reading the attribute gives `parametrization(original)`. A second one is applied after the first.

    Its `right_inverse`, if it has one, makes the original of the present weight. Unless `unsafe`, it must keep the
    weight's shape and type.
    """
    parametrization.train(module.training)
    is_first = not is_parametrized(module, tensor_name)
    with no_grad():
        if is_first:
            weight = stored_weight("register_parametrization", module, tensor_name)
            before = tensor(weight)
            steps = ParametrizationList(parametrization, weight)
        else:
            before, steps = getattr(module, tensor_name), module.parametrizations[tensor_name]
        made = before if unsafe else steps() if is_first else parametrization(before)
    if (made.shape, made.dtype) != (before.shape, before.dtype):
        if is_first:
            overwrite(weight, before)
        raise ValueError(
            f"register_parametrization: it turns {before.shape} {before.dtype} into {made.shape} {made.dtype}; "
            "pass unsafe=True if that is meant"
        )
    if not is_first:
        steps.append(parametrization)
        return module
    delattr(module, tensor_name)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    module.parametrizations[tensor_name] = steps
    module._gl_computed[tensor_name] = _Parametrized(tensor_name)
    return module


def remove_parametrizations(module: Layer, tensor_name: str, leave_parametrized: bool = True) -> Layer:
    """Makes the attribute a stored tensor again: the present weight, or unless `leave_parametrized`, the original."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"remove_parametrizations: {type(module).__name__} has none on {tensor_name!r}")
    steps = module.parametrizations[tensor_name]
    if not (steps.is_tensor or leave_parametrized):
        raise ValueError(f"remove_parametrizations: {tensor_name} has several originals, so none can take its place")
    original = steps.original if steps.is_tensor else steps.original0
    with no_grad():
        weight = steps() if leave_parametrized else original
    if steps.is_tensor:
        overwrite(original, weight)
    del module._gl_computed[tensor_name], module.parametrizations[tensor_name]
    if not is_parametrized(module):
        del module.parametrizations
    keep(module, tensor_name, original if steps.is_tensor else weight, original)
    return module


if not TYPE_CHECKING:
    __getattr__ = missing_names(globals())

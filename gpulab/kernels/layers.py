"""Makes a layer class of an op, with some of the op's inputs as its parameters."""

from __future__ import annotations

import inspect
import numbers
from typing import TYPE_CHECKING, Any, ClassVar

from gpulab.kernels import arguments
from gpulab.nn.module import Module, Parameter
from gpulab.ops.creation import as_tensor, full
from gpulab.runtime.compiler.formulas import Formula

if TYPE_CHECKING:
    from gpulab.kernels.pairing import KernelOp


_WIDTH = "in_features"


class KernelLayer(Module):
    """The base of the classes that `op.layer()` makes."""

    op: ClassVar[KernelOp]
    first_values: ClassVar[dict[str, Any]]
    __signature__: ClassVar[inspect.Signature]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        kernel = self.op.forward
        try:
            self.settings = dict(type(self).__signature__.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}{type(self).__signature__}: {error}") from None
        values = kernel.constants | self.settings
        if _WIDTH in values and (solved := _width(self.op, self.first_values).solve(values[_WIDTH], values)):
            values[solved[0]] = solved[1]
        for name, first in self.first_values.items():
            shape = tuple(dim(values) for dim in kernel.declared.operands[name].dims)
            value = as_tensor(first(shape)) if callable(first) else full(shape, float(first))
            if value.shape != shape:
                raise ValueError(f"{type(self).__name__}: {name} must start with shape {shape}, not {value.shape}")
            setattr(self, name, Parameter(value))

    def forward(self, *inputs: Any) -> Any:
        settings = {name: value for name, value in self.settings.items() if name != _WIDTH}
        names = [name for name in self.op.inputs if name not in self.first_values]
        if len(inputs) != len(names):
            raise TypeError(f"{type(self).__name__}: takes {', '.join(names)}, but got {len(inputs)} inputs")
        learned = {name: getattr(self, name) for name in self.first_values}
        return self.op(**dict(zip(names, inputs, strict=True)), **learned, **settings)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items())

    @classmethod
    def as_code(cls) -> str:
        """An expression that makes this class again."""
        spelled = []
        for name, first in cls.first_values.items():
            if callable(first) and not getattr(inspect.unwrap(first), "__module__", "").startswith("gpulab.ops"):
                raise ValueError(
                    f"export: {name} of {cls.__name__} must start as a number, or by a function like gl.randn"
                )
            spelled.append(f"{name}=gl.{first.__name__}" if callable(first) else f"{name}={float(first)}")
        return f"{cls.op.as_code()}.layer({', '.join(spelled)})"


def _width(op: KernelOp, learned: dict[str, Any]) -> Formula:
    """The last size of the layer's first input."""
    name = next((name for name in op.inputs if name not in learned), None)
    if name is None:
        raise ValueError(f"{op.name}.layer: one of {', '.join(op.inputs)} must be left as the layer's input")
    return (Formula("1"), *op.forward.declared.operands[name].dims)[-1]


def layer_class(op: KernelOp, first_values: dict[str, Any]) -> type[KernelLayer]:
    for name, first in first_values.items():
        if not (callable(first) or isinstance(first, numbers.Real)):
            raise TypeError(
                f"{op.name}.layer: {name} starts as a number or a function of a shape, not {arguments.describe(first)}"
            )
    title = "".join(word[:1].upper() + word[1:] for word in op.name.split("_"))
    members = {"op": op, "first_values": first_values, "__signature__": _Signature()}
    layer = type(title, (KernelLayer,), members | {"__doc__": f"A layer that runs {op!r}."})
    inspect.signature(layer)  # refuses parameters that the op lacks
    return layer


class _Signature:
    """A layer class's arguments, worked out at each use since its kernel may have been edited."""

    def __get__(self, layer: KernelLayer | None, owner: type[KernelLayer]) -> inspect.Signature:
        op, first_values, kernel = owner.op, owner.first_values, owner.op.forward
        with arguments.blamed_on(f"{op.name}.layer"):
            arguments.refuse_unknown(first_values, op.inputs)
        operands, defaults = kernel.declared.operands, kernel.declared.defaults
        learned = {size for name in first_values for dim in operands[name].dims for size in dim.names}
        sizes = [size for size in kernel.declared.sizes if size in learned]
        # As in `Linear`, the input's width comes first, and a block fills it in. It stands for the size that it tells.
        told = _width(op, first_values).solve(1, kernel.constants)
        if told and told[0] in sizes:
            sizes = [_WIDTH, *(size for size in sizes if size != told[0])]
        parameters = [inspect.Parameter(size, inspect.Parameter.POSITIONAL_OR_KEYWORD) for size in sizes]
        for name in kernel.required:
            if name not in kernel.roles:
                default = defaults.get(name, inspect.Parameter.empty)
                parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
        return inspect.Signature(parameters)

"""An imported model as it is now: its layers, its tensors, and all about them that a program may depend on."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpulab import nn
from gpulab.capturing import depend_on
from gpulab.capturing.guards import is_plain
from gpulab.capturing.hooks import current_trace
from gpulab.dtypes import DType
from gpulab.importing.program import FromTorchError
from gpulab.importing.stock import their_settings
from gpulab.nn.module import Module, Parameter
from gpulab.tensors.tensor import Shape, Tensor

HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict
_MACHINERY = frozenset([*vars(Module()), "_gl_original", "_gl_programs"]) - {"training"}
_SCALARS = frozenset([bool, int, float, str, type(None)])


@dataclass(frozen=True, eq=False)
class Original:
    """A copy of the PyTorch layer whose weights take no memory. `literals` are the model's other tensors."""

    layer: Any
    literals: list[Any]

    def __deepcopy__(self, memo: dict[int, Any]) -> Original:
        return self


@dataclass(frozen=True, slots=True)
class Held:
    """A tensor that a layer holds."""

    number: int
    shape: Shape
    dtype: DType
    is_parameter: bool
    is_learned: bool


class Layer(NamedTuple):
    """`source` is an Original, a stock layer's name and settings, a container's name, or None for any other layer."""

    source: Original | tuple[str, Any] | str | None
    attributes: tuple[tuple[str, Any], ...]
    buffers: tuple[str, ...]
    children: tuple[tuple[str, int], ...]


def is_state(value: Any, tensor_type: Any) -> bool:
    """Whether an attribute with this value lives on our layer, and not only on the original."""
    if type(value) is tuple:
        return all(is_state(each, tensor_type) for each in value)
    return isinstance(value, tensor_type) or is_plain(value)


class Survey:
    """`described` is part of a signature. `watched` numbers the layers whose inputs and outputs someone else sees."""

    def __init__(self, root: Module) -> None:
        self.layers: list[Any] = []
        self.paths: list[str] = []
        self.tensors: list[Tensor] = []
        self._described: dict[int, Layer] = {}
        self._numbers: dict[int, int] = {}
        self._watched: list[int] = []
        self._is_captured = current_trace() is not None
        self._add(root, "")
        self.described = tuple([self._described[number] for number in range(len(self.layers))])
        self.watched = frozenset(self._watched)

    def _add(self, layer: Any, path: str) -> int:
        if (number := self._numbers.get(id(layer))) is None:
            number = self._numbers[id(layer)] = len(self.layers)
            self.layers.append(layer)
            self.paths.append(path)
            self._described[number] = (
                self._describe(layer, path) if isinstance(layer, Module) else Layer(None, (), (), ())
            )
            if self._described[number].source is None or "forward" in vars(layer) or any(map(vars(layer).get, HOOKS)):
                self._watched.append(number)
        return number

    def _describe(self, layer: Module, path: str) -> Layer:
        own = vars(layer)
        source = own.get("_gl_original")
        names = [name for name in own if name not in _MACHINERY]
        if self._is_captured:
            depend_on(layer, "_gl_revision", "forward", *HOOKS, *names)
        if source is None and type(layer) in CONTAINERS:
            source = type(layer).__name__
        elif source is None and not layer._gl_computed and (settings := their_settings(layer)) is not None:
            source = type(layer).__name__, settings
        elif source is None:
            wrapped = (vars(each).get("_gl_original") for each in layer.modules())
            return Layer(None, (("wraps", next(filter(None, wrapped), None)),), (), ())
        original = vars(source.layer) if isinstance(source, Original) else {}
        attributes, children = [], []
        for name in [*names, *layer._gl_computed]:
            value = getattr(layer, name)
            if type(value) in _SCALARS:
                attributes.append((name, value))
            elif isinstance(value, Module) or (callable(value) and name in original.get("_modules", ())):
                children.append((name, self._add(value, f"{path}.{name}" if path else name)))
            elif is_state(value, Tensor):
                attributes.append((name, self._entry(value)))
            elif name in original and name != "forward":
                raise FromTorchError(
                    f"{type(layer).__name__}.{name} was assigned, but only layers, tensors, numbers and text can be "
                    "changed after the import. Set it on the PyTorch model, and import that again"
                )
        return Layer(source, tuple(attributes), tuple(layer._gl_buffers), tuple(children))

    def _entry(self, value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            return tuple(map(self._entry, value)) if type(value) is tuple else value
        number = self._numbers.setdefault(id(value), len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(value)
        is_parameter = isinstance(value, Parameter)
        return Held(number, value.shape, value.dtype, is_parameter, is_parameter or value.requires_grad)

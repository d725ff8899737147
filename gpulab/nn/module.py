"""Module, the base of every layer, and Parameter."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from gpulab import dtypes
from gpulab.autograd.engine import Handle
from gpulab.capturing import depend_on
from gpulab.dtypes import DType
from gpulab.graph import no_grad
from gpulab.ops.creation import as_tensor
from gpulab.runtime.origin import scope
from gpulab.tensors.mapping import copy, fill
from gpulab.tensors.packing import owns_storage
from gpulab.tensors.tensor import Tensor


class Parameter(Tensor):
    """A tensor that a module learns."""

    __slots__ = ()

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        data = as_tensor(data)
        data = data if owns_storage(data) else copy(data)
        super().__init__(data.storage, data.dtype, data.shape, data.strides, data.offset)
        self.requires_grad = requires_grad


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """Owns parameters and other modules, as attributes, and computes in `forward`. As in PyTorch."""

    def __init__(self) -> None:
        self.__dict__.update(
            training=True,
            _revision=0,  # rises when it gains, loses or replaces a module, a parameter or a buffer
            _listed=[None, []],
            _buffers={},  # name: whether it is in the state dict
            _forward_hooks={},
            _forward_pre_hooks={},
            _parent=None,
            _name="",
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        depend_on(self, "_forward_pre_hooks", "_forward_hooks")
        outer = scope.layer, scope.place
        # A layer that was written in a block cell has that line as its `_place`.
        scope.layer, scope.place = self.path, self.__dict__.get("_place", scope.place)
        try:
            for hook in list(self._forward_pre_hooks.values()) if self._forward_pre_hooks else ():
                if (replaced := hook(self, args)) is not None:
                    args = replaced if isinstance(replaced, tuple) else (replaced,)
            out = self.forward(*args, **kwargs)
            for hook in list(self._forward_hooks.values()) if self._forward_hooks else ():
                if (replaced := hook(self, args, out)) is not None:
                    out = replaced
            return out
        except (ValueError, TypeError, IndexError) as error:
            if scope.layer and not hasattr(error, "__notes__"):
                error.add_note(f"in layer {scope.layer}: {type(self).__name__}({self.extra_repr()})")
            raise
        finally:
            scope.layer, scope.place = outer

    @property
    def path(self) -> str:
        """This layer's dotted name in the outermost module that holds it."""
        parent = self._parent and self._parent()
        if parent is None:
            return ""
        above = parent.path
        return f"{above}.{self._name}" if above else self._name

    def __setattr__(self, name: str, value: Any) -> None:
        own = self.__dict__
        if "_revision" not in own:
            raise AttributeError(f"{type(self).__name__}: call super().__init__() before setting {name}")
        old = own.get(name)
        if isinstance(old, Parameter) and not (value is None or isinstance(value, Parameter)):
            raise TypeError(f"{name} is a parameter: assign an nn.Parameter, or use copy_ under gl.no_grad()")
        depend_on(self, name)
        if old is not value and (isinstance(old, (Module, Parameter)) or isinstance(value, (Module, Parameter))):
            own["_revision"] += 1
        if isinstance(value, Module):
            value.__dict__.update(_parent=weakref.ref(self), _name=name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        depend_on(self, name)
        super().__delattr__(name)
        self._buffers.pop(name, None)
        self.__dict__["_revision"] += 1

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_parent": None, "_listed": [None, []]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"_listed": [None, []]} | state)
        for name, child in self.named_children():
            child.__dict__.update(_parent=weakref.ref(self), _name=name)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def add_module(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__}: {name} must be a Module, got {type(module).__name__}")
        setattr(self, name, module)

    def register_parameter(self, name: str, parameter: Parameter | None) -> None:
        setattr(self, name, parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds state that is not learned, such as running statistics."""
        self.__dict__["_revision"] += self._buffers.get(name) != persistent
        self._buffers[name] = persistent
        setattr(self, name, tensor)

    def register_forward_hook(self, hook: Callable[[Module, tuple[Any, ...], Any], Any]) -> Handle:
        """Calls `hook(module, args, output)` after `forward`. What it returns, if anything, replaces the output."""
        return Handle(self._forward_hooks, hook)

    def register_forward_pre_hook(self, hook: Callable[[Module, tuple[Any, ...]], Any]) -> Handle:
        """Calls `hook(module, args)` before `forward`. What it returns, if anything, replaces the arguments."""
        return Handle(self._forward_pre_hooks, hook)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """A module that is here under two names comes once."""
        first: dict[int, tuple[str, Module]] = {}
        for entry in self._layers():
            first.setdefault(id(entry[1]), entry)
        return iter(first.values())

    def _layers(self) -> list[tuple[str, Module]]:
        """Every attribute that is a module. The list is kept, so that indexing a long container takes no search."""
        depend_on(self, "_revision")
        own = self.__dict__
        if own["_listed"][0] != (state := (own["_revision"], len(own))):
            own["_listed"][:] = state, [(name, value) for name, value in own.items() if isinstance(value, Module)]
        return own["_listed"][1]

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def named_modules(self, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        seen, stack = set(), [(prefix, self)]
        while stack:
            path, module = stack.pop()
            if not (remove_duplicate and id(module) in seen):
                seen.add(id(module))
                yield path, module
                stack += reversed([(_join(path, name), child) for name, child in module._layers()])

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def _named_tensors(
        self, wanted: Callable[[Module, str, Tensor], bool], recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        seen = set()
        for path, module in self.named_modules(remove_duplicate=remove_duplicate) if recurse else [("", self)]:
            depend_on(module, "_revision", *module._buffers)
            for name, x in list(module.__dict__.items()):
                if isinstance(x, Tensor) and wanted(module, name, x) and not (remove_duplicate and id(x) in seen):
                    seen.add(id(x))
                    yield _join(path, name), x

    def named_parameters(self, recurse: bool = True, remove_duplicate: bool = True) -> Iterator[tuple[str, Parameter]]:
        return self._named_tensors(lambda module, name, x: isinstance(x, Parameter), recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse))

    def named_buffers(self, recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        return self._named_tensors(lambda module, name, x: name in module._buffers, recurse)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse))

    def state_dict(self) -> dict[str, Tensor]:
        """Every parameter and persistent buffer by its dotted name. The tensors share the module's memory."""

        def is_state(module: Module, name: str, x: Tensor) -> bool:
            return isinstance(x, Parameter) or module._buffers.get(name, False)

        return {name: x.detach() for name, x in self._named_tensors(is_state, remove_duplicate=False)}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copies in tensors, NumPy arrays or PyTorch tensors by name. If anything does not fit, nothing changes."""
        own = self.state_dict()
        keys = IncompatibleKeys([key for key in own if key not in state_dict], [k for k in state_dict if k not in own])
        new = {key: as_tensor(value, own[key].dtype) for key, value in state_dict.items() if key in own}
        problems = [
            f"{key} has shape {x.shape}, not {own[key].shape}" for key, x in new.items() if x.shape != own[key].shape
        ]
        if strict:
            problems += [f"{key} is missing" for key in keys.missing_keys]
            problems += [f"{key} is unexpected" for key in keys.unexpected_keys]
        if problems:
            raise ValueError(f"load_state_dict into {type(self).__name__}: {'; '.join(problems)}")
        for key, value in new.items():
            copy(value, out=own[key])
        return keys

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def apply(self, function: Callable[[Module], Any]) -> Self:
        """Calls a function on every module inside, children first."""
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            depend_on(parameter)
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    def to(self, dtype: DType) -> Self:
        """Converts the floating-point parameters and buffers."""
        with no_grad():
            for x in [*self.parameters(), *self.buffers()]:
                if x.dtype.is_floating_point and x.dtype is not dtype:
                    x.grad, x.data = None, x.to(dtype)
        return self

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

    def extra_repr(self) -> str:
        """The settings that `repr` shows: by default, the public attributes that are plain values."""
        plain = (int, float, str, tuple)
        settings = {name: value for name, value in self.__dict__.items() if isinstance(value, plain)}
        if self.__dict__.get("bias", True) is None and self.__dict__.get("weight") is not None:
            settings["bias"] = False
        return ", ".join(
            f"{name}={value!r}" for name, value in settings.items() if name[0] != "_" and name != "training"
        )

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}".replace("\n", "\n  ") for name, child in self._layers()]
        if not lines:
            return f"{type(self).__name__}({self.extra_repr()})"
        return "\n  ".join([f"{type(self).__name__}(", *filter(None, [self.extra_repr()]), *lines]) + "\n)"


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            fill(parameter.grad, 0)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name

"""Module, the base of every layer."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from gpulab import dtypes
from gpulab.capturing import depend_on
from gpulab.capturing.arguments import is_host_data
from gpulab.errors import MissingNameError, type_name
from gpulab.graph import no_grad
from gpulab.nn import hooks
from gpulab.nn.hooks import Hook, HookHandle
from gpulab.nn.members import Members
from gpulab.nn.parameter import Buffer, Parameter
from gpulab.ops.creation import as_tensor, is_pytorch_tensor, tensor
from gpulab.runtime.origin import scope
from gpulab.tensors.devices import target_dtype
from gpulab.tensors.mapping import copy, fill
from gpulab.tensors.tensor import Tensor

_ADVICE = {
    "share_memory": "a process trains on one device; gl.sweep runs many trainings side by side",
    "double": "there is no float64. Leave the call out, or write .float()",
    "compile": "put the whole step into gl.capture",
}


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if self.missing_keys or self.unexpected_keys:
            return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"
        return "<All keys matched successfully>"


class StateError(ValueError, RuntimeError):
    """A state dict does not fit the module. Programs written for PyTorch catch it as RuntimeError."""


class Module:
    """Owns parameters and other modules, as attributes, and computes in `forward`. As in PyTorch.

    A call takes NumPy arrays and PyTorch's CPU tensors too: `forward` gets them as tensors.
    """

    def __init__(self) -> None:
        # Names that PyTorch's Module leaves free are the user's, so ours begin with _gl_.
        self.__dict__.update(
            training=True,
            _forward_hooks={},
            _forward_pre_hooks={},
            _backward_hooks={},
            _backward_pre_hooks={},
            _gl_revision=0,  # rises when it gains, loses or replaces a module, a parameter or a buffer
            _gl_listed=[None, []],
            _gl_buffers={},  # name: whether it is in the state dict
            _gl_computed={},  # name: what gets and sets a weight that is made from other tensors
            _gl_parent=None,
            _gl_name="",
            _gl_place=None,  # the line of a block cell in which it was written
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        depend_on(self, "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
        outer = scope.layer, scope.place
        scope.layer, scope.place = path_of(self), self._gl_place or scope.place
        try:
            if kwargs or len(args) != 1 or type(args[0]) is not Tensor:
                args, kwargs = tuple(map(_on_device, args)), {name: _on_device(x) for name, x in kwargs.items()}
            if self._forward_pre_hooks or self._forward_hooks or self._backward_pre_hooks or self._backward_hooks:
                return hooks.call(self, args, kwargs)
            out = self.forward(*args, **kwargs)  # which may register a hook, as the NaN hunt does
            return hooks.after_forward(self, args, kwargs, out) if self._forward_hooks else out
        except (ValueError, TypeError, IndexError) as error:
            if scope.layer and not hasattr(error, "__notes__"):
                error.add_note(f"in layer {scope.layer}: {type(self).__name__}({self.extra_repr()})")
            raise
        finally:
            scope.layer, scope.place = outer

    def __setattr__(self, name: str, value: Any) -> None:
        own, is_member = self.__dict__, isinstance(value, (Module, Parameter))
        if "_gl_revision" not in own:
            if is_member or isinstance(value, Buffer):
                raise AttributeError(f"{type(self).__name__}: call super().__init__() before setting {name}")
            return super().__setattr__(name, value)
        if name in own["_gl_computed"]:
            return own["_gl_computed"][name].assign(self, value)
        if isinstance(value, Buffer):
            return self.register_buffer(name, value.detach(), value.persistent)
        old = own.get(name)
        if isinstance(old, Parameter) and not (value is None or isinstance(value, Parameter)):
            raise TypeError(f"{name} is a parameter: assign an nn.Parameter, or use copy_ under gl.no_grad()")
        if not is_member:
            _refuse_pytorch_member(name, old, value)
        depend_on(self, name)
        if (name.isdigit() and name not in own) or (
            old is not value and (is_member or isinstance(old, (Module, Parameter)))
        ):
            own["_gl_revision"] += 1
        if is_member:
            own["_gl_buffers"].pop(name, None)
        if isinstance(value, Module):
            _adopt(self, name, value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        depend_on(self, name)
        super().__delattr__(name)
        self._gl_buffers.pop(name, None)
        self.__dict__["_gl_revision"] += 1

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_gl_parent": None, "_gl_listed": [None, []]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for name, child in self.named_children():
            child.__dict__.update(_gl_parent=weakref.ref(self), _gl_name=name)

    def __getattr__(self, name: str) -> Any:
        if "_gl_computed" not in self.__dict__:
            raise MissingNameError(type(self).__name__, name, (), "its __init__ must call super().__init__()")
        if name in self._gl_computed:
            depend_on(self, "_gl_computed")
            return self._gl_computed[name].compute(self)
        if name == "path":  # unless the user has one of their own
            return path_of(self)
        raise MissingNameError(type(self).__name__, name, [*self.__dict__, *_METHODS], _ADVICE.get(name))

    @property
    def _modules(self) -> Members:
        return Members(self, lambda: [name for name, _ in layers_of(self)], self.add_module)

    @property
    def _parameters(self) -> Members:
        return Members(self, lambda: [name for name, _ in _tensors(self, _is_parameter, "", False, False)])

    @property
    def _buffers(self) -> Members:
        def put(name: str, value: Tensor | None) -> None:
            self.register_buffer(name, value, self._gl_buffers.get(name, True))

        depend_on(self, "_gl_revision")
        return Members(self, lambda: list(self._gl_buffers), put)

    @property
    def _non_persistent_buffers_set(self) -> frozenset[str]:
        return frozenset(name for name, persistent in self._gl_buffers.items() if not persistent)

    def _get_name(self) -> str:
        return type(self).__name__

    def add_module(self, name: str, module: Module | None) -> None:
        _check_member(self, name, module, Module)
        setattr(self, name, module)

    register_module = add_module

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        _check_member(self, name, param, Parameter)
        setattr(self, name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds state that is not learned, such as running statistics."""
        tensor = tensor.detach() if isinstance(tensor, (Buffer, Parameter)) else _on_device(tensor)
        _check_member(self, name, tensor, Tensor)
        setattr(self, name, tensor)
        self.__dict__["_gl_revision"] += self._gl_buffers.get(name) != persistent
        self._gl_buffers[name] = persistent

    def get_submodule(self, target: str) -> Module:
        """The layer with this dotted name. The empty name is the module itself."""
        return _find(self, target, "module", lambda owner, name, x: isinstance(x, Module)) if target else self

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Puts a layer at a dotted name. With `strict`, there must be one there already."""
        path, _, name = target.rpartition(".")
        if strict or name in vars(self.get_submodule(path)):
            self.get_submodule(target)
        self.get_submodule(path).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter with this dotted name."""
        return _find(self, target, "parameter", _is_parameter)

    def get_buffer(self, target: str) -> Tensor:
        """The buffer with this dotted name."""
        return _find(self, target, "buffer", _is_buffer)

    def register_forward_pre_hook(self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False) -> HookHandle:
        """Calls `hook(module, args)` before `forward`. What it returns, if anything, replaces the arguments.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and returns both or nothing.
        """
        return HookHandle(self._forward_pre_hooks, hook, prepend, with_kwargs)

    def register_forward_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> HookHandle:
        """Calls `hook(module, args, output)` after `forward`. What it returns, if anything, replaces the output.

        With `with_kwargs` it is `hook(module, args, kwargs, output)`. With `always_call` it runs after an error too.
        """
        return HookHandle(self._forward_hooks, hook, prepend, with_kwargs, always_call)

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> HookHandle:
        """Calls `hook(module, grad_output)` when backward reaches the module. It may return another `grad_output`."""
        return HookHandle(self._backward_pre_hooks, hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> HookHandle:
        """Calls `hook(module, grad_input, grad_output)` when backward has been through the module.

        The tuples have an entry for each positional argument and each result. It may return another `grad_input`.
        """
        return HookHandle(self._backward_hooks, hook, prepend)

    register_backward_hook = register_full_backward_hook

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """A module that is here under two names comes once."""
        first: dict[int, tuple[str, Module]] = {}
        for entry in layers_of(self):
            first.setdefault(id(entry[1]), entry)
        return iter(first.values())

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        seen, stack = set(map(id, memo or ())), [(prefix, self)]
        while stack:
            path, module = stack.pop()
            if not (remove_duplicate and id(module) in seen):
                seen.add(id(module))
                yield path, module
                stack += reversed([(_join(path, name), child) for name, child in layers_of(module)])

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        return (module for _, module in self.named_modules(remove_duplicate=remove_duplicate))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return _tensors(self, _is_parameter, prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return _tensors(self, _is_buffer, prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def state_dict(
        self, *, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Tensor]:
        """Every parameter and persistent buffer by its dotted name. The tensors share the module's memory."""
        state = {} if destination is None else destination
        for name, x in _tensors(self, _is_state, "", True, False):
            state[prefix + name] = x if keep_vars else x.detach()
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copies in tensors, NumPy arrays or PyTorch tensors by name. If anything does not fit, no value changes.

        The values take the module's types, or with `assign`, keep their own.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict: expected a dict of tensors, got {type_name(state_dict)}")
        for path, module in self.named_modules():
            module._gl_take_sizes(state_dict, _join(path, ""))
        own, given = Module.state_dict(self, keep_vars=True), state_dict.keys() | stored_settings(self).keys()
        keys = IncompatibleKeys([key for key in own if key not in given], [key for key in state_dict if key not in own])
        with no_grad():
            new = {key: as_tensor(x, None if assign else own[key].dtype) for key, x in state_dict.items() if key in own}
        problems = [
            f"{key} has shape {x.shape}, not {own[key].shape}" for key, x in new.items() if x.shape != own[key].shape
        ]
        if strict:
            problems += [f"{key} is missing" for key in keys.missing_keys]
            problems += [f"{key} is unexpected" for key in keys.unexpected_keys]
        if problems:
            raise StateError(f"load_state_dict into {type(self).__name__}: {'; '.join(problems)}")
        for key, value in new.items():
            if value.dtype is own[key].dtype:
                copy(value, out=own[key].detach())
            else:
                own[key].grad, own[key].data = None, tensor(value)
        return keys

    def _gl_take_sizes(self, state: Mapping[str, Any], prefix: str) -> None:
        """Lets a lazy layer see the state that is about to be loaded."""

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Calls a function on every module inside, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            depend_on(parameter)
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        clear_gradients(self.parameters(), set_to_none)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Converts the floating-point parameters and buffers to a type, or to a tensor's. A device changes nothing."""
        kwargs.pop("memory_format", None)  # which changes no result either
        if (dtype := target_dtype(*args, **kwargs)) is None:
            return self
        if not dtype.is_floating_point:
            raise TypeError(f"{type(self).__name__}.to: weights need a floating-point type, got {dtype}")
        with no_grad():
            for x in [*self.parameters(), *self.buffers()]:
                if x.dtype.is_floating_point and x.dtype is not dtype:
                    gradient, x.grad, x.data = x.grad, None, x.to(dtype)
                    x.grad = None if gradient is None else gradient.to(dtype)
        return self

    type = to

    def cpu(self, device: Any = None) -> Self:
        """The module itself: there is one device."""
        return self.to(device=device)

    cuda = cpu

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
        lines = [f"({name}): {child!r}".replace("\n", "\n  ") for name, child in layers_of(self)]
        if not lines:
            return f"{type(self).__name__}({self.extra_repr()})"
        return "\n  ".join([f"{type(self).__name__}(", *filter(None, [self.extra_repr()]), *lines]) + "\n)"


_METHODS = list(vars(Module))


def path_of(module: Module) -> str:
    """A layer's dotted name in the outermost module that holds it."""
    parent = module._gl_parent and module._gl_parent()
    return "" if parent is None else _join(path_of(parent), module._gl_name)


def layers_of(module: Module) -> list[tuple[str, Module]]:
    """Every attribute that is a module. The list is kept, so that indexing a long container takes no search."""
    depend_on(module, "_gl_revision")
    own = module.__dict__
    if own["_gl_listed"][0] != (state := (own["_gl_revision"], len(own))):
        own["_gl_listed"][:] = state, [(name, value) for name, value in own.items() if isinstance(value, Module)]
    return own["_gl_listed"][1]


def with_gaps(module: Module, members: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """A list's members, and between them the places that hold None."""
    if str(len(members)) not in module.__dict__:
        return members
    named = dict(members)
    return [(name, x) for name, x in module.__dict__.items() if name in named or (x is None and name.isdigit())]


def _adopt(parent: Module, name: str, child: Module) -> None:
    child.__dict__.update(_gl_parent=weakref.ref(parent), _gl_name=name)
    for inner_name, inner in layers_of(child):  # a slice of a container has only borrowed its layers until now
        if not inner._gl_parent or inner._gl_parent() is not child:
            inner.__dict__.update(_gl_parent=weakref.ref(child), _gl_name=inner_name)


def _check_member(module: Module, name: str, value: Any, kind: type) -> None:
    owner = type(module).__name__
    if not (value is None or isinstance(value, kind)):
        raise TypeError(f"{owner}: {name} must be a gpulab {kind.__name__}, got {type_name(value)}")
    if not isinstance(name, str) or not name or "." in name:
        raise KeyError(f"{owner}: a name must be text without dots, got {name!r}")
    if name not in module.__dict__ and callable(getattr(type(module), name, None)):
        raise KeyError(f"{owner}: the name {name!r} is a method's; choose another")


def _tensors(
    root: Module, wanted: Callable[[Module, str, Tensor], bool], prefix: str, recurse: bool, remove_duplicate: bool
) -> Iterator[tuple[str, Any]]:
    seen = set()
    for path, module in root.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, root)]:
        depend_on(module, "_gl_revision", *module._gl_buffers)
        for name, x in list(module.__dict__.items()):
            if isinstance(x, Tensor) and wanted(module, name, x) and not (remove_duplicate and id(x) in seen):
                seen.add(id(x))
                yield _join(path, name), x


def _is_parameter(module: Module, name: str, x: Any) -> bool:
    return isinstance(x, Parameter)


def _is_buffer(module: Module, name: str, x: Any) -> bool:
    return name in module._gl_buffers


def _is_state(module: Module, name: str, x: Any) -> bool:
    return isinstance(x, Parameter) or module._gl_buffers.get(name, False)


def _find(root: Module, target: str, kind: str, wanted: Callable[[Module, str, Any], bool]) -> Any:
    path, _, name = target.rpartition(".")
    found = getattr(owner := root.get_submodule(path), name)
    depend_on(owner, name)
    if not wanted(owner, name, found):
        raise AttributeError(f"{type(root).__name__}: {target} is no {kind}, but a {type_name(found)}")
    return found


def _refuse_pytorch_member(name: str, old: Any, value: Any) -> None:
    """Either would be missing from `parameters()`, and so would never be trained or saved."""
    if isinstance(old, Module) and hasattr(value, "named_modules"):
        raise TypeError(f"{name}: {type_name(value)} is PyTorch's; make the layer with gl.nn, or with gl.from_torch")
    if is_pytorch_tensor(value) and type(value).__name__ == "Parameter":
        raise TypeError(f"{name}: the parameter is PyTorch's; write gl.nn.Parameter(gl.tensor(values))")


def _on_device(value: Any) -> Any:
    return as_tensor(value) if is_host_data(value) else value


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            fill(parameter.grad, 0)


def stored_settings(model: Module) -> dict[str, Tensor]:
    """The entries of the state that a constructor is given, such as a loss's class weights. A file may lack them."""
    modules = model.named_modules(remove_duplicate=False)
    holders = [(path, module) for path, module in modules if getattr(type(module), "_buffers_are_settings", False)]
    return dict(entry for path, module in holders for entry in module.named_buffers(path, recurse=False))


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name

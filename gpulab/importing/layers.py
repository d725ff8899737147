"""`gl.from_torch`: a tree of our modules with the original's names and tensors."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from gpulab import nn
from gpulab.capturing.arguments import is_host_data
from gpulab.errors import type_name
from gpulab.importing import objects, running
from gpulab.importing.program import FromTorchError
from gpulab.importing.signatures import Programs
from gpulab.importing.stock import our_layer
from gpulab.importing.survey import Original, is_state
from gpulab.nn.module import Module, Parameter
from gpulab.ops.creation import tensor
from gpulab.ops.random import fork_rng
from gpulab.tensors.tensor import Tensor
from gpulab.tensors.transfer import as_array

_CONTAINERS = "Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict"


class Imported(Module):
    """A layer of a PyTorch model. Attributes that it lacks, such as `config`, and methods are the original's."""

    _gl_original: Original
    _gl_programs: Programs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (expected := running.expected_call(self, args, kwargs)) is not None:
            return expected()
        args, kwargs = _spread(self, args, kwargs)
        return self._gl_programs.run(self, "__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        original = self.__dict__.get("_gl_original")
        if original is None or name.startswith("_") or name in self._gl_computed or name in _common_names():
            return super().__getattr__(name)
        if name in vars(original.layer):
            return vars(original.layer)[name]
        found = getattr(type(original.layer), name, None)
        if isinstance(found, FunctionType):
            return functools.partial(_call_method, self, name)
        if isinstance(found, property):
            return self._gl_programs.run(self, name)
        return super().__getattr__(name) if found is None else found

    def extra_repr(self) -> str:
        return str(self._gl_original.layer.extra_repr())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self).__name__, *type(self).__bases__[1:]), self.__getstate__()


def _call_method(layer: Imported, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A method without inputs is there for its effects, as `save_pretrained` is, and the copy has no weights."""
    if not (name.startswith("get_") or any(map(_is_data, objects.flatten((args, kwargs))[1]))):
        raise FromTorchError(
            f"{type(layer).__name__}.{name} takes no tensor, and only methods that compute are imported. Call it on "
            "the PyTorch model: before the import, or after loading this one's state_dict() into it"
        )
    return layer._gl_programs.run(layer, name, *args, **kwargs)


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) or is_host_data(leaf)


def _spread(layer: Imported, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A dict of inputs, as from a tokenizer, stands for keywords if the original's `forward` has such names."""
    if len(args) == 1 and isinstance(args[0], Mapping):
        names = inspect.signature(layer._gl_original.layer.forward).parameters
        if any(key in names for key in args[0]):
            return (), {**args[0], **kwargs}
    return args, kwargs


@functools.cache
def _common_names() -> frozenset[str]:
    """What every PyTorch layer has."""
    import torch

    return frozenset(dir(torch.nn.Module()))


@functools.cache
def _class_named(name: str, *bases: type) -> type[Imported]:
    return type(name, (Imported, *bases), {"__module__": __name__})


def _blank(name: str, *bases: type) -> Imported:
    return object.__new__(_class_named(name, *bases))


def from_torch(module: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Module:
    """A PyTorch model as a gpulab module: `model = gl.from_torch(resnet, (images,))`.

    `args` and `kwargs` are an example of its inputs. The result has the same layers, `state_dict` and structure of
    outputs, and its own copy of the weights. It takes other shapes too. Raises FromTorchError, with layers and lines,
    if the model uses ops that gpulab lacks or branches on a tensor's values.
    """
    try:
        import torch
    except ImportError as error:
        raise ImportError("from_torch needs PyTorch to read the model: pip install 'gpulab[torch]'") from error
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch: expected a torch.nn.Module, got {type_name(module)}")
    module = getattr(module, "_orig_mod", module)  # what torch.compile wraps
    for path, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise FromTorchError(
                f"from_torch: {path or 'the model'} is TorchScript; pass the module that it was made of"
            )
    with fork_rng():  # our layers draw first weights, which are then dropped
        model = _Converter(module).convert(module, is_root=True)
    args, kwargs = _spread(model, args if isinstance(args, tuple) else (args,), dict(kwargs or {}))
    model._gl_programs.prepare(model, "__call__", args, kwargs)
    if kwargs:  # the tools pass keywords as one dict
        args = (dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs,)
    structure, leaves = objects.flatten(args)
    leaves = [as_array(x)[0].copy() if _is_data(x) else x for x in leaves]
    model._gl_programs.example = structure, leaves
    return model


def example_of(model: Module) -> tuple[Any, ...]:
    """The inputs that a model was imported with, or none."""
    if not isinstance(model, Imported) or model._gl_programs.example is None:
        return ()
    structure, leaves = model._gl_programs.example
    return objects.rebuild(structure, [tensor(x) if is_host_data(x) else x for x in leaves])


class _Converter:
    def __init__(self, root: Any) -> None:
        import torch

        self.made: dict[int, Any] = {}  # by the id of PyTorch's layer or tensor, so that what is shared stays so
        self.copies: dict[int, Any] = {}
        for path, layer in root.named_modules():
            for name, x in (vars(layer) | layer._parameters | layer._buffers).items():
                if isinstance(x, torch.Tensor):
                    _check_tensor(f"{path}.{name}" if path else name, x)
                    self.copies[id(x)] = torch.empty_like(x, device="meta")
        try:
            copy.deepcopy(root, self.copies)
        except Exception as error:
            raise FromTorchError(f"from_torch: the model must allow copy.deepcopy, which says: {error}") from error
        self.literals = [x for x in self.copies.values() if isinstance(x, torch.Tensor) and not x.is_meta]

    def convert(self, theirs: Any, is_root: bool = False) -> Any:
        if theirs is None or id(theirs) in self.made:
            return self.made.get(id(theirs))
        ours = None if is_root else our_layer(theirs)
        ours = self.made[id(theirs)] = self._imported(theirs) if ours is None else ours
        ours.training = theirs.training
        for name, x in theirs._parameters.items():
            setattr(ours, name, self._state(x))
        for name, x in theirs._buffers.items():
            ours.register_buffer(name, self._state(x), name not in theirs._non_persistent_buffers_set)
        for name, child in theirs._modules.items():
            setattr(ours, name, self.convert(child))
        return ours

    def _imported(self, theirs: Any) -> Imported:
        import torch

        bases = [getattr(nn, name) for name in _CONTAINERS if isinstance(theirs, getattr(torch.nn, name))]
        ours = _blank(type(theirs).__name__, *bases[:1])
        Module.__init__(ours)
        vars(ours).update(_gl_original=Original(self.copies[id(theirs)], self.literals), _gl_programs=Programs())
        for name, value in vars(theirs).items():
            if name not in _common_names() and not hasattr(type(ours), name) and is_state(value, torch.Tensor):
                setattr(ours, name, self._state(value))
        return ours

    def _state(self, value: Any) -> Any:
        import torch

        if not isinstance(value, torch.Tensor):
            return tuple(map(self._state, value)) if type(value) is tuple else value
        if id(value) not in self.made:
            x: Tensor = tensor(value)
            self.made[id(value)] = Parameter(x, value.requires_grad) if isinstance(value, torch.nn.Parameter) else x
        return self.made[id(value)]


def _check_tensor(name: str, x: Any) -> None:
    import torch

    if torch.nn.parameter.is_lazy(x):
        raise FromTorchError(f"from_torch: {name} has no shape yet; call the model once in PyTorch first")
    if x.is_meta:
        raise FromTorchError(f"from_torch: {name} is on the meta device, and has no values; load the weights first")
    if x.is_complex() or x.is_quantized or x.layout != torch.strided:
        raise FromTorchError(f"from_torch: {name} is complex, quantised or sparse, and gpulab has no such tensors")

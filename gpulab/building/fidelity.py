"""Compares a network with the model that its exported code makes: first layer by layer, then by their results."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import numpy as np

from gpulab import dtypes, nn
from gpulab.building.net import Net
from gpulab.building.shapes import BATCH, is_built_in
from gpulab.building.writer import Writer, definition
from gpulab.graph import no_grad
from gpulab.inspect.model.restore_state import without_side_effects
from gpulab.nn.module import path_of
from gpulab.ops.random import manual_seed
from gpulab.tensors.tensor import Tensor

ADVICE = (
    "Undo what was changed by hand, and give the variables and classes that your layers were made with their values "
    "of that time. Or build the network anew, from its %gpulab net cell on"
)
_DEEPEST = 6  # how far into an attribute's objects the comparison goes
_ABSENT = object()


def attributes_to_set(net: Net, model: nn.Module, writer: Writer) -> list[str]:
    """Statements for the model's `__init__` that give its layers the attributes that the network's have."""
    statements = []
    for code, layer, key, value in _differences(net, model, writer):
        is_method = key not in vars(layer) and hasattr(value, "__get__")
        if is_method or (spelled := writer.literal(value)) is None:
            raise _refusal(layer, key, value)
        statements.append(f"{code}.{key} = {spelled}")
    return statements


def check(net: Net, model: nn.Module, writer: Writer) -> None:
    """Gives the model the network's weights, and refuses it unless it is the same and computes the same."""
    for _, layer, key, value in _differences(net, model, writer):
        raise _refusal(layer, key, value)
    ours, theirs = net.state_dict(), model.state_dict()
    for key in ours | theirs:
        have, made = (f"{list(s[key].shape)} {s[key].dtype.name}" if key in s else "absent" for s in (ours, theirs))
        if have != made:
            is_type = key in ours and key in theirs and ours[key].shape == theirs[key].shape
            advice = "Give the whole network one type, as with net.float()" if is_type else ADVICE
            raise ValueError(f"export: {key} is {have}, but the layer's code now makes it {made}. {advice}")
    model.load_state_dict({key: x for key, x in ours.items() if x.storage is not theirs[key].storage}, strict=False)
    x = net.example_input(BATCH)
    _refuse_hooks_that_change_results(net, model, x)
    expected = _outputs(net, x)
    is_exact = all(each.dtype.is_integer or each.dtype is dtypes.float32 for each in ours.values())
    for (name, wanted), found in zip(expected.items(), _outputs(model, x).values(), strict=True):
        # Weights that an optimiser has packed may take other kernels, which round differently.
        slack = (1e-5 if is_exact else 1e-2) * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        if wanted.shape != found.shape or not np.allclose(found, wanted, 0, slack, equal_nan=True):
            if _is_same(wanted, _outputs(net, x)[name]):  # else it draws numbers of its own, and no two runs agree
                raise ValueError(f"export: block {name} gives other results when it is made from its code. {ADVICE}")
            return


def _differences(net: Net, model: nn.Module, writer: Writer) -> Iterator[tuple[str, nn.Module, str, Any]]:
    """The code that reaches a layer, the layer, and the name and value of an attribute that the model's lacks."""
    mentioned = {name for layer in net.modules() for name in _names_in_code(layer)}
    for name, block in net.named_children():
        for code, ours, theirs in _pairs(f"self.{name}", block, getattr(model, name), writer):
            for key, value in _settings(ours, mentioned).items():
                if not _is_same(value, inspect.getattr_static(theirs, key, _ABSENT)):
                    yield code, ours, key, value


def _refusal(layer: nn.Module, key: str, value: Any) -> ValueError:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    if any(isinstance(item, nn.Module) for item in items):
        return ValueError(f"export: the layers in {path_of(layer)}.{key} are in no state dict; use an nn.ModuleList")
    return ValueError(
        f"export: {path_of(layer)}.{key}, a {type(value).__name__}, is not as its code now makes it. {ADVICE}"
    )


def _outputs(model: nn.Module, x: Tensor) -> dict[str, np.ndarray]:
    outputs = {}
    with without_side_effects(model), no_grad():
        manual_seed(0)
        x = x.clone()
        for name, block in model.eval().named_children():
            x = block(x)
            outputs[name] = x.numpy().astype(np.float64)
    return outputs


def _refuse_hooks_that_change_results(net: Net, model: nn.Module, x: Tensor) -> None:
    def watched(hook: Callable[..., Any], layer: nn.Module, *args: Any) -> None:
        if hook(layer, *args) is not None:
            raise ValueError(
                f"export: a hook changes what {path_of(layer) or 'the network'} computes, and hooks are not exported. "
                "Remove it, and write what it does as a line of the block"
            )

    with without_side_effects(net), no_grad():
        own = set(net.modules()) - set(model.modules())
        tables = [hooks for layer in own for hooks in (layer._forward_hooks, layer._forward_pre_hooks) if hooks]
        for hooks in tables:
            hooks.update({key: functools.partial(watched, hook) for key, hook in hooks.items()})
        if tables:
            net.eval()(x.clone())


def _pairs(code: str, ours: nn.Module, theirs: nn.Module, writer: Writer) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """Each layer with its counterpart, and the code that reaches it."""
    if ours is theirs:
        return
    kind, children, made = type(ours), dict(ours.named_children()), dict(theirs.named_children())
    was_redefined = not is_built_in(kind) and writer.names.get(kind.__name__, kind) is not kind
    if (
        kind.__name__ != type(theirs).__name__
        or list(children) != list(made)
        or (was_redefined and definition(kind)[0] not in writer.definitions)
    ):
        raise ValueError(f"export: layer {path_of(ours)}, a {kind.__name__}, is not as its code now makes it. {ADVICE}")
    yield code, ours, theirs
    for i, (name, child) in enumerate(children.items()):
        step = f".{name}" if name.isidentifier() else f"[{i if isinstance(ours, nn.ModuleList) else name!r}]"
        yield from _pairs(code + step, child, made[name], writer)


def _settings(layer: nn.Module, mentioned: set[str]) -> dict[str, Any]:
    """What a layer's results may depend on, beyond its children and its state dict."""
    of_classes = {name: value for kind in reversed(_users_classes(layer)) for name, value in vars(kind).items()}
    return {
        name: value
        for name, value in (of_classes | vars(layer)).items()
        if (name in mentioned or name == "forward" or (is_built_in(type(layer)) and name[0] != "_"))
        and not (name.startswith("__") or name == "training" or layer._gl_buffers.get(name))
        and not isinstance(value, (nn.Module, nn.Parameter))
    }


def _users_classes(layer: nn.Module) -> list[type]:
    return [kind for kind in type(layer).__mro__[:-1] if not is_built_in(kind)]


def _names_in_code(layer: nn.Module) -> set[str]:
    """The names that a layer's methods and functions read, with its public settings if it extends a layer of `nn`."""
    members = [member for kind in _users_classes(layer) for member in vars(kind).values()]
    functions = [
        inspect.unwrap(getattr(each, "fget", each)) for each in members if callable(getattr(each, "fget", each))
    ]
    codes = [each.__code__ for each in [*functions, *vars(layer).values()] if inspect.isfunction(each)]
    names = set()
    while codes:
        code = codes.pop()
        names |= {each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        names |= {each for each in code.co_consts if isinstance(each, str)}
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    if any(is_built_in(kind) and kind is not nn.Module for kind in type(layer).__mro__) and members:
        names |= {name for name in vars(layer) if name[0] != "_"}
    return names - vars(nn.Module()).keys()


def _is_same(ours: Any, theirs: Any, depth: int = 0) -> bool:
    def all_same(first: Any, second: Any) -> bool:
        return len(first) == len(second) and all(_is_same(a, b, depth + 1) for a, b in zip(first, second, strict=True))

    ours, theirs = (each.item() if isinstance(each, np.generic) else each for each in (ours, theirs))
    if ours is theirs or depth > _DEEPEST:
        return True
    if type(ours).__name__ != type(theirs).__name__:
        return False
    if isinstance(ours, Tensor):
        return ours.dtype is theirs.dtype and _is_same(ours.detach().numpy(), theirs.detach().numpy())
    if isinstance(ours, (np.ndarray, float)):
        return np.array_equal(ours, theirs, equal_nan=np.asarray(ours).dtype.kind == "f")
    if isinstance(ours, dict):
        return ours.keys() == theirs.keys() and all_same(ours.values(), [theirs[key] for key in ours])
    if isinstance(ours, (list, tuple)):
        return all_same(ours, theirs)
    if inspect.isfunction(ours):
        return all_same(_bound_into(ours), _bound_into(theirs))
    if isinstance(ours, functools.partial):
        return all_same(*([each.func, each.args, each.keywords] for each in (ours, theirs)))
    if hasattr(ours, "__name__"):
        return ours.__name__ == theirs.__name__
    if isinstance(ours, nn.Module):
        return all_same(*([repr(each), each.state_dict()] for each in (ours, theirs)))
    if hasattr(ours, "__dict__"):
        return _is_same(vars(ours), vars(theirs), depth + 1)
    return type(ours).__eq__ is object.__eq__ or bool(ours == theirs)


def _bound_into(function: Any) -> list[Any]:
    """What a function took from its surroundings when it was defined. A layer there is compared as a layer."""
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    values = [value for value in cells if not isinstance(value, nn.Module)]
    return [function.__name__, function.__defaults__, function.__kwdefaults__, values]

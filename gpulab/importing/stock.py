"""PyTorch's stock layers and ours of the same name, each made from the other's settings."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from gpulab import nn
from gpulab.capturing.guards import is_plain
from gpulab.nn.module import Module, layers_of

_NOT_SETTINGS = {"self", "device", "dtype", "_weight", "_freeze"}


@functools.cache
def _defaults(kind: Any) -> dict[str, Any] | None:
    """The constructor's arguments, or None if it does not name them."""
    if kind.__name__ == "Identity" or kind.__init__.__qualname__ == "Module.__init__":
        return {}
    found = inspect.signature(kind.__init__).parameters.values()
    named = [each for each in found if each.kind is not each.VAR_KEYWORD and each.name not in _NOT_SETTINGS]
    if any(each.kind is each.VAR_POSITIONAL for each in named):
        return None
    return {each.name: each.default for each in named}


def _settings(layer: Any, target: type) -> dict[str, Any] | None:
    """What makes a `target` like this layer, or None if one of the layer's settings would be lost."""
    own, taken = map(_defaults, (layer.__class__, target))
    settings = {}
    if own is None or taken is None:
        return None
    for name, default in own.items():
        value = getattr(layer, name, ...)
        if name == "bias" and not isinstance(value, bool):
            value = value is not None and value is not ...
        if name in taken and is_plain(value):
            settings[name] = value
        elif value != default and (name != "activation" or not isinstance(layer, Module)):  # which keeps the shape
            return None
    return settings


def our_layer(theirs: Any) -> Module | None:
    """Our layer with these settings and no weights yet, if this is exactly a stock layer that we have."""
    import torch

    name = type(theirs).__name__
    kind = getattr(nn, name, None)
    is_changed = theirs._forward_hooks or theirs._forward_pre_hooks or "forward" in vars(theirs)
    # A change in place is better left to the program, which can see that nothing needs the old value.
    if kind is None or type(theirs) is not getattr(torch.nn, name, None) or getattr(theirs, "inplace", False):
        return None
    if is_changed or theirs._modules or hasattr(theirs, "__len__") or (settings := _settings(theirs, kind)) is None:
        return None
    try:
        ours = kind(**settings)
    except (ValueError, TypeError, NotImplementedError):
        return None
    return ours if list(ours.state_dict()) == list(theirs.state_dict()) and their_settings(ours) is not None else None


def their_settings(ours: Any) -> tuple[tuple[str, Any], ...] | None:
    """What makes PyTorch's layer like ours, if ours is exactly a stock layer that it has."""
    if (kind := _namesake(ours.__class__)) is None or layers_of(ours) or hasattr(kind, "__len__"):
        return None
    settings = _settings(ours, kind)
    return None if settings is None else tuple(settings.items())


@functools.lru_cache(maxsize=1024)
def _namesake(kind: type) -> type | None:
    import torch

    return getattr(torch.nn, kind.__name__, None) if getattr(nn, kind.__name__, None) is kind else None


@functools.lru_cache(maxsize=1024)
def their_layer(name: str, settings: tuple[tuple[str, Any], ...]) -> Any:
    """PyTorch's layer without weights. It is shared, and must not be changed."""
    import torch

    with torch.device("meta"):
        return getattr(torch.nn, name)(**dict(settings))

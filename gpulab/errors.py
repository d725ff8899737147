"""The errors that gpulab raises, beyond Python's own, and the wording that they share."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any


def type_name(value: object) -> str:
    """A value's class, or a class, for a message. One that is neither Python's nor gpulab's comes with its module."""
    kind = value if isinstance(value, type) else type(value)
    own = str(kind.__module__).partition(".")[0] in ("builtins", "gpulab", "__main__")
    return kind.__name__ if own else f"{kind.__module__}.{kind.__name__}"


class MissingNameError(AttributeError):
    """A name that gpulab lacks. The message is worded only when it is read, so that `hasattr` stays quick."""

    def __init__(self, owner: str, wanted: str, known: Iterable[str], advice: str | None = None) -> None:
        super().__init__(owner, wanted, known, advice, name=None)  # or Python would add a guess of its own

    def __str__(self) -> str:
        owner, wanted, known, advice = self.args
        if advice is None:
            # Of `Linear` and the module `linear`, the first is meant.
            names = {name.lower(): name for name in sorted(known, reverse=True) if not name.startswith("_")}
            within = sorted((name for name in names if len(name) > 3 and name in wanted.lower()), key=len)[-1:]
            near = [names[name] for name in dict.fromkeys(difflib.get_close_matches(wanted.lower(), names) + within)]
            advice = f"the nearest that it has: {', '.join(near)}" if near else "docs/api.md lists what there is"
        return f"{owner} has no {wanted!r}; {advice}"


def missing_names(namespace: dict[str, Any], advice: Mapping[str, str] | None = None) -> Callable[[str], Any]:
    """A module's `__getattr__`, from its `globals()`. `advice` says what to write in place of particular names."""

    def refuse(name: str) -> Any:
        raise MissingNameError(namespace["__name__"], name, list(namespace), (advice or {}).get(name))

    return refuse


class DeviceError(RuntimeError):
    """No device can be used, or this one no longer can."""


class LimitError(ValueError):
    """An operation needs more than the device allows."""


class NeedsFloatsError(TypeError):
    """An op that takes only floating-point tensors was given whole numbers."""

    def __init__(self, op: str, dtype: object) -> None:
        super().__init__(op, dtype)

    def __str__(self) -> str:
        return "{}: needs floating-point tensors, got {}; convert with float()".format(*self.args)


class OutOfMemoryError(MemoryError):
    """The device has no room for an allocation. The session can go on."""


class ReleasedError(RuntimeError):
    """A tensor was used after its memory was released, or its value was never computed."""


class ShaderError(RuntimeError):
    """A shader does not compile, or was called with the wrong arguments."""


class CaptureError(RuntimeError):
    """A captured function did something that cannot be replayed."""

"""PyTorch's device arguments. Every tensor is on the one current device, and any device's name means that one."""

from __future__ import annotations

import re
from typing import Any

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.errors import type_name

_NAMES = re.compile(r"(vulkan|cpu|cuda|mps|xpu|xla|hip|gpu|meta)(:\d+)?")


class device:
    """The current device, under any of PyTorch's names. `gl.use_device` chooses which one that is."""

    __slots__ = ()
    type, index = "vulkan", 0

    def __init__(self, type: Any = "vulkan", index: int | None = None) -> None:
        check_device("device", type)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return f"device(type={self.type!r})"

    def __str__(self) -> str:
        return self.type

    def __enter__(self) -> device:
        return self

    def __exit__(self, *error: object) -> None:
        return None


def is_device(value: Any) -> bool:
    return type(value) in (device, int) or _NAMES.fullmatch(str(value)) is not None


def check_device(op: str, value: Any) -> None:
    """For a `device=` argument, which changes nothing. It catches a value that was meant for another argument."""
    if value is not None and not is_device(value):
        raise ValueError(f"{op}: expected a device such as 'cuda', 'cpu' or x.device, got {value!r}")


def target_dtype(*targets: Any, device: Any = None, dtype: Any = None, non_blocking: bool = False) -> DType | None:
    """The type that the arguments of `to` ask for, if any: they are devices, types and tensors to match."""
    check_device("to", device)
    for target in targets:
        if hasattr(target, "shape") and hasattr(target, "dtype") and not isinstance(target, type):
            dtype = target.dtype
        elif isinstance(target, (DType, type)) or type(target).__name__ == "dtype":
            dtype = target
        elif target is not None and not isinstance(target, bool) and not is_device(target):
            given = repr(target) if isinstance(target, str) else type_name(target)
            raise TypeError(f"to: expected a type such as gl.float32, a device or a tensor, got {given}")
    return None if dtype is None else dtypes.as_dtype(dtype)


CURRENT = device()

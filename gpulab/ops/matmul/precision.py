"""Whether float32 matmuls and convolutions may run on cooperative matrices, each operand as two bfloat16 parts."""

from __future__ import annotations

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.runtime import device as runtime

PART = dtypes.bfloat16  # it has float32's range, and two of them keep 16 of its 24 bits

_precisions = {"matmul": "highest", "convolution": "high"}


def _set(kind: str, precision: str) -> None:
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"set_float32_{kind}_precision: expected 'highest', 'high' or 'medium', got {precision!r}")
    if precision != _precisions[kind]:
        _precisions[kind] = precision
        runtime.renew_captures()


def set_float32_matmul_precision(precision: str) -> None:
    """With "high" or "medium", matmuls may use tensor cores, with 16 bits. The default, "highest", is true float32."""
    _set("matmul", precision)


def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` was last given."""
    return _precisions["matmul"]


def set_float32_convolution_precision(precision: str) -> None:
    """With "high", the default, convolutions may use tensor cores, with 16 bits. "highest" is true float32."""
    _set("convolution", precision)


def get_float32_convolution_precision() -> str:
    """What `set_float32_convolution_precision` was last given."""
    return _precisions["convolution"]


def matrix_form(kind: str | None, a: DType, b: DType) -> tuple[DType | None, bool]:
    """The type in which cooperative matrices may multiply such operands, if any, and whether that takes two parts."""
    in_parts = a is dtypes.float32 and kind is not None and _precisions[kind] != "highest"
    half = PART if in_parts else a
    return (half, in_parts) if a is b and runtime.current().info.matrix_shape(half.name) else (None, False)

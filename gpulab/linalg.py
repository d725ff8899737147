"""Norms and products under the names of `torch.linalg`. There are no factorisations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpulab.advice import FOR_LINALG
from gpulab.dtypes import DType
from gpulab.errors import missing_names
from gpulab.ops import products, reductions
from gpulab.ops.creation import eye
from gpulab.ops.matmul.linear import matmul
from gpulab.ops.reductions import Dim
from gpulab.ops.spelling import accept_spellings
from gpulab.tensors.tensor import Tensor

__all__ = ["cross", "matmul", "matrix_norm", "matrix_power", "norm", "vecdot", "vector_norm"]


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dim = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The `ord`-norm over some axes, or over all. At zero its gradient is zero."""
    return reductions.norm(x, ord, dim, keepdim, dtype=dtype)


def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The Frobenius norm, or the largest (1, inf) or smallest (-1, -inf) sum of a column's or a row's sizes."""
    axes = reductions.axes_of("matrix_norm", dim, input.shape)
    if len(axes) != 2:
        raise ValueError(f"matrix_norm: needs two axes, got {dim} of shape {input.shape}")
    if ord == "fro":
        return reductions.norm(input, 2, dim, keepdim, dtype=dtype)
    if isinstance(ord, str) or abs(ord) not in (1, float("inf")):
        raise ValueError(f"matrix_norm: ord must be 'fro', ±1 or ±inf, got {ord!r}; gpulab finds no singular values")
    summed, compared = dim if abs(ord) == 1 else dim[::-1]
    sums = reductions.norm(input, 1, summed, keepdim=True, dtype=dtype)
    out = sums.amax(compared, keepdim=True) if ord > 0 else sums.amin(compared, keepdim=True)
    return out if keepdim else out.squeeze(axes)


def norm(
    input: Tensor, ord: float | str | None = None, dim: Dim = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """`vector_norm` over one axis and `matrix_norm` over two. With no `ord`, the 2-norm of all that `dim` covers."""
    axes = tuple(range(input.ndim)) if dim is None else (dim,) if isinstance(dim, int) else tuple(dim)
    if ord is None or (len(axes) == 1 and not isinstance(ord, str)):
        return reductions.norm(input, 2 if ord is None else ord, axes, keepdim, dtype=dtype)
    return matrix_norm(input, ord, axes, keepdim, dtype=dtype)


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The dot product of each pair of vectors along an axis."""
    return (x * y).sum(dim)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product along an axis of size three."""
    return products.cross(input, other, dim)


def matrix_power(input: Tensor, n: int) -> Tensor:
    """Square matrices times themselves, n times in all, by repeated squaring."""
    if input.ndim < 2 or input.shape[-1] != input.shape[-2] or n < 0:
        raise ValueError(f"matrix_power: needs square matrices and n >= 0, got shape {input.shape} and {n}")
    if n < 2:
        return (input if n else eye(input.shape[-1], dtype=input.dtype).expand(input.shape)).clone()
    half = matrix_power(input, n // 2)
    return half @ half @ input if n % 2 else half @ half


if not TYPE_CHECKING:
    accept_spellings(globals())
    __getattr__ = missing_names(globals(), FOR_LINALG)

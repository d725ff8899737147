"""Products of vectors and matrices, and distances, each a few lines on `matmul`."""

from __future__ import annotations

import math
from typing import Any

from gpulab import dtypes
from gpulab.graph import autocast, record
from gpulab.ops.einsum import tensordot
from gpulab.ops.elementwise.operators import Operand, floating, where
from gpulab.ops.joining import cat
from gpulab.ops.matmul.linear import matmul
from gpulab.ops.reductions import norm, safe_root
from gpulab.ops.sort.ordering import launch_threads, value_defines
from gpulab.tensors.mapping import broadcast_shapes
from gpulab.tensors.tensor import Tensor, allocate, axis_index, expanded

_MOST_DIFFERENCES = 1 << 26  # that `cdist` takes at once
_FEW_POINTS = 25


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """`matmul` of two matrices."""
    return matmul(input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """`matmul` of two batches of matrices."""
    return matmul(input, mat2)


def mv(input: Tensor, vec: Tensor) -> Tensor:
    """`matmul` of a matrix and a vector."""
    return matmul(input, vec)


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """`matmul` of two vectors."""
    return matmul(input, tensor)


def inner(input: Tensor, other: Tensor) -> Tensor:
    """Sums products over the last axis of both."""
    return tensordot(input, other, ([-1], [-1])) if input.ndim and other.ndim else input * other


def _scaled_sum(op: str, input: Tensor, product: Tensor, beta: Operand, alpha: Operand) -> Tensor:
    if broadcast_shapes(op, input.shape, product.shape) != product.shape:
        raise ValueError(f"{op}: an input of shape {input.shape} does not fit the product's {product.shape}")
    out = product if isinstance(alpha, int | float) and alpha == 1 else product * alpha
    if isinstance(beta, int | float) and beta == 0:  # then the input may be unset, and even its NaNs do not count
        return where(True, out, input).to(product.dtype)  # type: ignore[arg-type]
    return out.add(input, alpha=beta).to(product.dtype)


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """beta * input + alpha * mat1 @ mat2, in the matmul's dispatch."""
    return _scaled_sum("addmm", input, matmul(mat1, mat2), beta, alpha)


def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """`addmm` for batches of matrices."""
    return _scaled_sum("baddbmm", input, matmul(batch1, batch2), beta, alpha)


def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """`addmm` for a matrix and a vector."""
    return _scaled_sum("addmv", input, matmul(mat, vec), beta, alpha)


def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a block of `other` for each element of `input`, times that element."""
    rank = max(input.ndim, other.ndim)
    outer, block = ((1,) * (rank - x.ndim) + x.shape for x in (input, other))
    out = input.reshape([n for size in outer for n in (size, 1)]) * other.reshape(
        [n for size in block for n in (1, size)]
    )
    return out.reshape([a * b for a, b in zip(outer, block, strict=True)])


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product along an axis of size three, by default the first."""
    axis = axis_index("cross", (*input.shape, 3).index(3) if dim is None else dim, input.shape)
    if not input.ndim or input.ndim != other.ndim or not input.shape[axis] == other.shape[axis] == 3:
        raise ValueError(f"cross: shapes {input.shape} and {other.shape} need size 3 in axis {axis}")
    shape = broadcast_shapes("cross", input.shape, other.shape)
    out, a, b = (
        allocate(shape, dtypes.promote(input.dtype, other.dtype)),
        expanded(input, shape),
        expanded(other, shape),
    )
    sizes = {"lines": math.prod(shape[:axis]), "inner": math.prod(shape[axis + 1 :])}
    launch_threads("matmul/cross", "cross", out.numel() // 3, a=a, b=b, y=out, **sizes, **value_defines(out.dtype))

    def backward(g: Tensor, a: Tensor, b: Tensor) -> tuple[Any, ...]:
        return lambda: cross(b, g, axis), lambda: cross(g, a, axis)

    return record("cross", out, (input, other), backward, (input, other), differentiable=True)


def _differences(a: Tensor, b: Tensor) -> Tensor:
    return a.unsqueeze(-2) - b.unsqueeze(-3)


def _distances(a: Tensor, b: Tensor, p: float) -> Tensor:
    """Backward takes the differences again, so that nothing holds them and fusion never stores them."""

    def backward(g: Tensor, a: Tensor, b: Tensor, out: Tensor) -> list[Tensor]:
        gaps, length, g = _differences(a, b), out.unsqueeze(-1), g.unsqueeze(-1)
        if p == float("inf"):
            weights = (gaps.abs() == length).float()
        else:
            share = where(gaps == 0, 1.0, gaps.abs() / where(length == 0, 1.0, length))
            weights = share if p == 2 else g.new_full((), float(p != 0)) if p in (0, 1) else share ** (p - 1)
        pulls = g * weights * gaps.sign()
        return [pulls.sum(-2), -pulls.sum(-3)]

    out = norm(_differences(a.detach(), b.detach()), p, -1)
    return record("cdist", out, (a, b), backward, (a, b, out), twin=lambda a, b: norm(_differences(a, b), p, -1))


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Tensor:
    """The p-norm distance from each row of x1 to each row of x2. Where that is zero, so is its gradient.

    Euclidean distances between more than 25 points come from a matmul, which loses digits for close points, unless
    `compute_mode="donot_use_mm_for_euclid_dist"`.
    """
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1] or p < 0:
        raise ValueError(f"cdist: needs rows of one length and p >= 0, got {x1.shape}, {x2.shape} and {p}")
    many = max(x1.shape[-2], x2.shape[-2]) > _FEW_POINTS
    modes = {
        "use_mm_for_euclid_dist_if_necessary": many,
        "use_mm_for_euclid_dist": True,
        "donot_use_mm_for_euclid_dist": False,
    }
    if compute_mode not in modes:
        raise ValueError(f"cdist: compute_mode must be one of {', '.join(modes)}; got {compute_mode!r}")
    a, b = x1.float(), x2.float()
    if p == 2 and modes[compute_mode]:
        with autocast(enabled=False):
            squares = (-2 * a) @ b.mT + a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2)
        out = safe_root(squares.relu(), 2)
    else:
        each_row = max(_differences(a[..., :1, :].detach(), b.detach()).numel(), 1)
        parts = [_distances(rows, b, p) for rows in a.split(max(_MOST_DIFFERENCES // each_row, 1), -2)]
        out = cat(parts, -2) if len(parts) > 1 else parts[0]
    return out.to(floating(x1.dtype))

"""How alike vectors are, and the losses that pull them together or push them apart."""

from __future__ import annotations

from gpulab import dtypes
from gpulab.graph import mode
from gpulab.ops.creation import as_tensor
from gpulab.ops.elementwise.operators import floating, where
from gpulab.ops.losses import reduce_losses, reduction_of
from gpulab.tensors.mapping import broadcast_shapes
from gpulab.tensors.tensor import Tensor, axis_index


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along an axis. A norm counts as at least `eps`."""
    x1, x2 = as_tensor(x1), as_tensor(x2)
    shape = broadcast_shapes("cosine_similarity", x1.shape, x2.shape)
    axis = axis_index("cosine_similarity", dim, shape)

    def norm(x: Tensor) -> Tensor:
        """Of each distinct vector once, however often it is broadcast."""
        sizes = (1,) * (len(shape) - x.ndim) + x.shape
        exact = x.expand(*sizes[:axis], *shape[axis : axis + 1], *sizes[axis + 1 :]).float().norm(2, axis)
        return exact.detach().clamp(min=eps) + (exact - exact.detach())  # as in PyTorch, eps cuts off no gradient

    out = (x1.float() * x2).sum(axis) / norm(x1) / norm(x2)
    return out if mode.autocast else out.to(floating(dtypes.promote(x1.dtype, x2.dtype)))


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The p-norm of x1 - x2 + eps along the last axis."""
    return (as_tensor(x1) - as_tensor(x2) + eps).norm(p, -1, keepdim)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """By how much the negative fails to be `margin` further from the anchor than the positive is.

    With `swap`, its distance from the positive counts if that is less.
    """
    op, (anchor, positive, negative) = (
        "triplet_margin_loss",
        (as_tensor(x).float() for x in (anchor, positive, negative)),
    )
    if not anchor.ndim == positive.ndim == negative.ndim:
        raise ValueError(f"{op}: the shapes {anchor.shape}, {positive.shape} and {negative.shape} need as many axes")
    near, far = (pairwise_distance(anchor, other, p, eps) for other in (positive, negative))
    far = far.minimum(pairwise_distance(positive, negative, p, eps)) if swap else far
    return reduce_losses(op, (margin + near - far).clamp(min=0), reduction_of(op, size_average, reduce, reduction))


def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """1 - cosine where the target is 1, and the cosine's excess over `margin` where it is -1."""
    op, a, b, target = "cosine_embedding_loss", as_tensor(input1).float(), as_tensor(input2).float(), as_tensor(target)
    if not a.ndim == b.ndim == target.ndim + 1 <= 2:
        raise ValueError(f"{op}: needs two of [batch, width] and [batch], got {a.shape}, {b.shape} and {target.shape}")
    cosine = (a * b).sum(-1) * ((a.square().sum(-1) + 1e-12) * (b.square().sum(-1) + 1e-12)).rsqrt()
    losses = where(target == 1, 1 - cosine, where(target == -1, (cosine - margin).clamp(min=0), 0.0))
    return reduce_losses(op, losses, reduction_of(op, size_average, reduce, reduction))


def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """By how much the first input fails to be `margin` above the second, or below it where the target is -1."""
    op, (a, b, target) = "margin_ranking_loss", (as_tensor(x).float() for x in (input1, input2, target))
    if not a.ndim == b.ndim == target.ndim:
        raise ValueError(f"{op}: the shapes {a.shape}, {b.shape} and {target.shape} need as many axes")
    return reduce_losses(
        op, (margin - target * (a - b)).clamp(min=0), reduction_of(op, size_average, reduce, reduction)
    )

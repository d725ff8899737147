"""How alike vectors are."""

from __future__ import annotations

from gpulab import dtypes
from gpulab.graph import mode
from gpulab.ops.creation import as_tensor
from gpulab.ops.elementwise.operators import floating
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

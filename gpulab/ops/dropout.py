"""Dropout, of elements or of whole channels. A captured step draws a new mask every time."""

from __future__ import annotations

from collections.abc import Callable

from gpulab.ops.creation import as_tensor
from gpulab.ops.random import rand
from gpulab.tensors.tensor import Shape, Tensor


def check_probability(op: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: p must be between 0 and 1, got {p}")


def _dropped(op: str, x: Tensor, mask_shape: Shape, p: float, training: bool, inplace: bool) -> Tensor:
    check_probability(op, p)
    if not training or p == 0:
        return x
    out = x * (rand(mask_shape) >= p) * (1 / (1 - p) if p < 1 else 0.0)
    return x.copy_(out) if inplace else out


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes each element with probability p and scales up the rest."""
    x = as_tensor(input)
    return _dropped("dropout", x, x.shape, p, training, inplace)


def _of_channels(rank: int) -> Callable[..., Tensor]:
    name = f"dropout{rank}d"

    def op(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        """Zeroes each channel of each example with probability p and scales up the rest."""
        x = as_tensor(input)
        # As in PyTorch, dropout2d takes the first axis for the batch whatever follows.
        lead = 2 if rank == 2 or x.ndim > rank + 1 else 1
        if x.ndim < 2 or (rank == 1 and x.ndim > 3):
            raise ValueError(f"{name}: needs [batch, channels] and {rank} more axes, got {x.shape}")
        return _dropped(name, x, x.shape[:lead] + (1,) * (x.ndim - lead), p, training, inplace)

    op.__name__ = op.__qualname__ = name
    return op


dropout1d, dropout2d, dropout3d = map(_of_channels, (1, 2, 3))

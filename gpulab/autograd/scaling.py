"""Loss scaling for float16, kept on the device so that a step never waits for the host."""

from __future__ import annotations

from collections.abc import Sequence

from gpulab import dtypes
from gpulab.ops.creation import full
from gpulab.ops.elementwise.operators import where
from gpulab.runtime.per_device import PerDevice
from gpulab.tensors.tensor import Tensor

_FIRST, SMALLEST_SCALE, _LARGEST = 2.0**10, 2.0**-14, 2.0**24
_PATIENCE = 200  # good steps before the scale doubles


class LossScale:
    """Backward multiplies the loss by `scale`, so that small gradients survive float16, and divides the results."""

    def __init__(self) -> None:
        self.scale = full((), _FIRST)
        self.good_steps = full((), 0, dtypes.int32)

    def check(self, gradients: Sequence[Tensor]) -> Tensor:
        """Whether any gradient overflowed. If so the scale halves; after many good steps it doubles."""
        overflowed = sum((~gradient.isfinite()).sum() for gradient in gradients) > 0
        assert isinstance(overflowed, Tensor)
        due = self.good_steps + 1 >= _PATIENCE
        factor = where(overflowed, 0.5, where(due, 2.0, 1.0))
        self.scale.copy_((self.scale * factor).clamp(SMALLEST_SCALE, _LARGEST))
        self.good_steps.copy_(where(overflowed | due, 0, self.good_steps + 1))
        return overflowed


@PerDevice
def loss_scale() -> LossScale:
    return LossScale()

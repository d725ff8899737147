"""The loss functions as modules, which keep their options."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpulab.nn.module import Module
from gpulab.ops import losses
from gpulab.tensors.tensor import Tensor


class _Loss(Module):
    def __init__(self, function: Callable[..., Tensor], **options: Any) -> None:
        super().__init__()
        self._function, self._options = function, tuple(options)
        for name, value in options.items():
            setattr(self, name, value)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._function(input, target, **{name: getattr(self, name) for name in self._options})


class CrossEntropyLoss(_Loss):
    """`F.cross_entropy`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
        super().__init__(losses.cross_entropy, weight=weight, **options)


class MSELoss(_Loss):
    """`F.mse_loss`."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__(losses.mse_loss, reduction=reduction)


class L1Loss(_Loss):
    """`F.l1_loss`."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__(losses.l1_loss, reduction=reduction)


class BCEWithLogitsLoss(_Loss):
    """`F.binary_cross_entropy_with_logits`."""

    def __init__(self, weight: Tensor | None = None, reduction: str = "mean", pos_weight: Tensor | None = None) -> None:
        super().__init__(
            losses.binary_cross_entropy_with_logits, weight=weight, reduction=reduction, pos_weight=pos_weight
        )

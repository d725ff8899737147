"""The loss functions as modules, which keep their options. Weights are buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpulab.nn.module import Module
from gpulab.ops import losses, pointwise_losses, similarity
from gpulab.ops.creation import as_tensor
from gpulab.tensors.tensor import Tensor


class _Loss(Module):
    def __init__(
        self, function: Callable[..., Tensor], size_average: bool | None, reduce: bool | None, **options: Any
    ) -> None:
        super().__init__()
        self._function, self._options = function, tuple(options)
        options["reduction"] = losses.reduction_of(type(self).__name__, size_average, reduce, options["reduction"])
        for name, value in options.items():
            if name.endswith("weight"):
                self.register_buffer(name, value if value is None else as_tensor(value))
            else:
                setattr(self, name, value)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return self._function(input, target, **{name: getattr(self, name) for name in self._options})


class CrossEntropyLoss(_Loss):
    """`F.cross_entropy`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
        super().__init__(losses.cross_entropy, size_average, reduce, weight=weight, **options)


class NLLLoss(_Loss):
    """`F.nll_loss`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        options = {"weight": weight, "ignore_index": ignore_index, "reduction": reduction}
        super().__init__(losses.nll_loss, size_average, reduce, **options)


class MSELoss(_Loss):
    """`F.mse_loss`."""

    def __init__(self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean") -> None:
        super().__init__(pointwise_losses.mse_loss, size_average, reduce, reduction=reduction)


class L1Loss(_Loss):
    """`F.l1_loss`."""

    def __init__(self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean") -> None:
        super().__init__(pointwise_losses.l1_loss, size_average, reduce, reduction=reduction)


class SmoothL1Loss(_Loss):
    """`F.smooth_l1_loss`."""

    def __init__(
        self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean", beta: float = 1.0
    ) -> None:
        super().__init__(pointwise_losses.smooth_l1_loss, size_average, reduce, reduction=reduction, beta=beta)


class HuberLoss(_Loss):
    """`F.huber_loss`."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(pointwise_losses.huber_loss, None, None, reduction=reduction, delta=delta)


class KLDivLoss(_Loss):
    """`F.kl_div`."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        log_target: bool = False,
    ) -> None:
        super().__init__(pointwise_losses.kl_div, size_average, reduce, reduction=reduction, log_target=log_target)


class BCELoss(_Loss):
    """`F.binary_cross_entropy`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(
            pointwise_losses.binary_cross_entropy, size_average, reduce, weight=weight, reduction=reduction
        )


class BCEWithLogitsLoss(_Loss):
    """`F.binary_cross_entropy_with_logits`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None:
        options = {"weight": weight, "reduction": reduction, "pos_weight": pos_weight}
        super().__init__(pointwise_losses.binary_cross_entropy_with_logits, size_average, reduce, **options)


class CosineSimilarity(Module):
    """`F.cosine_similarity`."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__()
        self.dim, self.eps = dim, eps

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return similarity.cosine_similarity(x1, x2, self.dim, self.eps)

"""The loss functions as modules, which keep their options. Weights are buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpulab.nn.module import Module
from gpulab.ops import losses, pointwise_losses, similarity
from gpulab.ops.creation import as_tensor
from gpulab.tensors.tensor import Tensor


class _Loss(Module):
    _buffers_are_settings = True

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
        return self._loss(input, target)

    def _loss(self, *inputs: Any) -> Tensor:
        return self._function(*inputs, **{name: getattr(self, name) for name in self._options})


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


class GaussianNLLLoss(_Loss):
    """`F.gaussian_nll_loss`."""

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(pointwise_losses.gaussian_nll_loss, None, None, full=full, eps=eps, reduction=reduction)

    def forward(self, input: Tensor, target: Tensor, var: Tensor | float) -> Tensor:  # type: ignore[override]
        return self._loss(input, target, var)


class TripletMarginLoss(_Loss):
    """`F.triplet_margin_loss`."""

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        options = {"margin": margin, "p": p, "eps": eps, "swap": swap, "reduction": reduction}
        super().__init__(similarity.triplet_margin_loss, size_average, reduce, **options)

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:  # type: ignore[override]
        return self._loss(anchor, positive, negative)


class _PairLoss(_Loss):
    _of_pairs: Any

    def __init__(
        self, margin: float = 0.0, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
    ) -> None:
        super().__init__(type(self)._of_pairs, size_average, reduce, margin=margin, reduction=reduction)

    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Tensor:  # type: ignore[override]
        return self._loss(input1, input2, target)


class CosineEmbeddingLoss(_PairLoss):
    """`F.cosine_embedding_loss`."""

    _of_pairs = similarity.cosine_embedding_loss


class MarginRankingLoss(_PairLoss):
    """`F.margin_ranking_loss`."""

    _of_pairs = similarity.margin_ranking_loss


class PairwiseDistance(Module):
    """`F.pairwise_distance`."""

    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        super().__init__()
        self.norm, self.eps, self.keepdim = p, eps, keepdim

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return similarity.pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)


class CosineSimilarity(Module):
    """`F.cosine_similarity`."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__()
        self.dim, self.eps = dim, eps

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return similarity.cosine_similarity(x1, x2, self.dim, self.eps)

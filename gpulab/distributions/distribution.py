"""What all distributions share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from gpulab import dtypes
from gpulab.graph import no_grad
from gpulab.ops.creation import as_tensor, full
from gpulab.ops.indexing.lookup import require
from gpulab.tensors.tensor import Shape, Tensor


class Distribution:
    """A batch of distributions, each over values of `event_shape`.

    Unless `validate_args` is False, a parameter out of range raises ValueError at the next read.
    """

    has_rsample = False
    _validate_args = True

    def __init__(self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None) -> None:
        self.batch_shape, self.event_shape = tuple(batch_shape), tuple(event_shape)
        self._validate_args = self._validate_args if validate_args is None else validate_args

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        Distribution._validate_args = value

    def _refuse(self, is_wrong: Callable[[], Tensor], rule: str) -> None:
        """NaN passes, so that the NaN hunt can say where it came from."""
        if self._validate_args:
            require(type(self).__name__, ~is_wrong(), rule)

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> Shape:
        return *sample_shape, *self.batch_shape, *self.event_shape

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Values of shape `sample_shape + batch_shape + event_shape`, with no gradient."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A sample through which gradients reach the parameters."""
        raise NotImplementedError(f"{type(self).__name__} has no rsample; use sample() and log_prob()")

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density, or of the probability, at `value`."""
        raise NotImplementedError(f"{type(self).__name__} has no log_prob")

    def entropy(self) -> Tensor:
        """In nats, for each distribution of the batch."""
        raise NotImplementedError(f"{type(self).__name__} has no entropy")

    def perplexity(self) -> Tensor:
        return self.entropy().exp()

    @property
    def stddev(self: Any) -> Tensor:
        return self.variance.sqrt()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={self.batch_shape}, event_shape={self.event_shape})"


def broadcast_all(*values: Any) -> list[Tensor]:
    """Tensors, arrays and numbers as floating-point tensors of one shape. Numbers take the tensors' type."""
    made = [x if isinstance(x, (int, float)) else as_tensor(x) for x in values]
    dtype = next((x.dtype for x in made if isinstance(x, Tensor) and x.is_floating_point()), dtypes.float32)
    tensors = [x if isinstance(x, Tensor) else full((), x, dtype=dtype) for x in made]
    shape = np.broadcast_shapes(*(x.shape for x in tensors))
    return [(x if x.is_floating_point() else x.to(dtype)).expand(shape) for x in tensors]


def one_of(op: str, probs: Any, logits: Any) -> Tensor:
    """Whichever is given, in float32: a half type would round a probability of 0.999 to 1."""
    if (probs is None) == (logits is None):
        raise ValueError(f"{op}: pass either probs or logits")
    return broadcast_all(probs if logits is None else logits)[0].float()


def inside_unit(probs: Tensor) -> Tensor:
    """Kept from 0 and 1, whose logarithms and their gradients are not finite."""
    eps = float(ml_dtypes.finfo(probs.dtype.numpy).eps)
    return probs.clamp(eps, 1 - eps)

"""The categorical distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.distributions.distribution import Distribution, inside_unit, one_of
from gpulab.ops.creation import as_tensor
from gpulab.tensors.tensor import Tensor


class Categorical(Distribution):
    """Over the positions of the last axis, with these probabilities or these logits. Neither need be normalised."""

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        given, self._has_logits = one_of("Categorical", probs, logits), logits is not None
        if not given.ndim:
            raise ValueError("Categorical: needs an axis of categories, got a single number")
        self._param = given.log_softmax(-1) if self._has_logits else given / given.sum(-1, keepdim=True)
        super().__init__(given.shape[:-1], (), validate_args)
        if logits is None:
            self._refuse(lambda: given < 0, "probs cannot be negative; are they logits?")

    @property
    def logits(self) -> Tensor:
        return self._param if self._has_logits else inside_unit(self._param).log()

    @property
    def probs(self) -> Tensor:
        return self._param.softmax(-1) if self._has_logits else self._param

    @property
    def mode(self) -> Tensor:
        return self._param.argmax(-1)

    def expand(self, batch_shape: Sequence[int]) -> Categorical:
        wide = self._param.expand(*batch_shape, -1)
        return Categorical(logits=wide) if self._has_logits else Categorical(wide)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        rows = self.probs.detach().reshape(-1, self._param.shape[-1])
        return rows.multinomial(math.prod(sample_shape), True).T.reshape(self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        value = as_tensor(value, dtypes.int64)
        shape = np.broadcast_shapes(value.shape, self.batch_shape)
        return self.logits.expand(*shape, -1).gather(-1, value.expand(shape).unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        logits = self.logits
        return -(logits.masked_fill(logits.isinf(), 0) * self.probs).sum(-1)  # a masked category adds nothing

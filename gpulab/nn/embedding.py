"""A learned vector for each token."""

from __future__ import annotations

from typing import Any, Self

from gpulab.dtypes import DType
from gpulab.nn import init
from gpulab.nn.module import Module, Parameter
from gpulab.nn.parameters import empty_parameter
from gpulab.ops.creation import as_shape, as_tensor
from gpulab.ops.embedding import embedding
from gpulab.tensors.tensor import Tensor


class Embedding(Module):
    """Looks up a row for each integer, as `F.embedding` does. Row `padding_idx` starts as zeros."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        shape = as_shape("Embedding", (num_embeddings, embedding_dim))
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise IndexError(f"Embedding: padding_idx={padding_idx} is not one of the {num_embeddings} rows")
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.weight = empty_parameter(shape, device, dtype) if _weight is None else Parameter(_weight)
        if self.weight.shape != shape:
            raise ValueError(f"Embedding: needs a weight of shape {shape}, got {self.weight.shape}")
        self.weight.requires_grad = not _freeze
        if _weight is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, *options: Any, **named: Any) -> Self:
        """A layer with these rows. The further arguments are the constructor's, from `padding_idx` on."""
        table = as_tensor(embeddings)
        if table.ndim != 2:
            raise ValueError(f"Embedding.from_pretrained: needs a matrix, got shape {table.shape}")
        named.update(_weight=table, _freeze=freeze)
        return cls(table.shape[0], table.shape[1], *options, **named)

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx] = 0

    def extra_repr(self) -> str:
        usual = "norm_type=2.0", "scale_grad_by_freq=False", "sparse=False"
        return ", ".join(setting for setting in super().extra_repr().split(", ") if setting not in usual)

    def forward(self, input: Tensor) -> Tensor:
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return embedding(input, self.weight, *options)

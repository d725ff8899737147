"""A learned vector for each token."""

from __future__ import annotations

from gpulab.nn.module import Module, Parameter
from gpulab.ops.creation import as_shape
from gpulab.ops.indexing.gather_scatter import embedding
from gpulab.ops.random import randn
from gpulab.tensors.tensor import Tensor


class Embedding(Module):
    """Looks up a row for each integer. Row `padding_idx` starts as zeros and gets no gradient."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        table = randn(as_shape("Embedding", (num_embeddings, embedding_dim)))
        if padding_idx is not None:
            table[padding_idx] = 0
        self.weight = Parameter(table)

    def forward(self, tokens: Tensor) -> Tensor:
        return embedding(tokens, self.weight, self.padding_idx)

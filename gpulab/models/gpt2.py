"""GPT-2, made of the public layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpulab import nn
from gpulab.models.language_model import Cache, LanguageModel
from gpulab.ops.creation import arange
from gpulab.tensors.tensor import Tensor


class GPT2Block(nn.Module):
    """x + attention(norm(x)), and then x + mlp(norm(x))."""

    def __init__(self, width: int, mixer: nn.Module, mlp: nn.Module, eps: float, dropout: float) -> None:
        super().__init__()
        self.mixer_norm, self.mixer = nn.LayerNorm(width, eps), mixer
        self.mlp_norm, self.mlp = nn.LayerNorm(width, eps), mlp
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, cache: Any = None, lengths: Tensor | None = None) -> Tensor:
        x = x + self.dropout(self.mixer(self.mixer_norm(x), cache=cache, lengths=lengths))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT2(LanguageModel):
    """Learned positions, and pre-norm blocks with LayerNorm, biases and a GELU network of `hidden` = 4 `width`."""

    def __init__(
        self,
        vocab_size: int,
        width: int,
        layers: int,
        heads: int,
        hidden: int | None = None,
        max_tokens: int = 1024,
        eps: float = 1e-5,
        tie_embeddings: bool = True,
        activation: Callable[[], nn.Module] = lambda: nn.GELU("tanh"),
        dropout: float = 0.0,
        embedding_dropout: float = 0.0,
        attention_dropout: float = 0.0,
    ) -> None:
        super().__init__(max_tokens)
        hidden = hidden or 4 * width

        def block() -> GPT2Block:
            mixer = nn.SelfAttention(width, heads, bias=True, rope=False, dropout=attention_dropout)
            mlp = {"up": nn.Linear(width, hidden), "activation": activation(), "down": nn.Linear(hidden, width)}
            return GPT2Block(width, mixer, nn.Sequential(mlp), eps, dropout)

        self.embed, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(max_tokens, width)
        self.dropout = nn.Dropout(embedding_dropout)
        self.blocks = nn.ModuleList(block() for _ in range(layers))
        self.norm = nn.LayerNorm(width, eps)
        self.head = nn.Linear(width, vocab_size, bias=False)
        nn.init.normal_(self.positions.weight, std=0.02)
        self._finish(tie_embeddings)

    def embedded(self, tokens: Tensor, cache: Cache | None) -> Tensor:
        places = arange(tokens.shape[1])
        if cache is not None:  # only padding can pass the end unnoticed: a full cache is reported
            places = (places + cache.filled.unsqueeze(1)).clamp(max=self.max_tokens - 1)
        return self.dropout(self.embed(tokens) + self.positions(places))

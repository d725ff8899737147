"""What every language model here shares: the way from tokens to logits, the cache, and generation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpulab import dtypes, nn
from gpulab.models import generation
from gpulab.models.tokenizer import Tokenizer
from gpulab.nn.attention import checked_lengths
from gpulab.ops.creation import as_tensor, zeros
from gpulab.tensors.tensor import Tensor


class Cache:
    """What each block remembers of the tokens so far, and `filled`, their number in each sequence."""

    def __init__(self, blocks: Sequence[Any], batch: int) -> None:
        self.blocks, self.filled = list(blocks), zeros(batch, dtype=dtypes.int32)

    def reset(self) -> None:
        """Forgets every token."""
        self.filled.zero_()
        for block in self.blocks:
            block.reset()


class LanguageModel(nn.Module):
    """`embed`, then `blocks` that each have a `mixer`, then `norm` and `head`. A subclass makes those."""

    embed: nn.Embedding
    blocks: nn.ModuleList
    norm: nn.Module
    head: nn.Linear

    def __init__(self, max_tokens: int) -> None:
        super().__init__()
        self.max_tokens = max_tokens
        self.tokenizer: Tokenizer | None = None
        self.stop_tokens: tuple[int, ...] = ()

    def forward(self, tokens: Any, cache: Cache | None = None, lengths: Any = None) -> Tensor:
        """The logits of the token that follows each of `tokens`, which is [batch, tokens] or [tokens].

        With a `cache` the tokens follow those that it holds. `lengths` are the true lengths of right-padded sequences.
        """
        tokens = as_tensor(tokens)
        if tokens.ndim == 1:
            return self.forward(tokens.unsqueeze(0), cache, lengths).squeeze(0)
        return self.head(self.norm(self.features(tokens, cache, lengths)))

    def features(self, tokens: Any, cache: Cache | None = None, lengths: Any = None) -> Tensor:
        """What the last block gives, as [batch, tokens, width]."""
        tokens, name = as_tensor(tokens), type(self).__name__
        if tokens.ndim != 2 or tokens.shape[1] > self.max_tokens:
            raise ValueError(f"{name}: needs [batch, tokens] with at most {self.max_tokens} tokens, got {tokens.shape}")
        if cache is not None and cache.filled.shape != tokens.shape[:1]:
            raise ValueError(f"{name}: the cache is for {len(cache.filled)} sequences, got shape {tokens.shape}")
        lengths = None if lengths is None else checked_lengths(name, lengths, *tokens.shape)
        x = self.embedded(tokens, cache)
        for block, memory in zip(self.blocks, cache.blocks if cache else [None] * len(self.blocks), strict=True):
            x = block(x, memory, lengths)
        if cache is not None:
            cache.filled += tokens.shape[1] if lengths is None else lengths.clamp(0, tokens.shape[1])
        return x

    def embedded(self, tokens: Tensor, cache: Cache | None) -> Tensor:
        return self.embed(tokens)

    def new_cache(self, batch: int, max_tokens: int) -> Cache:
        """An empty cache with room for `max_tokens` in each of `batch` sequences."""
        if max_tokens > self.max_tokens:
            raise ValueError(f"new_cache: the model takes at most {self.max_tokens} tokens, got {max_tokens}")
        return Cache([block.mixer.new_cache(batch, max_tokens) for block in self.blocks], batch)

    generate = generation.generate
    stream = generation.stream

    def _finish(self, tie_embeddings: bool) -> None:
        """Small embeddings, so that a new model's first guesses are even, which the head may share."""
        nn.init.normal_(self.embed.weight, std=0.02)
        if tie_embeddings:
            self.head.weight = self.embed.weight

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_decoder"}

"""The training workloads, each written once for gpulab and PyTorch with their public layers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from gpulab.bench.case import GPULAB, Library

VOCABULARY = 96


def mlp(lib: Library, sizes: tuple[int, ...] = (784, 256, 256, 10)) -> Any:
    nn = lib.nn
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def cnn(lib: Library, channels: tuple[int, ...] = (1, 32, 64), side: int = 28, hidden: int = 128) -> Any:
    nn, layers = lib.nn, []
    for pair in pairwise(channels):
        layers += [nn.Conv2d(*pair, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        side //= 2
    head = nn.Linear(channels[-1] * side * side, hidden), nn.ReLU(), nn.Linear(hidden, 10)
    return nn.Sequential(*layers, nn.Flatten(), *head)


def lstm(lib: Library, width: int = 128, hidden: int = 256, vocabulary: int = VOCABULARY) -> Any:
    nn = lib.nn

    class Characters(nn.Module):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.embed = nn.Embedding(vocabulary, width)
            self.lstm = nn.LSTM(width, hidden, batch_first=True)
            self.head = nn.Linear(hidden, vocabulary)

        def forward(self, tokens: Any) -> Any:
            return self.head(self.lstm(self.embed(tokens))[0])

    return Characters()


def gpt(lib: Library, layers: int, width: int, heads: int, kv_heads: int, hidden: int, length: int) -> Any:
    """Pre-norm Llama blocks: grouped-query causal attention with RoPE, then SwiGLU."""
    nn = lib.nn
    if lib is GPULAB:
        blocks = [
            nn.Sequential(
                nn.Residual(nn.RMSNorm(width, 1e-5), nn.SelfAttention(width, heads, kv_heads, causal=True, rope=True)),
                nn.Residual(nn.RMSNorm(width, 1e-5), nn.SwiGLU(width, hidden)),
            )
            for _ in range(layers)
        ]
    else:
        from gpulab.bench.torch_peer import LlamaBlock

        blocks = [LlamaBlock(width, heads, kv_heads, hidden, length) for _ in range(layers)]
    ends = nn.Embedding(VOCABULARY, width), nn.RMSNorm(width, 1e-5), nn.Linear(width, VOCABULARY, bias=False)
    return nn.Sequential(ends[0], *blocks, *ends[1:])


@dataclass(frozen=True)
class Workload:
    """A model that takes AdamW steps on cross-entropy. A batch of two axes with `tokens` holds text."""

    name: str
    build: Callable[[Library], Any]
    shape: tuple[int, ...]
    mixed: bool = False
    tokens: bool = False
    compiles: bool = True  # torch.compile does not take nn.LSTM
    classes: int = 10  # with `tokens`, the vocabulary

    @property
    def headline(self) -> bool:
        return self not in WIDE

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        if self.tokens:
            return rng.integers(self.classes, size=self.shape), rng.integers(self.classes, size=self.shape)
        return rng.standard_normal(self.shape, np.float32), rng.integers(self.classes, size=self.shape[0])


def _gpt(name: str, batch: int, *sizes: int, mixed: bool) -> Workload:
    return Workload(name, lambda lib: gpt(lib, *sizes), (batch, sizes[-1]), mixed, tokens=True, classes=VOCABULARY)


HEADLINE = [
    Workload("mlp", mlp, (128, 784)),
    Workload("cnn", cnn, (128, 1, 28, 28)),
    Workload("cnn_mixed", cnn, (128, 1, 28, 28), mixed=True),
    Workload("lstm", lstm, (64, 64), tokens=True, classes=VOCABULARY, compiles=False),
    _gpt("gpt_tiny", 16, 4, 128, 4, 2, 384, 128, mixed=False),
    _gpt("gpt_tiny_mixed", 16, 4, 128, 4, 2, 384, 128, mixed=True),
    _gpt("gpt_small_mixed", 64, 6, 384, 6, 2, 1024, 256, mixed=True),
]
# Other shapes: odd, skinny, one example, and much larger.
WIDE = [
    Workload("mlp_odd", lambda lib: mlp(lib, (301, 177, 93, 45, 10)), (77, 301)),
    Workload("mlp_single", mlp, (1, 784)),
    Workload("mlp_large", lambda lib: mlp(lib, (784, 2048, 2048, 10)), (1280, 784)),
    Workload("cnn_colour", lambda lib: cnn(lib, (3, 24, 48, 96), 32, 200), (100, 3, 32, 32)),
    Workload("lstm_odd", lambda lib: lstm(lib, 50, 150), (20, 100), tokens=True, classes=VOCABULARY, compiles=False),
    _gpt("gpt_odd_mixed", 7, 3, 192, 4, 4, 520, 200, mixed=True),
]

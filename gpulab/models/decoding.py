"""The loop that makes one token after another. A single captured step serves every position."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.arithmetic import power_of_two_above
from gpulab.capturing import capture
from gpulab.graph import no_grad
from gpulab.models.sampling import draw_tokens
from gpulab.ops.creation import arange, zeros
from gpulab.ops.elementwise.operators import where
from gpulab.tensors.tensor import Tensor
from gpulab.tensors.transfer import Download

# A prompt is read in pieces whose lengths are powers of two, so that a few captured steps serve every prompt.
_SHORTEST_PIECE, _LONGEST_PIECE = 8, 512


class Decoder:
    """The state of `batch` growing sequences, on the device, where the step changes it in place."""

    def __init__(self, model: Any, batch: int, capacity: int) -> None:
        # A model keeps its decoder. With a cycle of references, `del model` would not free the device's memory.
        self.model, self.capacity = weakref.proxy(model), capacity
        self.settings = zeros(3)
        self.step = capture(functools.partial(Decoder._step, weakref.proxy(self)))

    def start(self, prompts: Sequence[np.ndarray]) -> None:
        raise NotImplementedError

    def next_logits(self) -> Tensor:
        raise NotImplementedError

    def append(self, tokens: Tensor) -> None:
        raise NotImplementedError

    def _step(self) -> Tensor:
        with no_grad():
            tokens = draw_tokens(self.next_logits(), self.settings)
            self.append(tokens.clamp(min=0).unsqueeze(1))
            return tokens

    def run(
        self, prompts: Sequence[np.ndarray], count: int, settings: list[float]
    ) -> Generator[np.ndarray, None, None]:
        """`count` times, a new token for each prompt. The device stays a step ahead, so it never waits for Python."""
        training = [layer for layer in self.model.modules() if layer.training]
        try:
            self.model.eval()
            self.settings.copy_(settings)
            self.start(prompts)
            steps = itertools.chain((Download(self.step()) for _ in range(count)), [None])
            for made, (download, _) in enumerate(itertools.pairwise(steps)):
                assert download is not None
                tokens = download.result()
                if tokens.min() < 0:
                    raise FloatingPointError(
                        f"generate: the logits for new token {made + 1} are NaN or infinite. "
                        "Run it inside gl.detect_anomaly() to find the dispatch that made them so."
                    )
                yield tokens
        finally:
            for layer in training:
                layer.training = True


class CachedDecoder(Decoder):
    """For a LanguageModel: a step reads only the newest token, and the cache stands for the others."""

    def __init__(self, model: Any, batch: int, capacity: int) -> None:
        super().__init__(model, batch, capacity)
        self.cache = model.new_cache(batch, capacity)
        self.newest = zeros(batch, 1, dtype=dtypes.int32)
        self.read = capture(functools.partial(CachedDecoder._read, weakref.proxy(self)))

    def start(self, prompts: Sequence[np.ndarray]) -> None:
        self.cache.reset()
        self.newest.copy_(np.array([prompt[-1:] for prompt in prompts]))
        for first in range(0, max(map(len, prompts)) - 1, _LONGEST_PIECE):
            pieces = [prompt[:-1][first : first + _LONGEST_PIECE] for prompt in prompts]
            lengths = [len(piece) for piece in pieces]
            width = min(max(power_of_two_above(max(lengths)), _SHORTEST_PIECE), self.capacity)
            self.read(_padded(pieces, width), np.array(lengths))

    def _read(self, tokens: Tensor, lengths: Tensor) -> None:
        with no_grad():
            self.model.features(tokens, self.cache, lengths)

    def next_logits(self) -> Tensor:
        return self.model.forward(self.newest, self.cache)[:, 0]  # a recording would hold a module that it calls

    def append(self, tokens: Tensor) -> None:
        self.newest.copy_(tokens)


class WindowDecoder(Decoder):
    """For any causal network from tokens to logits: a step reads the last `capacity` tokens again."""

    def __init__(self, model: Any, batch: int, capacity: int) -> None:
        super().__init__(model, batch, capacity)
        self.window = zeros(batch, capacity, dtype=dtypes.int32)
        self.lengths = zeros(batch, 1, dtype=dtypes.int32)

    def start(self, prompts: Sequence[np.ndarray]) -> None:
        ends = [prompt[-self.capacity :] for prompt in prompts]
        self.window.copy_(_padded(ends, self.capacity))
        self.lengths.copy_([[len(end)] for end in ends])

    def next_logits(self) -> Tensor:
        logits = self.model(self.window)
        if logits.ndim != 3 or logits.shape[:2] != self.window.shape:
            raise ValueError(f"generate: tokens {self.window.shape} must give a row of logits each, got {logits.shape}")
        return logits.gather(1, (self.lengths - 1).unsqueeze(2).expand(-1, 1, logits.shape[2]))[:, 0]

    def append(self, tokens: Tensor) -> None:
        places, last = arange(self.capacity), self.capacity - 1
        slid = self.window.gather(1, (places + (self.lengths > last)).clamp(max=last))
        place = self.lengths.clamp(max=last)
        self.window.copy_(where(places == place, tokens, slid))
        self.lengths.copy_(place + 1)


def _padded(rows: Sequence[np.ndarray], width: int) -> np.ndarray:
    return np.stack([np.pad(row, (0, width - len(row))) for row in rows])

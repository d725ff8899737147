"""Choosing the next token, on the device."""

from __future__ import annotations

import math
import operator

from gpulab import dtypes
from gpulab.ops.creation import as_tensor, tensor
from gpulab.ops.random import draw_key
from gpulab.runtime import device as runtime
from gpulab.tensors.launch import launch
from gpulab.tensors.tensor import Tensor, allocate


def sample(logits: Tensor, temperature: float = 1.0, top_k: int | None = None, top_p: float = 1.0) -> Tensor:
    """A token for each row of logits, drawn from softmax(logits / temperature). At temperature 0 it is the likeliest.

    `top_k` keeps only that many of the likeliest tokens, and `top_p` then the fewest that hold that share of the
    probability. Tokens that tie with the last one kept stay in. A row with NaN, or with no finite top, gives -1.
    """
    logits = as_tensor(logits)
    if not (logits.ndim and logits.shape[-1] and logits.dtype.is_floating_point):
        raise ValueError(f"sample: needs floating-point [..., vocabulary], got {logits.dtype} {logits.shape}")
    return draw_tokens(logits, tensor(sampling_settings("sample", temperature, top_k, top_p)))


def sampling_settings(op: str, temperature: float, top_k: int | None, top_p: float) -> list[float]:
    """The three numbers that the shader reads."""
    if not 0 <= temperature < math.inf:
        raise ValueError(f"{op}: the temperature must be 0, for greedy, or positive; got {temperature}")
    if top_k is not None and operator.index(top_k) < 1:
        raise ValueError(f"{op}: top_k must be at least 1, or None to keep every token; got {top_k}")
    if not 0 < top_p <= 1:
        raise ValueError(f"{op}: top_p must be above 0 and at most 1, got {top_p}")
    return [float(temperature), math.inf if top_k is None else float(top_k), float(top_p)]


def draw_tokens(logits: Tensor, settings: Tensor) -> Tensor:
    """`sample` with its settings in a tensor, which may change between replays."""
    info, tokens = runtime.current().info, allocate(logits.shape[:-1], dtypes.int32)
    threads = 64 if info.is_software else min(info.threads, 1024 if info.shared_bytes >= 48 << 10 else 256)
    seed, draw = draw_key()
    launch(
        "sampling/sample",
        "sample",
        (tokens.numel(),),
        logits.numel(),
        logits=logits,
        settings=settings,
        seed=seed,
        draw=draw,
        tokens=tokens,
        rows=tokens.numel(),
        size=logits.shape[-1],
        THREADS=threads,
        TEAM=threads,
    )
    return tokens

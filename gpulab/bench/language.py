"""Causal attention beside PyTorch's, and greedy decoding beside transformers'."""

from __future__ import annotations

import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

import gpulab as gl
from gpulab.bench.case import GPULAB, Library
from gpulab.bench.timing import Row, check, microseconds
from gpulab.ops.attention.dot_product import attention_weights

SHAPE, SOFTWARE_SHAPE = (8, 16, 2048, 64), (1, 2, 128, 32)  # batch, heads, tokens, dim
# Vocabulary, width, layers, heads, key/value heads, hidden; then the prompt's tokens and the new ones.
SMOLLM2, SOFTWARE_MODEL = (49152, 576, 30, 9, 3, 1536, 32, 128), (512, 64, 2, 4, 2, 128, 8, 16)
LLAMA_1B = 128256, 2048, 16, 32, 8, 8192, 32, 128
_CONFIG_NAMES = (
    *("vocab_size", "hidden_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "intermediate_size"),
)
_TOLERANCE = 0.01


def attention(peer: ModuleType | None, shape: tuple[int, int, int, int] | None = None) -> Iterator[Row]:
    """Causal attention in float16, and then with its backward pass."""
    shape = shape or (SOFTWARE_SHAPE if gl.device_info().is_software else SHAPE)
    inputs = [gl.randn(shape, dtype=gl.float16) for _ in "qkv"]
    for backward in (False, True):
        name = f"causal attention {'x'.join(map(str, shape))}, float16{', with backward' * backward}"
        work = gl.capture(functools.partial(_attend, GPULAB, inputs, backward))
        results = [x[-1:, -1:].numpy() for x in work()]
        last_head = [x[-1:, -1:].float() for x in inputs]
        for actual, expected in zip(results, _attend(GPULAB, last_head, backward, _by_formula), strict=True):
            check(name, actual, expected, _TOLERANCE)
        peer_time = None
        if peer:
            peer_work = functools.partial(_attend, peer.TORCH, [peer.on_device(x.numpy()) for x in inputs], backward)
            for actual, expected in zip(results, peer_work(), strict=True):
                check(name, actual, expected[-1:, -1:].detach().cpu().numpy(), _TOLERANCE)
            peer_time = microseconds(peer_work, peer.synchronize)
        yield Row(name, microseconds(work), peer_time)


def _attend(lib: Library, inputs: list[Any], backward: bool, op: Callable[..., Any] | None = None) -> list[Any]:
    """The output and, with v as its gradient, the gradients of q, k and v."""
    leaves = [x.detach().requires_grad_(backward) for x in inputs]
    out = op(*leaves) if op else lib.F.scaled_dot_product_attention(*leaves, is_causal=True)
    return [out.detach(), *(lib.autograd.grad(out, leaves, inputs[2]) if backward else ())]


def _by_formula(q: gl.Tensor, k: gl.Tensor, v: gl.Tensor) -> gl.Tensor:
    places = gl.arange(q.shape[2])
    return attention_weights(q, k, q.shape[3] ** -0.5, places <= places.unsqueeze(1)) @ v


def decoding(peer: ModuleType | None) -> Iterator[Row]:
    """Whole greedy `generate` calls at batch 1 in float16, with random weights of two real models' shapes."""
    for *config, prompt_tokens, new_tokens in [SOFTWARE_MODEL] if gl.device_info().is_software else [SMOLLM2, LLAMA_1B]:
        yield _decoding(peer, config, prompt_tokens, new_tokens)


def _decoding(peer: ModuleType | None, config: list[int], prompt_tokens: int, new_tokens: int) -> Row:
    name = f"greedy decoding, {config[2]} layers of {config[1]}, float16"
    prompt = np.random.default_rng(0).integers(config[0], size=(1, prompt_tokens))
    model, reference = _twins(peer, config) if peer else (gl.models.Llama(*config).half(), None)  # type: ignore[arg-type]

    def ours() -> np.ndarray:
        return model.generate(prompt, new_tokens, stop_tokens=()).numpy()

    # Random weights give near ties that rounding decides. So each token must be as likely as the reference's best.
    tokens = ours()
    with gl.no_grad():
        logits = model(tokens).float().numpy()[0]
    if peer and reference is not None:
        expected = reference(peer.on_device(tokens, "int64")).logits.float().cpu().numpy()[0]
        check(name, logits, expected, _TOLERANCE)
    choices = logits[prompt_tokens - 1 : -1]
    check(name, choices[np.arange(new_tokens), tokens[0, prompt_tokens:]], choices.max(1), _TOLERANCE)

    peer_rate = None
    if peer and reference is not None:
        options: dict[str, Any] = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "pad_token_id": 0}
        options |= {"do_sample": False, "cache_implementation": "static"}  # with which it compiles the step, on CUDA
        peer_rate = new_tokens / _seconds(lambda: reference.generate(peer.on_device(prompt), **options).cpu())
    return Row(name, new_tokens / _seconds(ours), peer_rate, "tokens/s")


def _twins(peer: ModuleType, config: list[int]) -> tuple[gl.models.LanguageModel, Any]:
    """Our model and transformers', with the same weights."""
    from transformers import LlamaConfig, LlamaForCausalLM

    settings = LlamaConfig(**dict(zip(_CONFIG_NAMES, config, strict=True)), tie_word_embeddings=True)
    with peer.TORCH.device(peer.DEVICE):
        reference = LlamaForCausalLM(settings).half().eval().requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        return gl.models.from_pretrained(folder, gl.float16), reference


def _seconds(generate: Callable[[], Any]) -> float:
    """The median of three calls, after two that compile."""
    times = []
    for _ in range(5):
        started = time.perf_counter()
        generate()
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:])

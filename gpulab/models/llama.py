"""A Llama-style language model, made of the public layers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gpulab import nn
from gpulab.arithmetic import ceil_div
from gpulab.models.attention import NormedProjection, WindowedAttention
from gpulab.models.language_model import LanguageModel
from gpulab.nn import functional as F
from gpulab.tensors.tensor import Tensor


class ResidualRMSNorm(nn.RMSNorm):
    """The norm of `x + change`, and then that sum, from one dispatch."""

    def forward(self, x: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return F.residual_rms_norm(x, change, self.weight, self.eps)


class LlamaBlock(nn.Module):
    """x + mixer(norm(x)), which mixes the tokens, and then x + mlp(norm(x)), which works on each alone."""

    def __init__(self, width: int, mixer: nn.Module, mlp: nn.Module, eps: float = 1e-5) -> None:
        super().__init__()
        self.mixer_norm, self.mixer = nn.RMSNorm(width, eps), mixer
        self.mlp_norm, self.mlp = ResidualRMSNorm(width, eps), mlp

    def forward(self, x: Tensor, cache: Any = None, lengths: Tensor | None = None) -> Tensor:
        normed, x = self.mlp_norm(x, self.mixer(self.mixer_norm(x), cache=cache, lengths=lengths))
        return x + self.mlp(normed)


class Llama(LanguageModel):
    """Pre-norm blocks of causal attention with RoPE and of SwiGLU, whose `hidden` is about 8/3 of `width` by default.

    `mixer(index)` makes the layer that takes attention's place in a block, or returns None to keep attention. Such a
    layer is called as `layer(x, cache=, lengths=)`, and has `new_cache(batch, max_tokens)`, whose result it changes in
    place and which has `reset()`. `window` is how many tokens attention looks back over, in every block or in
    each; `qk_norm` adds an RMS norm to each query and key head. Further options go to `nn.SelfAttention`.
    """

    def __init__(
        self,
        vocab_size: int,
        width: int,
        layers: int,
        heads: int,
        kv_heads: int | None = None,
        hidden: int | None = None,
        max_tokens: int = 2048,
        eps: float = 1e-5,
        tie_embeddings: bool = True,
        mlp_bias: bool = False,
        mixer: Callable[[int], nn.Module | None] | None = None,
        window: int | Sequence[int | None] | None = None,
        qk_norm: bool = False,
        **attention: Any,
    ) -> None:
        super().__init__(max_tokens)
        hidden = ceil_div(8 * width, 3 * 32) * 32 if hidden is None else hidden
        windows = list(window) if isinstance(window, Sequence) else [window] * layers
        if len(windows) != layers:
            raise ValueError(f"Llama: {layers} blocks need as many windows, got {len(windows)}")

        def attending(window: int | None) -> nn.SelfAttention:
            kind = nn.SelfAttention if window is None else functools.partial(WindowedAttention, window=window)
            layer = kind(width, heads, kv_heads, **attention)
            if qk_norm:
                layer.qkv = NormedProjection(layer, eps)
            return layer

        def block(index: int) -> LlamaBlock:
            own = mixer(index) if mixer else None
            own = attending(windows[index]) if own is None else own
            return LlamaBlock(width, own, nn.SwiGLU(width, hidden, mlp_bias), eps)

        self.embed = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(block(index) for index in range(layers))
        self.norm = nn.RMSNorm(width, eps)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self._finish(tie_embeddings)

"""One layer of PyTorch's transformer encoder, and one of its decoder."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpulab.dtypes import DType
from gpulab.nn.dropout import Dropout
from gpulab.nn.linear import Linear
from gpulab.nn.multi_head import MultiheadAttention
from gpulab.nn.norms import LayerNorm
from gpulab.nn.parameters import Composite
from gpulab.ops.creation import as_tensor
from gpulab.ops.elementwise.activations import by_name, relu
from gpulab.tensors.tensor import Tensor

Activation = str | Callable[[Tensor], Tensor]


class _TransformerLayer(Composite):
    _attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        shared = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attentions:
            self.add_module(name, MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **shared))
        self.linear1 = Linear(d_model, dim_feedforward, **shared)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **shared)
        self.norm_first = norm_first
        sublayers = range(1, len(self._attentions) + 2)
        for number in sublayers:
            self.add_module(f"norm{number}", LayerNorm(d_model, layer_norm_eps, **shared))
        for number in sublayers:
            self.add_module(f"dropout{number}", Dropout(dropout))
        self.activation = by_name(type(self).__name__, activation) if isinstance(activation, str) else activation

    def _residual(self, x: Tensor, norm: LayerNorm, block: Callable[[Tensor], Tensor]) -> Tensor:
        return x + block(norm(x)) if self.norm_first else norm(x + block(x))

    # The blocks have PyTorch's private names, which its users' subclasses call and override.
    def _sa_block(
        self, x: Tensor, attn_mask: Tensor | None, key_padding_mask: Tensor | None, is_causal: bool = False
    ) -> Tensor:
        return self.dropout1(_attend(self.self_attn, x, x, attn_mask, key_padding_mask, is_causal))

    def _ff_block(self, x: Tensor) -> Tensor:
        last_dropout = self.dropout2 if len(self._attentions) == 1 else self.dropout3
        return last_dropout(self.linear2(self.dropout(self.activation(self.linear1(x)))))


def _attend(layer: Any, x: Tensor, memory: Tensor, mask: Tensor | None, padding: Tensor | None, causal: bool) -> Tensor:
    return layer(x, memory, memory, attn_mask=mask, key_padding_mask=padding, need_weights=False, is_causal=causal)[0]


class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention and then a feed-forward network, each with a residual connection and a LayerNorm.

    The norm comes after the sum, or with `norm_first` before the block. Shapes and masks are MultiheadAttention's.
    """

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        masks = src_mask, src_key_padding_mask, is_causal
        x = self._residual(as_tensor(src), self.norm1, lambda x: self._sa_block(x, *masks))
        return self._residual(x, self.norm2, self._ff_block)


class TransformerDecoderLayer(_TransformerLayer):
    """A TransformerEncoderLayer with attention to the encoder's output, `memory`, between its two blocks."""

    _attentions = "self_attn", "multihead_attn"

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        own_masks = tgt_mask, tgt_key_padding_mask, tgt_is_causal
        memory_masks = memory_mask, memory_key_padding_mask, memory_is_causal
        x = self._residual(as_tensor(tgt), self.norm1, lambda x: self._sa_block(x, *own_masks))
        x = self._residual(x, self.norm2, lambda x: self._mha_block(x, memory, *memory_masks))
        return self._residual(x, self.norm3, self._ff_block)

    def _mha_block(
        self, x: Tensor, mem: Tensor, attn_mask: Tensor | None, key_padding_mask: Tensor | None, is_causal: bool = False
    ) -> Tensor:
        return self.dropout2(_attend(self.multihead_attn, x, mem, attn_mask, key_padding_mask, is_causal))

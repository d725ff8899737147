"""PyTorch's multi-head attention layer."""

from __future__ import annotations

from typing import Any

from gpulab.dtypes import DType
from gpulab.nn import init
from gpulab.nn.linear import Linear
from gpulab.nn.module import Module
from gpulab.nn.parameters import empty_parameter
from gpulab.ops.attention.dot_product import checked_dropout
from gpulab.ops.creation import as_tensor
from gpulab.ops.multi_head import map_shared, multi_head_attention_forward
from gpulab.tensors.tensor import Tensor


class MultiheadAttention(Module):
    """Attention from queries to keys and values, each [tokens, batch, channels], or batch first with `batch_first`.

    Keys and values have `kdim` and `vdim` channels, by default `embed_dim`. `add_bias_kv` appends a learned key and
    value, and `add_zero_attn` a pair of zeros.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(f"MultiheadAttention: {embed_dim} channels cannot be split into {num_heads} equal heads")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = embed_dim if kdim is None else kdim, embed_dim if vdim is None else vdim
        self.dropout = checked_dropout("MultiheadAttention", dropout)
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first
        self._qkv_same_embed_dim = packed = self.kdim == self.vdim == embed_dim

        def parameter(wanted: bool, *shape: int) -> Tensor | None:
            return empty_parameter(shape, device, dtype) if wanted else None

        self.in_proj_weight = parameter(packed, 3 * embed_dim, embed_dim)
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            parameter(not packed, embed_dim, width) for width in (embed_dim, self.kdim, self.vdim)
        )
        self.in_proj_bias = parameter(bias, 3 * embed_dim)
        self.bias_k, self.bias_v = (parameter(add_bias_kv, 1, 1, embed_dim) for _ in range(2))
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def reset_parameters(self) -> None:
        self.out_proj.reset_parameters()
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        fills: dict[Any, list[Tensor | None]] = {
            init.xavier_uniform_: [self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight],
            init.zeros_: [self.in_proj_bias, self.out_proj.bias],
            init.xavier_normal_: [self.bias_k, self.bias_v],
        }
        for fill, parameters in fills.items():
            for parameter in parameters:
                if parameter is not None:
                    fill(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result, and the attention weights or None. `key` is by default the query, and `value` the key.

        A boolean mask is True where a query may *not* look, and any other is added to the scores. `key_padding_mask` is
        [batch, keys]; `attn_mask` is [queries, keys] or [batch * heads, queries, keys], and `is_causal` says that it is
        the causal one. Only with `need_weights=False` is this flash attention, which never stores the weights.
        """
        key = query if key is None else key
        inputs = map_shared(as_tensor, query, key, key if value is None else value)
        is_turned = self.batch_first and all(x.ndim == 3 for x in inputs)
        query, key, value = map_shared(lambda x: x.transpose(0, 1), *inputs) if is_turned else inputs
        out, weights = multi_head_attention_forward(
            query,
            key,
            value,
            self.embed_dim,
            self.num_heads,
            self.in_proj_weight,
            self.in_proj_bias,
            self.bias_k,
            self.bias_v,
            self.add_zero_attn,
            self.dropout,
            self.out_proj.weight,
            self.out_proj.bias,
            self.training,
            key_padding_mask,
            need_weights,
            attn_mask,
            not self._qkv_same_embed_dim,
            self.q_proj_weight,
            self.k_proj_weight,
            self.v_proj_weight,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
        )
        return (out.transpose(0, 1) if is_turned else out).contiguous(), weights

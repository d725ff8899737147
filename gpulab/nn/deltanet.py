"""Gated DeltaNet-2: a token mixer that keeps a memory of fixed size where attention keeps every key and value."""

from __future__ import annotations

import functools
import math
from typing import Any

from gpulab.dtypes import DType
from gpulab.errors import type_name
from gpulab.nn.attention import checked_lengths
from gpulab.nn.linear import Linear
from gpulab.nn.norms import RMSNorm
from gpulab.nn.parameters import Composite, empty_parameter, fill_uniform
from gpulab.ops.creation import arange, as_tensor, empty, zeros
from gpulab.ops.delta.convolution import short_convolution
from gpulab.ops.delta.rule import MOST_KEYS, gated_delta_rule
from gpulab.ops.elementwise.activations import silu, softplus, swiglu
from gpulab.ops.elementwise.operators import where
from gpulab.ops.norm.normalising import rms_norm
from gpulab.tensors.mapping import copy, fill
from gpulab.tensors.tensor import Shape, Tensor


class DeltaCache:
    """All that decoding carries from call to call, in tensors that are updated in place.

    `state` is the memory, [batch, value heads, K, V]. `histories` are the last inputs of the three convolutions.
    """

    def __init__(self, state_shape: Shape, history_shapes: list[Shape]) -> None:
        self.state = zeros(state_shape)
        self.histories = [zeros(shape) for shape in history_shapes]

    def reset(self) -> None:
        """Forgets everything, for a new sequence."""
        for x in (self.state, *self.histories):
            fill(x, 0)


class GatedDeltaNet2(Composite):
    """Mixes the tokens of x [batch, tokens, hidden_size] causally with `F.gated_delta_rule` (arXiv 2605.22791).

    Queries and keys have `num_heads` heads of `head_dim` channels, by default hidden_size / num_heads. Values have
    `num_value_heads` heads, a multiple of that, of `value_dim` channels; both default to the keys'. `mode` and
    `chunk_size` go to the op. To decode, pass the cache from `new_cache` with every call.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int | None = None,
        num_value_heads: int | None = None,
        value_dim: int | None = None,
        conv_size: int = 4,
        mode: str = "auto",
        chunk_size: int | None = None,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if head_dim is None:
            if num_heads < 1 or hidden_size % num_heads:
                raise ValueError(
                    f"GatedDeltaNet2: {num_heads} heads do not divide a hidden_size of {hidden_size}; give head_dim"
                )
            head_dim = hidden_size // num_heads
        value_heads = num_heads if num_value_heads is None else num_value_heads
        value_dim = head_dim if value_dim is None else value_dim
        self.hidden_size, self.num_heads, self.head_dim = hidden_size, num_heads, head_dim
        self.num_value_heads, self.value_dim, self.conv_size, self.mode = value_heads, value_dim, conv_size, mode
        if min(hidden_size, num_heads, head_dim, value_heads, value_dim, conv_size - 1) < 1 or head_dim > MOST_KEYS:
            raise ValueError(
                f"GatedDeltaNet2: sizes must be positive, conv_size at least 2 and head_dim at most {MOST_KEYS}; "
                f"got {self.extra_repr()}"
            )
        if value_heads % num_heads:
            raise ValueError(f"GatedDeltaNet2: {value_heads} value heads are no multiple of {num_heads} heads")
        # Short chunks make backward cheaper. These keep its states to about twice the size of v.
        self.chunk_size = min(64, max(16, head_dim // 2)) if chunk_size is None else chunk_size

        keys, values = num_heads * head_dim, value_heads * value_dim
        dense = functools.partial(Linear, bias=False, device=device, dtype=dtype)
        self.q_proj, self.k_proj, self.v_proj = (dense(hidden_size, n) for n in (keys, keys, values))
        self.q_conv, self.k_conv, self.v_conv = (
            empty_parameter((n, conv_size), device, dtype) for n in (keys, keys, values)
        )
        self._reset_convolutions()
        self.decay_down, self.decay_up = dense(hidden_size, value_dim), dense(value_dim, keys)
        self.A_log, self.dt_bias = (empty_parameter(n, device, dtype) for n in (num_heads, keys))
        self._reset_decay()
        self.erase_gate = dense(hidden_size, keys, activation="sigmoid")
        self.write_gate = dense(hidden_size, values, activation="sigmoid")
        self.gate_down, self.gate_up = dense(hidden_size, value_dim), dense(value_dim, values, bias=True)
        self.norm = RMSNorm(value_dim, eps=1e-5, device=device, dtype=dtype)
        self.out = dense(values, hidden_size)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_convolutions()
        self._reset_decay()

    def _reset_convolutions(self) -> None:
        fill_uniform([self.q_conv, self.k_conv, self.v_conv], self.conv_size)

    def _reset_decay(self) -> None:
        self.A_log.detach().copy_(empty(self.A_log.shape).uniform_(1, 16).log())
        time_step = empty(self.dt_bias.shape).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.dt_bias.detach().copy_(time_step.expm1().log())  # the inverse of softplus

    def new_cache(self, batch: int, max_tokens: int | None = None) -> DeltaCache:
        """An empty cache. Its size does not depend on `max_tokens`, which is there because attention's does."""
        return DeltaCache(*self._cache_shapes(batch))

    def _cache_shapes(self, batch: int) -> tuple[Shape, list[Shape]]:
        histories: list[Shape] = [(batch, self.conv_size - 1, len(w)) for w in (self.q_conv, self.k_conv, self.v_conv)]
        return (batch, self.num_value_heads, self.head_dim, self.value_dim), histories

    def forward(self, x: Tensor, cache: DeltaCache | None = None, lengths: Any = None) -> Tensor:
        """With a cache, carries on from it and updates it; gradients stop there.

        `lengths` holds the true lengths of right-padded sequences. Tokens past them leave the cache as it is.
        """
        x = as_tensor(x)
        self._check(x, cache)
        if lengths is not None:
            lengths = checked_lengths("GatedDeltaNet2", lengths, *x.shape[:2])
            real = (arange(x.shape[1]) < lengths.unsqueeze(1)).unsqueeze(2)
            x = where(real, x, 0)  # padding may hold anything, and NaN would pass through a key of zero
        q, k, v = (
            silu(short_convolution(project(x), weight, history, lengths))
            for project, weight, history in zip(
                (self.q_proj, self.k_proj, self.v_proj),
                (self.q_conv, self.k_conv, self.v_conv),
                [None] * 3 if cache is None else cache.histories,
                strict=True,
            )
        )
        by_key, by_value = (self.num_heads, self.head_dim), (self.num_value_heads, self.value_dim)
        q, k = (_unit_length(each.unflatten(2, by_key)) for each in (q, k))
        time_step = softplus(self.decay_up(self.decay_down(x)).float() + self.dt_bias).unflatten(2, by_key)
        g = -self.A_log.float().exp().unsqueeze(1) * time_step
        if lengths is not None:  # with no key and no decay, a token changes nothing
            k, g = (where(real.unsqueeze(3), each, 0) for each in (k, g))
        b, w = self.erase_gate(x).unflatten(2, by_key), self.write_gate(x).unflatten(2, by_value)

        q, k, v, g, b, w = (each.transpose(1, 2) for each in (q, k, v.unflatten(2, by_value), g, b, w))
        o, state = gated_delta_rule(
            q, k, v, g, b, w, None if cache is None else cache.state, mode=self.mode, chunk_size=self.chunk_size
        )
        if cache is not None:
            copy(state, out=cache.state, name="delta_state")
        return self.out(swiglu(self.gate_up(self.gate_down(x)), self.norm(o.transpose(1, 2)).flatten(2)))

    def _check(self, x: Tensor, cache: DeltaCache | None) -> None:
        if x.ndim != 3 or x.shape[2] != self.hidden_size:
            raise ValueError(f"GatedDeltaNet2: needs [batch, tokens, {self.hidden_size}], got shape {x.shape}")
        if cache is None:
            return
        if not isinstance(cache, DeltaCache):
            raise TypeError(f"GatedDeltaNet2: the cache must come from new_cache, got {type_name(cache)}")
        if (cache.state.shape, [each.shape for each in cache.histories]) != self._cache_shapes(len(x)):
            raise ValueError(
                f"GatedDeltaNet2: a cache with a state of shape {cache.state.shape} does not fit an input of shape "
                f"{x.shape}; use this layer's new_cache({len(x)})"
            )


def _unit_length(x: Tensor) -> Tensor:
    """x / sqrt(sum of squares + 1e-6), through the one dispatch of rms_norm."""
    size = x.shape[-1]
    return rms_norm(x, (size,), eps=1e-6 / size) * size**-0.5

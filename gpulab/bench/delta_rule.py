"""The gated delta rule in both modes, and with its backward pass, beside flash-linear-attention's Triton kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

import gpulab as gl
import gpulab.nn.functional as F
from gpulab.bench.case import draw
from gpulab.bench.cases.delta import rule_inputs
from gpulab.bench.timing import Row, check, microseconds

SHAPE, SOFTWARE_SHAPE = (4, 16, 2048, 128), (1, 2, 128, 32)  # batch, heads, tokens, K and V
_TYPES = dict.fromkeys("qkvgbw", "bfloat16") | {"g": "float32"}
_TOLERANCE = 0.02
_VARIANTS = {"recurrent": ("recurrent", False), "chunked": ("chunk", False), "chunked, with backward": ("chunk", True)}


def delta_rule(peer: ModuleType | None, shape: tuple[int, int, int, int] | None = None) -> Iterator[Row]:
    """A row for each variant. flash-linear-attention needs CUDA, so there is no peer without it."""
    shape = shape or (SOFTWARE_SHAPE if gl.device_info().is_software else SHAPE)
    arrays = draw(rule_inputs(*shape, shape[3])[:6])
    inputs = [gl.tensor(a, getattr(gl, dtype)) for a, dtype in zip(arrays, _TYPES.values(), strict=True)]
    for variant, (mode, backward) in _VARIANTS.items():
        name = f"Gated DeltaNet-2 {'x'.join(map(str, shape))}, {variant}"
        work = gl.capture(functools.partial(_ours, inputs, mode, backward))
        results = [x.numpy() for x in work()]
        last_head = [x[-1:, -1:].float() for x in inputs]
        check(
            name, results[0][-1, -1], _in_float64(*(x.numpy()[0, 0].astype(np.float64) for x in last_head)), _TOLERANCE
        )
        if backward:
            for actual, expected in zip(results, _ours(last_head, "recurrent", backward), strict=True):
                check(name, actual[-1:, -1:], expected, _TOLERANCE)
        peer_time = None
        if peer and peer.HAS_CUDA:
            peer_work = _theirs(peer, arrays, mode, backward)
            for actual, expected in zip(results, peer_work(), strict=True):
                check(name, actual, expected.detach().transpose(1, 2).float().cpu(), _TOLERANCE)
            peer_time = microseconds(peer_work, peer.synchronize)
        yield Row(name, microseconds(work), peer_time)


def _ours(inputs: list[gl.Tensor], mode: str, backward: bool) -> list[gl.Tensor]:
    """The output and, with v as its gradient, the gradients of all inputs."""
    q, k, v, g, b, w = leaves = [x.detach().requires_grad_(backward) for x in inputs]
    out, _ = F.gated_delta_rule(q, k, v, g, b, w, mode=mode)
    return [out.detach(), *(gl.autograd.grad(out, leaves, inputs[2]) if backward else ())]


def _theirs(peer: ModuleType, arrays: list[np.ndarray], mode: str, backward: bool) -> Callable[[], list[Any]]:
    """The same, with tokens before heads."""
    from fla.ops.gdn2 import chunk_gdn2, fused_recurrent_gdn2

    op = chunk_gdn2 if mode == "chunk" else fused_recurrent_gdn2
    leaves = [
        peer.on_device(np.ascontiguousarray(a.swapaxes(1, 2)), dtype, backward)
        for a, dtype in zip(arrays, _TYPES.values(), strict=True)
    ]

    def work() -> list[Any]:
        out = op(*leaves)[0]
        return [out, *(peer.TORCH.autograd.grad(out, leaves, leaves[2].detach()) if backward else ())]

    return work


def _in_float64(*head: np.ndarray) -> np.ndarray:
    """One head's output, straight from the formulas."""
    keys, values = head[0].shape[1], head[2].shape[1]
    state, outputs = np.zeros((keys, values)), []
    for q, k, v, g, b, w in zip(*head, strict=True):
        state *= np.exp(g)[:, None]
        state += np.outer(k, w * v - (b * k) @ state)
        outputs.append(keys**-0.5 * q @ state)
    return np.array(outputs)

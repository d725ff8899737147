"""PyTorch at its best: compiled, with a fused optimiser, inside a CUDA graph. Without CUDA it runs on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from gpulab.bench.case import Library

if TYPE_CHECKING:
    from gpulab.bench.workloads import Workload

TORCH = Library(torch)
HAS_CUDA = torch.cuda.is_available()
DEVICE = "cuda" if HAS_CUDA else "cpu"


def describe() -> str:
    return f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if HAS_CUDA else 'the CPU'}"


def synchronize() -> None:
    if HAS_CUDA:
        torch.cuda.synchronize()


def on_device(array: np.ndarray, dtype: str | None = None, requires_grad: bool = False) -> Any:
    return torch.tensor(array, device=DEVICE, dtype=dtype and getattr(torch, dtype), requires_grad=requires_grad)


@contextmanager
def like_for_like() -> Iterator[None]:
    """New tensors go to the device, and float32 is true float32, where cuDNN's default is to round it to TF32."""
    with torch.device(DEVICE), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def in_graph(work: Callable[[], Any]) -> Callable[[], Any]:
    """The work as one CUDA graph. It first runs a few times on a stream of its own, as capture requires."""
    if not HAS_CUDA:
        return work
    warm_up, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        for _ in range(3):
            work()
    synchronize()
    with torch.cuda.graph(graph):
        kept = work()
    return lambda: (graph.replay(), work, kept)[2]  # the closure keeps alive what the graph points into


def training_step(workload: Workload, weights: np.ndarray | None, compiled: bool) -> Callable[[], Any]:
    """`weights` are all the parameters end to end, which lie in the same order in both libraries' models."""
    model, (inputs, labels) = workload.build(TORCH), map(on_device, workload.batch())
    if weights is not None:
        nn.utils.vector_to_parameters(torch.tensor(weights), model.parameters())
    model.to(DEVICE)
    torch.backends.cudnn.benchmark = True
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True, capturable=HAS_CUDA)

    def loss_of_batch() -> Any:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=workload.mixed, cache_enabled=False):
            return functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())

    forward = torch.compile(loss_of_batch, dynamic=False) if compiled and HAS_CUDA else loss_of_batch

    def step() -> Any:
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def reset_peak_bytes() -> int:
    """Starts the peak again from what tensors hold now, and returns that."""
    if HAS_CUDA:
        torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def peak_bytes() -> int:
    return torch.cuda.max_memory_allocated()


class LlamaBlock(nn.Module):
    """The fastest plain way to write it in PyTorch: one matmul for q, k and v, and one for the gate and up."""

    def __init__(self, width: int, heads: int, kv_heads: int, hidden: int, length: int) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, width // heads
        self.attention_norm = nn.RMSNorm(width, 1e-5)
        self.qkv = nn.Linear(width, (heads + 2 * kv_heads) * self.head_size, bias=False)
        self.merge = nn.Linear(width, width, bias=False)
        self.feed_norm = nn.RMSNorm(width, 1e-5)
        self.gate_and_up = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        angles = torch.arange(length)[:, None] / 10000 ** (torch.arange(0, self.head_size, 2) / self.head_size)
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()]), persistent=False)

    def rotate(self, x: Any) -> Any:
        (first, second), (cos, sin) = x.chunk(2, -1), self.turns
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    def forward(self, x: Any) -> Any:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
        q, k, v = heads.split([self.heads, self.kv_heads, self.kv_heads], 1)
        q, k, grouped = self.rotate(q), self.rotate(k), q.dtype != torch.float32
        if not grouped:  # PyTorch's fused float32 kernel takes no grouped heads
            k, v = (each.repeat_interleave(self.heads // self.kv_heads, 1) for each in (k, v))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.feed_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)

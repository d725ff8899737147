"""The backward pass of the gated delta rule.

The reverse scan needs no state of the forward one. Once it has run, the states at the borders and what each token
wrote are enough to give every chunk its gradients at the same time.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from gpulab import dtypes
from gpulab.arithmetic import power_of_two_above
from gpulab.dtypes import DType
from gpulab.ops.delta.scans import Problem
from gpulab.ops.matmul.linear import multiply, swapped
from gpulab.ops.shapes import reshaped
from gpulab.runtime import device as runtime
from gpulab.tensors.launch import launch, team_launch
from gpulab.tensors.mapping import copy, fill
from gpulab.tensors.tensor import Tensor, allocate, dense_strides, narrowed

_BLOCK = 4  # tokens a thread


class Trail(NamedTuple):
    """What a scan leaves for the backward pass: the row that each token wrote, and the state at each chunk's border."""

    written: Tensor  # [batch, heads, chunks, chunk, values]
    borders: Tensor  # [batch, heads, chunks, keys, values]

    @classmethod
    def allocate(cls, problem: Problem, batch: int) -> Trail:
        outer = batch, problem.heads // batch, problem.chunks
        return cls(*(allocate((*outer, rows, problem.values), problem.dtype) for rows in (problem.chunk, problem.keys)))


def allocate_like(x: Tensor, dtype: DType | None = None) -> Tensor:
    """In x's order in memory, so that a transposed view of the heads stays free to undo."""
    return allocate(x.shape, dtype or x.dtype, dense_strides(x.shape, x.strides))


def key_gradients(
    problem: Problem, by_key: dict[str, Tensor], output_grad: Tensor, forward: Trail, reverse: Trail
) -> dict[str, Tensor]:
    """The gradients of q, k, g and b, by name. The names of the matmuls are those of gradients.comp."""
    heads, _, keys, values, _, chunk, dtype = problem
    output_grad = _in_chunks(problem, output_grad)
    # A matmul may pass float16's range on its way to a gradient that does not.
    sums = dtypes.float32 if dtype is dtypes.float16 else dtype
    factors = {
        "pairs_q": (output_grad, forward.written),
        "pairs_e": (reverse.written, forward.written),
        "state_q": (output_grad, forward.borders),
        "state_e": (reverse.written, forward.borders),
        "state_k": (forward.written, reverse.borders),
    }
    matmuls = {
        name: multiply(left, swapped(right), dtypes.float32 if name.startswith("pairs") else sums, f"delta_{name}")
        for name, (left, right) in factors.items()
    }
    kept = allocate(forward.borders.shape[:4], dtypes.float32)
    groups, defines = team_launch(kept.numel(), values)
    launch(
        "delta/kept",
        "delta_kept",
        (groups,),
        2 * kept.numel() * values,
        state=forward.borders,
        gradient=reverse.borders,
        kept=kept,
        rows=kept.numel(),
        values=values,
        **defines,
    )

    info = runtime.current().info
    key_vectors = math.ceil(keys / 4)
    lanes = min(power_of_two_above(key_vectors), 32)
    while lanes * chunk // _BLOCK > min(64 if info.has_few_registers else 256, info.threads):
        lanes //= 2
    gradients = {name: allocate_like(x) for name, x in by_key.items()}
    launch(
        "delta/gradients",
        "delta_gradients",
        (math.ceil(key_vectors / lanes), problem.chunks, heads),
        4 * heads * problem.tokens * chunk * keys,
        chunks=problem.chunks,
        CHUNK=chunk,
        BLOCK=_BLOCK,
        LANES=lanes,
        kept=kept,
        **problem.token_constants,
        **by_key,
        **matmuls,
        **{f"d{name}": x for name, x in gradients.items()},
    )
    return gradients


def _in_chunks(problem: Problem, x: Tensor) -> Tensor:
    """[batch, heads, tokens, group, V] as [batch, heads, chunks, chunk, values], padded with zeros."""
    steps = problem.chunks * problem.chunk
    if steps != problem.tokens or x.dtype is not problem.dtype:
        padded = allocate((*x.shape[:2], steps, *x.shape[3:]), problem.dtype)
        fill(narrowed(padded, 2, problem.tokens, steps - problem.tokens), 0)
        copy(x, out=narrowed(padded, 2, 0, problem.tokens))
        x = padded
    return reshaped(x, (*x.shape[:2], problem.chunks, problem.chunk, problem.values))

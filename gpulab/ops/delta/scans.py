"""The scans of the gated delta rule, in either direction: which shaders run, and how their work is shared out."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.runtime import device as runtime
from gpulab.runtime.vulkan import DeviceInfo
from gpulab.tensors.launch import launch, power_of_two_above
from gpulab.tensors.tensor import Tensor, allocate

LONGEST_BLOCK = 16  # no scan takes more tokens in a step, and every chunk is a multiple of it
_FEW_TOKENS = 144  # the recurrent scan takes these, on an idle GPU, in the time that a second dispatch costs
_BUSY_STATE = 4096  # elements of state a core, beyond which a token's time grows with the state
_BUSY_THREADS = 96  # a core


class Problem(NamedTuple):
    """`heads` counts the key heads of the whole batch, and `values` the columns of all value heads of one of them."""

    heads: int
    tokens: int
    keys: int
    values: int
    scale: float
    chunk: int
    dtype: DType

    @property
    def chunks(self) -> int:
        return math.ceil(self.tokens / self.chunk)

    @property
    def token_constants(self) -> dict[str, Any]:
        return {"heads": self.heads, "tokens": self.tokens, "keys": self.keys, "scale": self.scale}


class Scan(NamedTuple):
    """A shader, the columns of one of its workgroups, and its defines."""

    shader: str
    columns: int
    defines: dict[str, Any]


def chunks_are_faster(problem: Problem) -> bool:
    """The chunked form does about as much arithmetic as the recurrent one, so it wins only on real matrix units."""
    info = runtime.current().info
    if info.is_software or problem.tokens < LONGEST_BLOCK or _on_matrix_units(problem, info) is None:
        return False
    load = problem.heads * problem.keys * problem.values / (info.cores * _BUSY_STATE)
    return problem.tokens * max(1, load) >= _FEW_TOKENS


def scan(problem: Problem, chunked: bool, reverse: bool, by_key: dict[str, Tensor], **operands: Tensor | None) -> None:
    """Runs through the tokens. `by_key` holds q, k, g and b; the other operands are those of scan.glsl."""
    info = runtime.current().info
    heads, tokens, keys, values = problem[:4]
    plan = (chunked and _on_matrix_units(problem, info)) or _in_registers(problem, chunked, info)
    block = plan.defines["BLOCK"]
    padding = block if operands.get("borders") is None else problem.chunk
    steps = math.ceil(tokens / padding) * padding
    if chunked:
        dtype = problem.dtype if "HALF" in plan.defines else dtypes.float32
        inputs = _prepare(problem, reverse, block, steps // block, dtype, by_key)
        inputs |= {"heads": heads, "tokens": tokens, "keys": keys, "blocks": steps // block}
    else:
        inputs = by_key | problem.token_constants
    name = f"delta_{'chunked' if chunked else 'recurrent'}{'_grad' if reverse else ''}"
    launch(
        plan.shader, name, (math.ceil(values / plan.columns), heads), 7 * heads * tokens * keys * values,
        values=values, steps=steps, chunk=problem.chunk, chunks=problem.chunks, REVERSE=reverse,
        **plan.defines, **inputs, **operands,
    )  # fmt: skip


def _prepare(
    problem: Problem, reverse: bool, block: int, blocks: int, dtype: DType, by_key: dict[str, Tensor]
) -> dict[str, Any]:
    """The matrices that make one step of each block of tokens."""
    info = runtime.current().info
    heads, keys = problem.heads, problem.keys
    widths = {"mixing": block, "reading": keys, "writing": keys, "queries": keys}
    widths |= {} if reverse else {"scores": block}
    matrices = {name: allocate((heads, blocks, block, width), dtype) for name, width in widths.items()}
    matrices["decays"] = allocate((heads, blocks, keys), dtypes.float32)
    team = max(power_of_two_above(math.ceil(keys / 4)), info.subgroup_size // 4)  # few teams share the memory
    threads = max(team, info.subgroup_size)
    launch(
        "delta/prepare", "delta_prepare", (math.ceil(heads * blocks * team / threads),),
        4 * heads * blocks * block * block * keys, blocks=blocks, THREADS=threads, TEAM=team, BLOCK=block,
        AHEAD=1 if info.is_software else 4, REVERSE=reverse, **problem.token_constants, **by_key, **matrices,
    )  # fmt: skip
    return matrices


def _in_registers(problem: Problem, chunked: bool, info: DeviceInfo) -> Scan:
    """Large pieces of the state for each thread save loads and shuffles; small ones fill a device sooner."""
    key_quads, value_quads = power_of_two_above(math.ceil(problem.keys / 4)), math.ceil(problem.values / 4)
    quads = min(4, key_quads)
    if not info.is_software:
        while quads > 1 and problem.heads * value_quads * key_quads // quads < info.cores * _BUSY_THREADS:
            quads //= 2
        quads = max(quads, key_quads // info.subgroup_size)
    team = key_quads // quads
    most_threads, block = (32, 8) if info.is_software else (128, LONGEST_BLOCK)
    threads = max(team, info.subgroup_size, min(most_threads, power_of_two_above(team * value_quads)))
    teams = threads // team
    if not chunked:
        block = min(block, power_of_two_above(problem.tokens))
    # Both shaders fit in four vectors and three rows of columns for each token, the small matrices and a team's sums.
    shortest = 4 if chunked else 1  # the rows of the small matrices are quads
    while block > shortest and block * (64 * key_quads + 48 * teams + 8 * block) + 32 * threads > info.shared_bytes:
        block //= 2
    defines = {"THREADS": threads, "TEAM": team, "QUADS": quads, "BLOCK": block}
    if chunked:
        return Scan("delta/blocks_in_registers", 4 * teams, defines)
    return Scan("delta/recurrent", 4 * teams, defines | {"TURN": 1 if info.is_software else min(block, 4)})


def _on_matrix_units(problem: Problem, info: DeviceInfo) -> Scan | None:
    """None unless the device multiplies square matrices of this type and has the shared memory for a block."""
    shape = info.matrix_shape(problem.dtype.name)
    if shape is None or len(set(shape)) > 1:
        return None
    block = shape[0]
    key_tiles = math.ceil(problem.keys / block)
    subgroups = min(4, info.threads // info.subgroup_size, math.ceil(problem.values / block))
    stage = 2 * block * (3 * (key_tiles * block + 8) + (subgroups + 2) * block + 24) + 4 * key_tiles * block
    trays = subgroups * block * (6 * block + 16)
    stages = min(2, (info.shared_bytes - trays) // stage)
    if stages < 1:
        return None
    defines = {"THREADS": subgroups * info.subgroup_size, "BLOCK": block, "KEY_TILES": key_tiles, "STAGES": stages}
    defines |= {
        "MMA_M": block,
        "MMA_N": block,
        "MMA_K": block,
        "CONVERTS": "cooperative_matrix2" in info.features,
    }
    types = {"HALF": problem.dtype.name, "IS_BFLOAT16": problem.dtype is dtypes.bfloat16}
    return Scan("delta/blocks_on_matrix_units", subgroups * block, defines | types)

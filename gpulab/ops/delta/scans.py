"""The scans of the gated delta rule, in either direction: which shaders run, and how their work is shared out."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.arithmetic import ceil_div, power_of_two_above, round_up
from gpulab.dtypes import DType
from gpulab.ops.matmul.gemm import matrix_defines
from gpulab.runtime import device as runtime
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.tensors.launch import launch
from gpulab.tensors.tensor import Tensor, allocate
from gpulab.tuning import chooser
from gpulab.tuning.chooser import Needs, Tunable
from gpulab.tuning.tile import Tile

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
    problem: Problem
    chunked: bool
    reverse: bool

    def __str__(self) -> str:
        return "{} heads of {} tokens, {}x{}".format(*self.problem[:4]) + ", backward" * self.reverse


def chunks_are_faster(problem: Problem) -> bool:
    """The chunked form does about as much arithmetic as the recurrent one, so it wins only on real tensor cores."""
    info = runtime.current().info
    if info.is_software or problem.tokens < LONGEST_BLOCK:
        return False
    if not any(tile.subgroup for tile in chooser.ranked(SCAN, Scan(problem, True, False), info)[:1]):
        return False
    load = problem.heads * problem.keys * problem.values / (info.cores * _BUSY_STATE)
    return problem.tokens * max(1, load) >= _FEW_TOKENS


def scan(problem: Problem, chunked: bool, reverse: bool, by_key: dict[str, Tensor], **operands: Tensor | None) -> None:
    """Runs through the tokens. `by_key` holds q, k, g and b; the other operands are those of scan.glsl."""
    info = runtime.current().info
    heads, tokens, keys, values = problem[:4]
    tile = chooser.choose(SCAN, asked := Scan(problem, chunked, reverse))
    assert tile is not None
    (shader, defines), block = _shader_for(tile, asked, info), tile.k
    padding = block if operands.get("borders") is None else problem.chunk
    steps = math.ceil(tokens / padding) * padding
    if chunked:
        dtype = problem.dtype if tile.subgroup else dtypes.float32
        inputs = _prepare(problem, reverse, block, steps // block, dtype, by_key)
        inputs |= {"heads": heads, "tokens": tokens, "keys": keys, "blocks": steps // block}
    else:
        inputs = by_key | problem.token_constants
    name = f"delta_{'chunked' if chunked else 'recurrent'}{'_grad' if reverse else ''}"
    launch(
        shader,
        name,
        (ceil_div(values, tile.n), heads),
        SCAN.flops(asked),
        values=values,
        steps=steps,
        chunk=problem.chunk,
        chunks=problem.chunks,
        REVERSE=reverse,
        **defines,
        **inputs,
        **operands,
    )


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
    lanes, threads = _prepare_threads(problem, info)
    launch(
        "delta/prepare",
        "delta_prepare",
        (math.ceil(heads * blocks * lanes / threads),),
        4 * heads * blocks * block * block * keys,
        blocks=blocks,
        THREADS=threads,
        TEAM=lanes,
        BLOCK=block,
        AHEAD=1 if info.is_software or info.has_few_registers else 4,
        REVERSE=reverse,
        **problem.token_constants,
        **by_key,
        **matrices,
    )
    return matrices


def _prepare_threads(problem: Problem, info: DeviceInfo) -> tuple[int, int]:
    """Of a block, and of a workgroup, which has few blocks."""
    lanes = max(power_of_two_above(ceil_div(problem.keys, 4)), info.subgroup_size // 4)
    return lanes, max(lanes, info.subgroup_size)


class _ScanTiles(Tunable[Scan, Tile]):
    """A workgroup keeps all m rows (keys) of n columns (values) of the state, and takes k tokens at a time."""

    def candidates(self, scan: Scan, info: DeviceInfo) -> Iterator[Tile]:
        if scan.chunked:
            yield from _subgroup_tiles(scan.problem, info)
        yield from _thread_tiles(scan, info)

    def needs(self, tile: Tile, scan: Scan, info: DeviceInfo) -> Needs:
        threads, block = tile.threads(info), tile.k
        registers = 2 * tile.m * tile.n // threads  # the state, and as much again in products
        if tile.subgroup:
            registers = (tile.m + 3 * block) * tile.n // threads  # the state and the strips
            stage = 2 * block * (3 * (tile.m + 8) + tile.n + 2 * block + 24) + 4 * tile.m
            shared_bytes = tile.stages * stage + block * (6 * tile.n + 16 * tile.n // tile.subgroup[1])
        else:  # four vectors and three rows of columns a token, the small matrices and the lanes' sums
            shared_bytes = block * (16 * tile.m + 12 * tile.n + 8 * block) + 32 * threads
            if block == _shortest_block(scan):  # that bound is loose, and this block fits the least device
                shared_bytes = min(shared_bytes, info.shared_bytes)
        if scan.chunked and info.has_few_registers:  # `prepare.comp` then keeps its rows in shared memory
            shared_bytes = max(shared_bytes, _prepare_threads(scan.problem, info)[1] * 64 * block)
        return Needs(threads, shared_bytes, registers)

    def flops(self, scan: Scan) -> int:
        return 7 * math.prod(scan.problem[:4])


SCAN = _ScanTiles("delta_scan", "delta/recurrent", "delta/blocks_in_registers", "delta/blocks_on_cooperative_matrices")


def _shortest_block(scan: Scan) -> int:
    return 4 if scan.chunked else 1  # the rows of the small matrices are vec4s


def _thread_tiles(scan: Scan, info: DeviceInfo) -> Iterator[Tile]:
    """Large pieces of the state for each thread save loads and shuffles; small ones fill a device sooner."""
    problem = scan.problem
    key_vectors, value_vectors = power_of_two_above(ceil_div(problem.keys, 4)), ceil_div(problem.values, 4)
    sizes = [vectors for vectors in (4, 2, 1) if vectors <= key_vectors]
    if not info.is_software:
        threads = problem.heads * value_vectors * key_vectors
        filling = [vectors for vectors in sizes if threads // vectors >= info.cores * _BUSY_THREADS]
        sizes = [max(vectors, key_vectors // info.subgroup_size) for vectors in filling + sizes[::-1]] + sizes[
            ::-1
        ] * info.has_few_registers
    most_threads, longest = (32, 8) if info.is_software else (128, LONGEST_BLOCK)
    longest = longest if scan.chunked else min(longest, power_of_two_above(problem.tokens))
    for vectors in dict.fromkeys(sizes):
        lanes = key_vectors // vectors
        threads = max(lanes, info.subgroup_size, min(most_threads, power_of_two_above(lanes * value_vectors)))
        for block in (16, 8, 4, 2, 1):
            if _shortest_block(scan) <= block <= longest:
                yield Tile(4 * key_vectors, 4 * threads // lanes, block, thread=(4 * vectors, 4))


def _subgroup_tiles(problem: Problem, info: DeviceInfo) -> Iterator[Tile]:
    """None unless the device has cooperative matrices of this type."""
    if shape := info.matrix_shape(problem.dtype.name):
        columns, block = shape[0], max(shape[1:])
        m = round_up(problem.keys, block)
        most = max(4, 128 // info.subgroup_size * (not info.is_cpu))  # they share the loads, and so their registers
        subgroups = min(most, info.threads // info.subgroup_size, ceil_div(problem.values, columns))
        yield Tile(m, subgroups * columns, block, subgroup=(m, columns), stages=2)


def _shader_for(tile: Tile, scan: Scan, info: DeviceInfo) -> tuple[str, dict[str, Any]]:
    defines = tile.defines(info) | {"BLOCK": tile.k}
    if tile.subgroup:
        defines |= matrix_defines(scan.problem.dtype, info)
        can_convert = {"cooperative_matrix2", "round_float16"} <= info.features
        defines["CONVERTS"] = can_convert and defines["MMA_N"] == defines["MMA_K"]
        return "delta/blocks_on_cooperative_matrices", defines
    defines["TEAM"] = tile.m // tile.inner[0]
    if scan.chunked:
        return "delta/blocks_in_registers", defines
    return "delta/recurrent", defines | {"UNROLL": 1 if info.is_software or info.has_few_registers else min(tile.k, 4)}

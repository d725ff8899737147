"""Launches the attention shaders. Nothing here enters the autograd graph."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.arithmetic import ceil_div, power_of_two_above
from gpulab.errors import LimitError
from gpulab.ops.attention import tiles
from gpulab.ops.attention.layout import layout_defines
from gpulab.ops.matmul.gemm import matrix_defines
from gpulab.ops.reductions import reduce
from gpulab.runtime import device as runtime
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.tensors.launch import fits_binding, launch
from gpulab.tensors.mapping import apply, fill
from gpulab.tensors.tensor import Tensor, allocate, narrowed
from gpulab.tuning import chooser
from gpulab.tuning.tile import Tile

LARGEST_HEAD = 256
_CACHED_BYTES = 16 << 20  # of the keys and values that the running workgroups share
_LONGEST_WHOLE_ROW = 1024  # keys, which one workgroup reads sooner than a second dispatch could start
_FEWEST_KEYS_PER_SPLIT = 256
_FOLDED_SCORES = 1 << 15  # for each core

# Tensors by their names in the shaders. Their axes begin with the batch and the heads, or 1 where all share them.
Operands = dict[str, Tensor | None]


class Options(NamedTuple):
    scale: float
    causal: bool = False
    dropout: float = 0.0


class Variant(NamedTuple):
    """`folds` says whether RoPE and the deltas join the loads, which repeats their work but saves their dispatches."""

    problem: tiles.Problem
    matrix: dict[str, Any] | None  # the defines for cooperative matrices, if they are used
    width: int
    folds: bool
    for_forward: Variant | None = None  # if only that pass has the registers for cooperative matrices

    def folds_rope(self, dim: int) -> bool:
        return self.folds and dim == self.width and dim % 16 == 0

    def tile(self, backward: bool) -> Tile:
        if (tile := chooser.choose(tiles.ATTENTION, self.problem._replace(backward=backward))) is None:
            raise LimitError(
                f"attention: heads of {self.problem.dim} do not fit the shared memory of {runtime.current().info.name}"
            )
        return tile


def variant_for(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Variant:
    info = runtime.current().info
    sizes = q.shape[0] * q.shape[1], q.shape[2], k.shape[2], max(q.shape[3], v.shape[3], 1)
    ways, defines = [plain := tiles.Problem(*sizes, None, options.causal)], None
    if q.dtype is k.dtype and (shape := info.matrix_shape(q.dtype.name)):
        layout, general = layout_defines(q.dtype), plain._replace(matrix_shape=shape)
        ways = [general._replace(in_place=True)] * bool(layout) + [general, plain]
        defines = matrix_defines(q.dtype, info) | (layout or {})
    folds = math.prod(sizes[:3]) <= _FOLDED_SCORES * info.cores and not (info.is_software or info.has_few_registers)

    def best(*passes: bool) -> Variant:
        way = min(ways, key=lambda way: _spilled(way, passes, info)) if defines else plain
        return Variant(way, defines if way.matrix_shape else None, tiles.padded_width(way, info), folds)

    both = best(False, True)
    return both._replace(for_forward=best(False)) if defines and not (both.matrix or folds) else both


def _spilled(problem: tiles.Problem, passes: tuple[bool, ...], info: DeviceInfo) -> float:
    return max(chooser.least_spilled(tiles.ATTENTION, problem._replace(backward=b), info) for b in passes)


def forward(operands: Operands, options: Options, variant: Variant) -> None:
    """Fills `result`, and `softmax` if it is there. With `angles`, q and k are rotated on the way."""
    variant = variant.for_forward or variant
    for part in parts(operands):
        q, tile = part["q"], variant.tile(backward=False)
        tile_count = ceil_div(q.shape[2], tile.m)
        rope = part.get("angles") is not None
        _launch_tiled("forward", "attention", part, options, variant, tile, q.shape[1], tile_count, ROPE=rope)


def backward(operands: Operands, options: Options, variant: Variant, rotates: bool) -> None:
    """Fills the gradients in one dispatch, rotated back if there are `angles`. With `rotates`, q and k come raw."""
    info, tile = runtime.current().info, variant.tile(backward=True)
    lanes = variant.width // (8 if variant.matrix else 4) // (1 + rotates)  # that load one token
    fold = variant.folds and "subgroups" in info.features and info.subgroup_size % lanes == 0
    if not fold:
        out, grad = operands["result"], operands["out_grad"]
        assert out is not None and grad is not None
        terms = apply("mul", grad, out, dtype=dtypes.float32, name="attention_deltas")
        deltas = reduce("sum", terms, [3], allocate(out.shape[:3], dtypes.float32), "attention_deltas")
        operands = operands | {"deltas": deltas, "result": None}
    for part in parts(operands):
        (_, heads, queries, _), (_, kv_heads, keys, _) = part["q"].shape, part["k"].shape
        tile_count = ceil_div(keys, tile.m) + heads // kv_heads * ceil_div(queries, tile.m)
        defines = {"ROPE": rotates, "FOLD_DELTAS": fold}
        _launch_tiled("backward", "attention_grad", part, options, variant, tile, kv_heads, tile_count, **defines)


def _launch_tiled(
    shader: str,
    name: str,
    part: dict[str, Any],
    options: Options,
    variant: Variant,
    tile: Tile,
    heads: int,
    tile_count: int,
    **defines: bool,
) -> None:
    info = runtime.current().info
    (batches, _, queries, _), keys = part["q"].shape, part["k"].shape[2]
    ragged = "starts" in part or "lengths" in part
    whole = queries == keys and not (ragged or keys % tile.m or keys % tiles.streamed_tokens(tile))
    each_head = (part["k"].nbytes + part["v"].nbytes) // (batches * heads)
    swizzle_groups = ceil_div(batches * heads, max(_CACHED_BYTES // max(each_head, 1), 1))
    swizzle = ceil_div(batches * heads, swizzle_groups)
    flops = _flops(part, options) * (5 if shader == "backward" else 2) // 2
    launch(
        f"attention/{shader}",
        name,
        (swizzle, tile_count, swizzle_groups),
        flops,
        **part,
        **_sizes(part, options),
        **defines,
        **(variant.matrix or {}),
        swizzle=swizzle,
        dropout=options.dropout,
        DROPOUT=options.dropout > 0,
        COOPERATIVE_MATRIX=variant.matrix is not None,
        SCORES_IN_PLACE=variant.problem.in_place,
        PADDED_DIM=variant.width,
        **tiles.defines(tile, info),
        WHOLE_TILES=whole,
        PREFETCH=not (info.is_software or info.has_few_registers),
    )


def decode(operands: Operands, options: Options) -> None:
    """`forward` for one query. With `new_k`, `new_v` and the caches, it also rotates and appends."""
    info = runtime.current().info
    for part in parts(operands):
        (batches, heads, _, dim), (_, _, keys, v_dim) = part["q"].shape, part["v"].shape
        packs = ceil_div(max(dim, v_dim), 4)
        threads_per_key = min(power_of_two_above(ceil_div(packs, 2)), info.subgroup_size)
        vectors = ceil_div(packs, threads_per_key)
        threads = max(info.subgroup_size, 16) if info.is_software else min(256, info.threads)
        while threads * vectors * 24 > info.shared_bytes:
            threads //= 2
        rows = batches * heads
        split_k = (
            max(1, min(keys // _FEWEST_KEYS_PER_SPLIT, 4 * info.cores // rows)) if keys > _LONGEST_WHOLE_ROW else 1
        )
        outputs = {"result": part.pop("result"), "softmax": part.pop("softmax", None)}
        partials = outputs
        if split_k > 1:
            partials = {"result": allocate((split_k, rows, v_dim), dtypes.float32)}
            partials["softmax"] = allocate((split_k, rows, 2), dtypes.float32)
        launch(
            "attention/decode",
            "attention_decode",
            (split_k, heads, batches),
            _flops(part, options),
            **part,
            **partials,
            **_sizes(part, options),
            split_k=split_k,
            THREADS=threads,
            TEAM=threads_per_key,
            VECTORS=vectors,
            UNROLL=1 if info.is_software or info.has_few_registers else 4,
        )
        if split_k > 1:
            launch(
                "attention/merge",
                "attention_merge",
                (rows,),
                2 * partials["result"].numel(),
                parts=partials["result"],
                part_softmax=partials["softmax"],
                **outputs,
                split_k=split_k,
                rows=rows,
                channels=v_dim,
                THREADS=64,
                log2_scale=(options.scale if part.get("mask") is None else 1.0) * math.log2(math.e),
            )


def attend(operands: Operands, options: Options, variant: Variant) -> None:
    """The forward pass by whichever shader suits."""
    q, k, out = operands["q"], operands["k"], operands["result"]
    assert q is not None and k is not None and out is not None
    if not (out.numel() and k.shape[2]):
        fill(out, 0)
    elif q.shape[2] == 1 and not options.dropout and operands.get("angles") is None:
        decode(operands, options)
    else:
        forward(operands, options, variant)


def _sizes(part: dict[str, Any], options: Options) -> dict[str, Any]:
    (batches, heads, queries, dim), (_, kv_heads, keys, v_dim) = part["q"].shape, part["v"].shape
    mask = part.get("mask")
    return {
        "batches": batches,
        "heads": heads,
        "kv_heads": kv_heads,
        "queries": queries,
        "keys": keys,
        "scale": options.scale,
        "DIM": dim,
        "V_DIM": v_dim,
        "CAUSAL": options.causal,
        "MASK": "float" if mask is None else mask.dtype.kind,
    }


def _flops(part: dict[str, Any], options: Options) -> int:
    """Of the two matmuls, over the scores that the causal mask leaves."""
    (batches, heads, queries, dim), (_, _, keys, v_dim) = part["q"].shape, part["v"].shape
    hidden = min(queries, keys) * (2 * keys - min(queries, keys) - 1) // 2
    scores = queries * keys - (hidden if options.causal and part.get("starts") is None else 0)
    return 2 * batches * heads * scores * (dim + v_dim)


def parts(operands: Operands) -> Iterator[dict[str, Any]]:
    """The operands, cut by sequences and then by groups of heads until a binding can hold each."""
    present = {name: x for name, x in operands.items() if x is not None}
    batches, kv_heads = present["k"].shape[:2]
    if fits_binding(*present.values()) or batches == kv_heads == 1:
        yield present
        return
    axis, count = (0, batches) if batches > 1 else (1, kv_heads)
    for first, size in ((0, count // 2), (count // 2, count - count // 2)):
        half: Operands = {}
        for name, x in present.items():
            shared = x.ndim <= axis or x.shape[axis] < count
            each = 0 if shared else x.shape[axis] // count
            half[name] = x if shared else narrowed(x, axis, first * each, size * each)
        yield from parts(half)

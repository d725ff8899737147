"""Thin convolutions, straight from the formula: a network's first layer, or a depthwise one."""

from __future__ import annotations

from typing import Any

from gpulab.arithmetic import ceil_div, power_of_two_above
from gpulab.ops.conv.geometry import Geometry, by_filter, split_evenly, summed
from gpulab.runtime import device as runtime
from gpulab.tensors.launch import launch
from gpulab.tensors.tensor import Tensor

_SMALL_PATCH, _LARGEST_PATCH = 32, 1024
_FEW_FILTERS, _FEW_FLOAT32_FILTERS = 4, 12
_SHARED_FLOATS = 4096  # the least that Vulkan promises
_MOST_ITERATIONS = 256  # of one thread: it bounds rounding error, and old lavapipe ends loops after 65,535


def is_thin(filters: int, patch_size: int) -> bool:
    """Whether one group's weights would leave any tile mostly empty."""
    return patch_size <= _SMALL_PATCH or (filters <= _FEW_FILTERS and patch_size <= _LARGEST_PATCH)


def suits(geometry: Geometry, for_weights: bool) -> bool:
    narrow = (
        geometry.half is None and geometry.filters <= _FEW_FLOAT32_FILTERS and geometry.patch_size <= _LARGEST_PATCH
    )
    enough_threads = geometry.groups * geometry.pixels >= 1024 * runtime.current().info.cores
    return is_thin(geometry.filters, geometry.patch_size) or (narrow and enough_threads and not for_weights)


def _arguments(geometry: Geometry, x: Tensor, by_pixel: Tensor) -> dict[str, Any]:
    blocks = geometry.is_even
    return geometry.im2col(blocks) | {"x": x, "blocks" if blocks else "pixels": by_filter(by_pixel, blocks)}


def convolve(name: str, geometry: Geometry, x: Tensor, weight: Tensor, out: Tensor) -> None:
    info, filters, k = runtime.current().info, geometry.filters, geometry.patch_size
    # A small patch stays in registers while a thread goes through its filters. A large one is loaded in every round.
    thread_m = 1 if k <= _SMALL_PATCH and not info.is_software else min(filters, _FEW_FILTERS)
    vectors, rounds = ceil_div(geometry.pixels, 4), ceil_div(filters, thread_m)
    per_thread = min(16, _SHARED_FLOATS // (thread_m * k), geometry.groups * vectors * rounds // (256 * info.cores))
    tiles_m = ceil_div(rounds, max(per_thread, 1))
    launch(
        "conv/direct",
        name,
        (ceil_div(vectors, 128), tiles_m, geometry.groups),
        geometry.flops,
        a=weight,
        THREADS=128,
        N=geometry.pixels,
        THREAD_M=thread_m,
        ROUNDS=ceil_div(rounds, tiles_m),
        K=k,
        **_arguments(geometry, x, out),
    )


def correlate(name: str, geometry: Geometry, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None) -> None:
    info, groups, n, k = runtime.current().info, geometry.groups, geometry.patch_size, geometry.pixels
    filters = min(geometry.filters, 2 if info.is_software else 4)
    # A thread tile takes a whole window, a row of one, or else an equal part of up to nine patch elements.
    thread_n = next(
        (size for size in (geometry.taps, geometry.axes[1].kernel) if 2 < size <= 9), ceil_div(n, ceil_div(n, 9))
    )
    tiles, vectors = ceil_div(geometry.filters, filters) * ceil_div(n, thread_n), ceil_div(k, 4)
    # The threads that share a tile's pixels. Each should loop eight times, unless the device is left idle or is full.
    for_each_core = info.cores / (tiles * groups)
    threads_k = min(max(vectors // 8, int(256 * for_each_core)), int(1024 * for_each_core), vectors // 2)
    threads_k = max(threads_k, ceil_div(vectors, _MOST_ITERATIONS))
    most = 16 if info.is_software else 128 if info.shared_bytes >= 32768 else 64
    threads = min(max(power_of_two_above(threads_k), 32), most)
    split_k, k_per_split = split_evenly(k, ceil_div(threads_k, threads), 4 * threads, out)
    with summed(name, split_k, out, bias_out) as (weights, biases):
        launch(
            "conv/direct_weights",
            name,
            (tiles, split_k, groups),
            geometry.flops,
            c=weights,
            row_sums=biases,
            N=n,
            K=k,
            split_k=split_k,
            k_per_split=k_per_split,
            THREADS=threads,
            THREAD_M=filters,
            THREAD_N=thread_n,
            **_arguments(geometry, x, g),
        )

"""The launch of shaders that include `columns.glsl` or `column_sums.glsl`."""

from __future__ import annotations

from typing import Any

from gpulab.arithmetic import ceil_div, power_of_two_above
from gpulab.runtime import device as runtime

_MOST_ITERATIONS = 1024  # of one thread: it bounds rounding error, and old lavapipe ends loops after 65,535
_WORTH_TWO_WAVES = 1 << 22  # elements


def column_launch(
    rows: int,
    columns: int,
    are_neighbours: bool = True,
    most_threads: int = 512,
    alongside: int = 1,
    waves: int = 0,
    most_ahead: int = 4,
) -> tuple[tuple[int, int], dict[str, Any]]:
    """The grid and the arguments for a matrix whose columns, or else whose rows, are neighbours in memory.

    So many grids run `alongside` each other, and share the device. Each core gets about `waves` workgroups, and a
    thread loads `most_ahead` rows at a time.
    """
    info, vectors = runtime.current().info, ceil_div(columns, 4)
    threads = 64 if info.is_software else min(most_threads, info.threads, info.shared_bytes // 16)
    threads_x = min(power_of_two_above(vectors), 8) if are_neighbours else 1
    threads = min(threads, max(power_of_two_above(ceil_div(rows, 4)) * threads_x, 64, info.subgroup_size))
    threads_y, groups = threads // threads_x, ceil_div(vectors, threads_x)
    iterations = ceil_div(rows, threads_y)
    waves = waves or (2 if rows * columns > _WORTH_TWO_WAVES else 1)
    parts = max(waves * info.cores // (groups * alongside), ceil_div(iterations, _MOST_ITERATIONS))
    each = ceil_div(iterations, parts)
    unroll = 1 if info.is_software else min(power_of_two_above(each), most_ahead)
    part_rows = ceil_div(each, unroll) * unroll * threads_y
    parts = ceil_div(rows, part_rows)
    sizes = {"rows": rows, "parts": parts, "part_rows": part_rows, "WHOLE_PARTS": rows % (unroll * threads_y) == 0}
    return (groups, parts), sizes | {"THREADS": threads, "THREADS_X": threads_x, "UNROLL": unroll}


def column_sums_offer(parts: int, columns: int, width: int) -> dict[str, int]:
    """What `column_sums.glsl` takes, where a subgroup stores rows of `width` columns. No `parts` declines the offer."""
    info = runtime.current().info
    lanes_keep_their_columns = "subgroups" in info.features and 4 * info.subgroup_size % width == 0
    return {"row_parts": parts * lanes_keep_their_columns, "tapped_columns": columns}

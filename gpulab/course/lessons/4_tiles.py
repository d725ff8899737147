"""# 4. Tiles

A *tile* is a block of a matrix that a workgroup holds in shared memory. It lets the threads read in one order and write
in another, or use each element many times for one trip to global memory.
"""

import numpy as np

from gpulab.course import Budget, Exercise

tiled_transpose = Exercise(
    "tiled_transpose",
    """A coalesced transpose

    The starter reads along rows, which is coalesced, and so writes down columns, which is not. Swapping its indices
    only moves the trouble to the reads.

    Go through a tile. Read a 32 by 32 block of `x` row by row into shared memory. Then write the mirrored block of `y`
    row by row, taking the values from the tile's *columns*. The workgroup is 32 by 4, so a thread moves eight elements.
    """,
    starter="""
    #define TILE 32
    #define STEP 4
    layout(local_size_x = TILE, local_size_y = STEP) in;
    input float x[rows][columns];
    output float y[columns][rows];
    groups ceil_div(columns, TILE), ceil_div(rows, TILE);
    shared float tile[TILE][TILE];

    void main() {
      uint top = gl_WorkGroupID.y * TILE, left = gl_WorkGroupID.x * TILE;
      uint lane = gl_LocalInvocationID.x;
      for (uint j = gl_LocalInvocationID.y; j < TILE; j += STEP) {
        if (top + j < rows && left + lane < columns) y(left + lane, top + j) = x(top + j, left + lane);
      }
    }
    """,
    reference=np.transpose,
    budget=Budget({"rows": 64, "columns": 96}, transactions="rows * columns / 3"),
    advice="In both tensors, lane should count along the last index. Only the tile is read across.",
)

padded_transpose = Exercise(
    "padded_transpose",
    """Bank conflicts

    Shared memory is 32 *banks*, and word `w` lies in bank `w % 32`. A bank serves one word at a time. When threads of a
    subgroup want different words of one bank, they take turns: a *bank conflict*.

    Start from your answer above, and run it. In which banks does a column of the tile lie? Remove every conflict, and
    keep the accesses to global memory coalesced. It takes very little typing.
    """,
    starter="""
    #define TILE 32
    #define STEP 4
    layout(local_size_x = TILE, local_size_y = STEP) in;
    input float x[rows][columns];
    output float y[columns][rows];
    groups ceil_div(columns, TILE), ceil_div(rows, TILE);
    shared float tile[TILE][TILE];

    void main() {
      // Your tiled transpose goes here.
    }
    """,
    reference=np.transpose,
    budget=Budget({"rows": 64, "columns": 96}, transactions="rows * columns / 3", conflicts=0),
    advice="Go through the tile, and think of how long its rows must be for a column to lie in 32 different banks.",
)

tiled_matmul = Exercise(
    "tiled_matmul",
    """A tiled matmul

    In `c = a @ b` (a GEMM), the naive kernel reads two numbers for each multiplication, though all threads of a row of
    `c` read the same row of `a`.

    Walk along `k` in steps of 16. At each step, let every thread load one element of a tile of `a` and one of a tile of
    `b`, and then add 16 products from the tiles. That is a sixteenth of the reads. Where a tile hangs over the edge of
    its matrix, fill it with zeros. No thread may load the next tile while another still uses this one.
    """,
    starter="""
    #define TILE 16
    layout(local_size_x = TILE, local_size_y = TILE) in;
    input float a[m][k], b[k][n];
    output float c[m][n];
    threads n, m;
    flops 2 * m * n * k;
    shared float a_tile[TILE][TILE], b_tile[TILE][TILE];

    void main() {
      uint row = gl_GlobalInvocationID.y, column = gl_GlobalInvocationID.x;
      if (row >= m || column >= n) return;
      float sum = 0;
      for (uint j = 0; j < k; j++) sum += a(row, j) * b(j, column);
      c(row, column) = sum;
    }
    """,
    reference=np.matmul,
    budget=Budget({"m": 32, "k": 48, "n": 32}, reads="2 * m * n * k / 8", writes="m * n"),
    advice="Load each element into a shared tile once for the whole workgroup, and multiply from the tiles.",
    afterwards="""
    # How far is it from the built-in matmul? On a CPU, which has no shared memory, tiles gain little or nothing.
    %gpulab bench tiled_matmul gl.matmul
    """,
)

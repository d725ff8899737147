"""# 1. Threads

A *kernel* is a small program that a GPU runs in thousands of *threads* at once. All have the same code, and differ
only in their number, from which each works out its share of the job. The language is GLSL, which reads like C.

Each exercise is one cell. Edit it and run it, and it is checked in three ways, for a mark each:

1. **Values**, against NumPy, at round and at ragged sizes.
2. **Races**, and other faults that may go unseen on one GPU and ruin the result on the next.
3. **Budget.** Most kernels wait for memory, not for arithmetic, so their accesses are counted, as you wrote them.

Keep a cell's first line and its tensors as they are. All else is yours to change.
"""

import numpy as np

from gpulab.course import Budget, Exercise

soft_sign = Exercise(
    "soft_sign",
    """A map

    The simplest kernel is a *map*: thread `i` makes element `i` of the output from element `i` of the input.
    `input` and `output` declare the tensors, and the size `n` is taken from them. The lines below that are the *body*,
    which runs once for each `i`.

    Compute `y = x / (1 + |x|)`. GLSL has `abs`, and a variable is declared as in `float v = 2.0;`. It lives in a
    *register*, so reading it does not count against the budget.
    """,
    starter="""
    input float x[n];
    output float y[n];

    y[i] = x[i];
    """,
    reference=lambda x: x / (1 + np.abs(x)),
    budget=Budget({"n": 1024}, reads="n", writes="n"),
)

blend = Exercise(
    "blend",
    """Workgroups and the bounds check

    From here on you write `main` yourself. Threads start in *workgroups* (CUDA's blocks), here of 64. So for `n = 100`
    there are two workgroups and 128 threads, and the last 28 have no element. They must touch nothing.

    | GLSL | is |
    |---|---|
    | `gl_WorkGroupID.x` | the workgroup's number |
    | `gl_LocalInvocationID.x` | the thread's number within it |
    | `gl_WorkGroupSize.x` | how many threads a workgroup has |

    Compute `y = a + t * (b - a)`. The constant `t` is one number, the same for all threads.
    """,
    starter="""
    layout(local_size_x = 64) in;
    input float a[n], b[n];
    constant float t;
    output float y[n];
    threads n;

    void main() {
      uint i = gl_LocalInvocationID.x;  // right only in the first workgroup
      y[i] = a[i];
    }
    """,
    reference=lambda a, b, t: a + t * (b - a),
    budget=Budget({"n": 1000}, reads="2 * n", writes="n"),
)

squared_gaps = Exercise(
    "squared_gaps",
    """A grid with two axes

    Workgroups and their grid may have a second axis. `gl_GlobalInvocationID.x` and `.y` number a thread in the whole
    grid, which is the sum that you wrote by hand above. By custom x runs along a row, so it counts *columns*.

    Memory has one axis. A matrix lies in it row after row, and `gap(r, c)` is short for `gap[r * columns + c]`. So a
    column past the end of its row is no error that anything stops: it is a cell of the next row.

    Fill the table `gap(r, c) = (a[r] - b[c])²`.
    """,
    starter="""
    layout(local_size_x = 32, local_size_y = 4) in;
    input float a[rows], b[columns];
    output float gap[rows][columns];
    threads columns, rows;

    void main() {
      // Find this thread's row and column, and check both.
    }
    """,
    reference=lambda a, b: (a[:, None] - b) ** 2,
    budget=Budget({"rows": 30, "columns": 50}, reads="2 * rows * columns", writes="rows * columns"),
)

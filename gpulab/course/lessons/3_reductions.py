"""# 3. Reductions and scans

When one result depends on a whole row, threads have to combine their work. One thread could do it all while the others
wait, so these budgets also limit the accesses of the busiest thread: a workgroup is as slow as that one.
"""

import numpy as np

from gpulab.course import Budget, Exercise

row_energy = Exercise(
    "row_energy",
    """A tree reduction

    Compute the sum of the squares of each row, with a workgroup for each row.

    First each thread adds up its own columns, coalesced, and leaves the sum in `partial`. Then comes the tree: the
    lower half of the threads add the upper half's sums to their own, then the lowest quarter, and so on. 128 sums
    become one in 7 rounds. Each round reads what other threads wrote in the round before.
    """,
    starter="""
    #define THREADS 128
    layout(local_size_x = THREADS) in;
    input float x[rows][d];
    output float energy[rows];
    groups rows;
    shared float partial[THREADS];

    void main() {
      uint r = gl_WorkGroupID.x, t = gl_LocalInvocationID.x;
      // 1. Add up this thread's columns.
      // 2. Halve the number of sums until one is left.
      // 3. Let one thread write it.
    }
    """,
    reference=lambda x: (x * x).sum(-1),
    budget=Budget({"rows": 4, "d": 1024}, reads="rows * d", writes="rows", transactions="rows * d / 4", per_thread=48),
    advice="Share the row out by t, t + THREADS and so on, keep each sum in a variable, and join the sums in a tree.",
)

row_argmax = Exercise(
    "row_argmax",
    """Reducing pairs

    The tree works for any way of joining two results whose grouping does not matter. Find the column of each row's
    largest element, as a language model does to pick its next token. Of equal elements, the first wins.

    What is joined is now a pair of a value and its column. Think of what a thread with no column at all should bring
    to the tree, for a row may be wholly below zero. `INFINITY` is defined.
    """,
    starter="""
    #define THREADS 128
    layout(local_size_x = THREADS) in;
    input float x[rows][d];
    output int best[rows];
    groups rows;
    shared float values[THREADS];
    shared uint columns[THREADS];

    void main() {
      uint r = gl_WorkGroupID.x, t = gl_LocalInvocationID.x;
      if (t == 0) best[r] = 0;
    }
    """,
    reference=lambda x: x.argmax(-1),
    inputs=lambda random, rows, d: {"x": random.integers(-20, 0, (rows, d)).astype(np.float32)},
    budget=Budget({"rows": 4, "d": 1024}, reads="rows * d", writes="rows", per_thread=96),
    advice="Keep the best value in a variable beside its column, and join the pairs in a tree.",
)

running_total = Exercise(
    "running_total",
    """A scan

    A *scan*, or prefix sum, keeps every total on the way: `y(r, c) = x(r, 0) + ... + x(r, c)`. It looks serial, and is
    not. Put a chunk of the row in shared memory. Let each thread add the element 1 place before its own, then that 2
    places before, then 4: after each round it holds the sum of twice as many. This is the Hillis-Steele scan.

    A cell is now read by one thread and written by another *in the same round*, so think about where barriers go. A
    row may be longer than a chunk: carry the total from one chunk into the next.
    """,
    starter="""
    #define THREADS 128
    layout(local_size_x = THREADS) in;
    input float x[rows][d];
    output float y[rows][d];
    groups rows;
    shared float chunk[THREADS];

    void main() {
      uint r = gl_WorkGroupID.x, t = gl_LocalInvocationID.x;
      if (t > 0) return;  // right, but 127 threads stand idle
      float total = 0;
      for (uint c = 0; c < d; c++) {
        total += x(r, c);
        y(r, c) = total;
      }
    }
    """,
    reference=lambda x: x.cumsum(-1),
    budget=Budget({"rows": 2, "d": 512}, reads="rows * d", writes="rows * d", per_thread=320),
    advice="Give each thread one element of a chunk, and double the distance that it reaches back in each round.",
)

"""# 2. Memory

Tensors lie in *global memory*, which is large and far from the cores. This lesson has the two ways to go there less
often: let neighbouring threads ask for neighbouring elements, and keep what is used again in *shared memory*.

`%gpulab trace NAME`, in a cell of its own, draws which thread of your kernel touches which element.
"""

import numpy as np

from gpulab.course import Budget, Exercise

scale_rows = Exercise(
    "scale_rows",
    """Coalescing

    A workgroup runs as *subgroups* (CUDA's warps) of, say, 32 threads, which take each instruction together. Memory
    serves a subgroup in *transactions*, each a run of neighbouring bytes. If the 32 threads ask for 32 neighbours, the
    access is *coalesced*, and every byte that is fetched is used. If they ask for elements far apart, each needs a
    transaction of its own.

    This kernel multiplies each row by its gain, and is right already. Its loop would suit a CPU. Here, at each turn,
    neighbouring threads are a whole row apart. Rewrite it to fit the budget: `groups rows;` in place of `threads rows;`
    starts a workgroup for each row, whose threads can share that row out.
    """,
    starter="""
    #define THREADS 64
    layout(local_size_x = THREADS) in;
    input float x[rows][d], gain[rows];
    output float y[rows][d];
    threads rows;

    void main() {
      uint r = gl_GlobalInvocationID.x;
      if (r >= rows) return;
      float g = gain[r];
      for (uint c = 0; c < d; c++) y(r, c) = g * x(r, c);
    }
    """,
    reference=lambda x, gain: x * gain[:, None],
    budget=Budget({"rows": 32, "d": 256}, transactions="rows * d / 3"),
    advice="Let thread t take the columns t, t + THREADS, t + 2 * THREADS and so on.",
)

moving_average = Exercise(
    "moving_average",
    """Shared memory and the barrier

    `y[i]` is the mean of `x[i]` and the 7 elements before it, where those before the start count as zero. The starter
    is right, but reads each element 8 times.

    A `shared` array is small, fast, and common to the threads of one workgroup. Let them copy their stretch of `x` into
    it, with the *halo* of 7 elements before it, and then add from there. Threads do not keep in step, so between the
    copying and the adding goes `barrier()`, at which each waits for all. Without it there is a *race*.

    Every thread must reach the barrier, so one that has no element may not `return` before it. Mind also that a `uint`
    below zero wraps round to four billion.
    """,
    starter="""
    #define THREADS 128
    #define WINDOW 8
    layout(local_size_x = THREADS) in;
    input float x[n];
    output float y[n];
    threads n;
    shared float tile[THREADS + WINDOW - 1];

    void main() {
      uint i = gl_GlobalInvocationID.x;
      if (i >= n) return;
      float sum = 0;
      for (uint back = 0; back < WINDOW && back <= i; back++) sum += x[i - back];
      y[i] = sum / WINDOW;
    }
    """,
    reference=lambda x: np.convolve(x, np.full(8, 1 / 8))[: len(x)],
    budget=Budget({"n": 1024}, reads="n + n / 4", writes="n", per_thread=32),
    advice="Copy the workgroup's stretch into the shared tile once, and add from there.",
)

histogram = Exercise(
    "histogram",
    """Atomics

    Add to `counts[k]` how many of the labels are `k`. They run from 0 to 15.

    `counts[k] += 1` is a read and then a write, so two threads can read the same count, and one vote is lost. No
    barrier helps, because barriers do not reach across workgroups. `atomicAdd(counts[k], 1)` does both in one step.

    That is right, but a thousand threads then queue for 16 cells. To meet the budget, let each workgroup count in
    shared memory, where `atomicAdd` works too, and add its totals to `counts` once. Shared memory starts unset.
    """,
    starter="""
    #define THREADS 256
    #define BINS 16
    layout(local_size_x = THREADS) in;
    input int labels[n];
    inout int counts[16];
    threads n;

    void main() {
      uint i = gl_GlobalInvocationID.x;
      if (i < n) counts[labels[i]] += 1;
    }
    """,
    reference=lambda labels, counts: counts + np.bincount(labels, minlength=16),
    inputs=lambda random, n: {"labels": random.integers(0, 16, n), "counts": random.integers(0, 100, 16)},
    budget=Budget({"n": 2048}, reads="n", writes="n / 4", per_thread=32),
    advice="Count in a shared array first, and let one thread for each bin add it to counts.",
)

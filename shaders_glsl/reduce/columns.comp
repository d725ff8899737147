// y[part, column] = the sum, product or extreme of one part of the column x[:, column], which runs across memory.
//
// A workgroup is THREADS_X threads wide, each with a vec4 of columns, and THREADS_Y high: a thread takes every
// THREADS_Y-th row. Tall columns are cut into parts of `part_size` rows, and a second pass reduces those.
layout(local_size_x = THREADS) in;

constant uint size, columns, parts, part_size;
input VALUE x[size][columns];
output VALUE y[parts][columns];

#include "reduce/combine.glsl"

const uint THREADS_Y = THREADS / THREADS_X;
shared VALUE4 partial[THREADS];

void main() {
  uint column = 4 * (workgroup.x * THREADS_X + thread % THREADS_X), thread_y = thread / THREADS_X, part = workgroup.y;
  uint end = column < columns ? min(size, (part + 1) * part_size) : 0;
  VALUE4 total = IDENTITY4;
  for (uint first = part * part_size + thread_y; first < end; first += THREADS_Y * UNROLL) {
    [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {  // several loads in flight hide their latency
      uint row = first + THREADS_Y * ahead;
      total = combine(total, or_identity(load4_x(min(row, end - 1), column), bvec4(row < end)));
    }
  }
  [[unroll]] for (uint gap = THREADS_Y / 2; gap > 0; gap /= 2) {
    if (thread_y >= gap && thread_y < 2 * gap) partial[thread] = total;
    barrier();
    if (thread_y < gap) total = combine(total, partial[thread + gap * THREADS_X]);
  }
  if (thread_y == 0 && column < columns) store4_y(part, column, total);
}

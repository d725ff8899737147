// y[part, column] = the sum, maximum or minimum of one part of the column x[:, column], which runs across memory.
//
// A workgroup is ACROSS threads wide, each with four neighbouring columns, and its THREADS / ACROSS lines take turns
// at the rows. Tall columns are cut into parts of `span` rows, and a second pass reduces those.
layout(local_size_x = THREADS) in;

constant uint size, columns, parts, span;
input VALUE x[size][columns];
output VALUE y[parts][columns];

#include "reduce/combine.glsl"

const uint LINES = THREADS / ACROSS;
shared VALUE4 partial[THREADS];

void main() {
  uint column = 4 * (workgroup.x * ACROSS + thread % ACROSS), line = thread / ACROSS, part = workgroup.y;
  uint end = column < columns ? min(size, (part + 1) * span) : 0;
  VALUE4 total = IDENTITY4;
  for (uint first = part * span + line; first < end; first += LINES * UNROLL) {
    [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {  // several loads in flight hide their latency
      uint row = first + LINES * ahead;
      total = combine(total, mix(IDENTITY4, load4_x(min(row, end - 1), column), bvec4(row < end)));
    }
  }
  [[unroll]] for (uint gap = LINES / 2; gap > 0; gap /= 2) {
    if (line >= gap && line < 2 * gap) partial[thread] = total;
    barrier();
    if (line < gap) total = combine(total, partial[thread + gap * ACROSS]);
  }
  if (line == 0 && column < columns) store4_y(part, column, total);
}

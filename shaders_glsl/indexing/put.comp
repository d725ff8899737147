// y[line, row, :] = base[line, row, :] + the sum of every source[line, i, :] whose index is `row`: scatter_add, and the
// gradient of take.comp. With OVERWRITE the last such source replaces the base instead.
// Another OPERATION takes the place of the sum.
//
// Atomics would add in an order that varies. So the indices were sorted: order[starts[row]] up to
// order[starts[row + 1]] are a row's sources. THREADS_X threads share a row's columns, a vec4 each, and THREADS_Y sets of
// them share its sources. Where a row could have very many, `blocks` holds the sum of each `block` sorted sources.
layout(local_size_x = THREADS) in;

constant uint lines, count, rows, bounds, width, block, block_count;
input reused VALUE source[lines][count][width];
input VALUE base[lines][rows][width];
input reused int order[lines][count];
input reused int starts[lines][bounds];
input reused VALUE blocks[lines][block_count][width];
output VALUE y[lines][rows][width];

#include "reduce/combine.glsl"

shared VALUE4 partial[THREADS_Y > 1 ? THREADS : 1];

VALUE4 sum_sources(uint line, uint first, uint end, uint column) {
  VALUE4 total = IDENTITY4;
  for (; first < end; first += THREADS_Y * UNROLL) {
    [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {  // several loads in flight hide their latency
      uint i = first + ahead * THREADS_Y;
      total = combine(total, or_identity(load4_source(line, load_order(line, min(i, end - 1)), column), bvec4(i < end)));
    }
  }
  return total;
}

void main() {
  uint n = workgroup.x * (THREADS / (THREADS_X * THREADS_Y)) + thread / (THREADS_X * THREADS_Y);
  uint line = n / rows, row = n % rows;
  uint column = 4 * (workgroup.y * THREADS_X + thread % THREADS_X), thread_y = thread / THREADS_X % THREADS_Y;
  bool in_bounds = line < lines && column < width;
  uint first = in_bounds ? load_starts(line, row) : 0, end = in_bounds ? load_starts(line, row + 1) : 0;
  if (OVERWRITE != 0) {
    if (in_bounds) store4_y(line, row, column, first < end ? load4_source(line, load_order(line, end - 1), column)
                                                           : load4_base(line, row, column));
    return;
  }
  VALUE4 total = IDENTITY4;
  if (has_blocks && ceil_div(first, block) < end / block) {
    for (uint b = ceil_div(first, block) + thread_y; b < end / block; b += THREADS_Y)
      total = combine(total, load4_blocks(line, b, column));
    total = combine(total, sum_sources(line, end / block * block + thread_y, end, column));
    end = ceil_div(first, block) * block;
  }
  total = combine(total, sum_sources(line, first + thread_y, end, column));
  [[unroll]] for (uint gap = THREADS_Y / 2; gap > 0; gap /= 2) {
    if (thread_y >= gap && thread_y < 2 * gap) partial[thread] = total;
    barrier();
    if (thread_y < gap) total = combine(total, partial[thread + gap * THREADS_X]);
  }
  if (in_bounds && thread_y == 0)
    store4_y(line, row, column, has_base ? combine(load4_base(line, row, column), total) : total);
}

// y[line, row, :] = base[line, row, :] + the sum of every source[line, i, :] whose index is `row`: scatter_add, and the
// gradient of take.comp. With OVERWRITE the last such source replaces the base instead.
//
// Atomics would add in an order that varies. So the indices were sorted: order[starts[row]] up to
// order[starts[row + 1]] are a row's sources. ACROSS threads share a row's columns, four each, and TURNS sets of them
// take turns at its sources. Where one row could have very many, `blocks` holds the sum of each `block` sorted sources.
layout(local_size_x = THREADS) in;

constant uint lines, count, rows, bounds, width, block, block_count;
input reused VALUE source[lines][count][width];
input VALUE base[lines][rows][width];
input reused int order[lines][count];
input reused int starts[lines][bounds];
input reused VALUE blocks[lines][block_count][width];
output VALUE y[lines][rows][width];

#include "values.glsl"

shared VALUE4 partial[TURNS > 1 ? THREADS : 1];

VALUE4 sum_sources(uint line, uint first, uint end, uint column) {
  VALUE4 total = ZERO4;
  for (; first < end; first += TURNS * UNROLL) {
    [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {  // several loads in flight hide their latency
      uint i = first + ahead * TURNS;
      total = add4(total, mix(ZERO4, load4_source(line, load_order(line, min(i, end - 1)), column), bvec4(i < end)));
    }
  }
  return total;
}

void main() {
  uint n = workgroup.x * (THREADS / (ACROSS * TURNS)) + thread / (ACROSS * TURNS), line = n / rows, row = n % rows;
  uint column = 4 * (workgroup.y * ACROSS + thread % ACROSS), turn = thread / ACROSS % TURNS;
  bool exists = line < lines && column < width;
  uint first = exists ? load_starts(line, row) : 0, end = exists ? load_starts(line, row + 1) : 0;
  if (OVERWRITE != 0) {
    if (exists) store4_y(line, row, column, first < end ? load4_source(line, load_order(line, end - 1), column)
                                                        : load4_base(line, row, column));
    return;
  }
  VALUE4 total = ZERO4;
  if (has_blocks && ceil_div(first, block) < end / block) {
    for (uint b = ceil_div(first, block) + turn; b < end / block; b += TURNS)
      total = add4(total, load4_blocks(line, b, column));
    total = add4(total, sum_sources(line, end / block * block + turn, end, column));
    end = ceil_div(first, block) * block;
  }
  total = add4(total, sum_sources(line, first + turn, end, column));
  [[unroll]] for (uint gap = TURNS / 2; gap > 0; gap /= 2) {
    if (turn >= gap && turn < 2 * gap) partial[thread] = total;
    barrier();
    if (turn < gap) total = add4(total, partial[thread + gap * ACROSS]);
  }
  if (exists && turn == 0) store4_y(line, row, column, add4(load4_base(line, row, column), total));
}

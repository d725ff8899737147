// An inclusive prefix sum (scan): y[line, i] = x[line, 0] + ... + x[line, i], or likewise for another OPERATION.
//
// A line is cut into parts of `part_size`. A first pass gives each part's total, and a second starts each part from the
// running total of those before it. LANES threads of a subgroup scan a part together, a vec4 each at a time.
layout(local_size_x = THREADS) in;

constant uint lines, size, parts, part_size;
input VALUE x[lines][size];
input VALUE running[lines][parts];
output VALUE y[lines][size];
output VALUE totals[lines][parts];

#include "reduce/combine.glsl"

void main() {
  uint n = (workgroup.x * THREADS + thread) / LANES, lane = thread % LANES, line = n % lines, part = n / lines;
  if (part >= parts) return;
  VALUE carry = has_running && part > 0 ? load_running(line, part - 1) : IDENTITY;
  for (uint first = part * part_size; first < min(size, (part + 1) * part_size); first += 4 * LANES) {
    uint i = first + 4 * lane;
    VALUE4 v = i < size ? load4_x(line, i) : IDENTITY4;
    v.y = combine(v.y, v.x);
    v.z = combine(v.z, v.y);
    v.w = combine(v.w, v.z);
    VALUE before = IDENTITY, all = v.w;
#if SUBGROUP_SIZE
    // A butterfly: after the step for `gap`, `all` is the total of a lane's group of 2 * gap.
    [[unroll]] for (uint gap = 1; gap < LANES; gap *= 2) {
      VALUE other = subgroupShuffleXor(all, gap);
      if ((lane & gap) != 0) before = combine(before, other);
      all = combine(all, other);
    }
#endif
    VALUE start = combine(carry, before);
    if (i < size) store4_y(line, i, combine(v, FOUR(VALUE4, start)));
    carry = combine(carry, all);
  }
  if (lane == 0) store_totals(line, part, carry);
}

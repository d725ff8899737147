// y[line, i] = x[line, 0] + ... + x[line, i].
//
// A line is cut into parts of `span`. A first pass gives each part's total, and a second starts each part from the
// running total of those before it. LANES threads of a subgroup walk a part together, four elements each at a time.
layout(local_size_x = THREADS) in;

constant uint lines, size, parts, span;
input VALUE x[lines][size];
input VALUE running[lines][parts];
output VALUE y[lines][size];
output VALUE totals[lines][parts];

void main() {
  uint n = (workgroup.x * THREADS + thread) / LANES, lane = thread % LANES, line = n % lines, part = n / lines;
  if (part >= parts) return;
  VALUE carry = part > 0 ? load_running(line, part - 1) : VALUE(0);
  for (uint first = part * span; first < min(size, (part + 1) * span); first += 4 * LANES) {
    uint i = first + 4 * lane;
    VALUE4 v = i < size ? load4_x(line, i) : VALUE4(0);
    v.y += v.x;
    v.z += v.y;
    v.w += v.z;
    VALUE before = VALUE(0), all = v.w;
#if SUBGROUP_SIZE
    // A butterfly: after the step for `gap`, `all` is the total of a lane's group of 2 * gap.
    [[unroll]] for (uint gap = 1; gap < LANES; gap *= 2) {
      VALUE other = subgroupShuffleXor(all, gap);
      if ((lane & gap) != 0) before += other;
      all += other;
    }
#endif
    if (i < size) store4_y(line, i, v + (carry + before));
    carry += all;
  }
  if (lane == 0) store_totals(line, part, carry);
}

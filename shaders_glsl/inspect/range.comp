// The first pass of a tensor's statistics: its lowest and highest finite values, and how many are NaN, infinite or zero.
//
// One thread takes every (groups * THREADS)-th vec4. Results gather in shared memory, then in the record.
layout(local_size_x = THREADS) in;

constant uint count, groups;
input VALUE x[count];
inout raw int record[8];

#include "inspect/record.glsl"

shared int gathered[HEADER];

void main() {
  if (thread < HEADER) gathered[thread] = thread <= HIGHEST ? LEAST : 0;
  barrier();

  int not_lowest = LEAST, highest = LEAST;
  ivec4 counts = ivec4(0);
  for (uint first = 4 * (workgroup.x * THREADS + thread); first < count; first += 4 * THREADS * groups) {
    VALUE4 four = load4_x(first);
    [[unroll]] for (uint e = 0; e < 4; e++) {
      if (first + e >= count) continue;
#if IS_FLOAT
      uint bits = floatBitsToUint(four[e]);
      counts += ivec4(is_nan(four[e]), bits == 0x7F800000u, bits == 0xFF800000u, bits << 1 == 0);
      if (!is_finite(four[e])) continue;
#else
      counts.w += int(four[e] == 0);
#endif
      not_lowest = max(not_lowest, ~key_of(four[e]));
      highest = max(highest, key_of(four[e]));
    }
  }
  atomicMax(gathered[NOT_LOWEST], not_lowest);
  atomicMax(gathered[HIGHEST], highest);
  [[unroll]] for (uint kind = 0; kind < 4; kind++) {
    if (counts[kind] != 0) atomicAdd(gathered[NANS + kind], counts[kind]);
  }
  barrier();

  if (thread <= HIGHEST) atomicMax(data_record[thread], gathered[thread]);
  else if (thread <= ZEROS) atomicAdd(data_record[thread], gathered[thread]);
}

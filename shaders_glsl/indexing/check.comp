// Reports an index outside [0, bound) as a fault. With FROM_END, -bound to -1 count from the end, as in Python.
// One thread checks four indices.
layout(local_size_x = THREADS) in;

constant uint count, bound;
input int indices[count];
output int checked[count];

#include "fault.glsl"

void main() {
  uint i = 4 * (workgroup.x * THREADS + thread);
  if (i >= count) return;
  ivec4 index = load4_indices(i);
  [[unroll]] for (uint k = 0; k < 4; k++) {
    if (FROM_END != 0 && index[k] < 0 && index[k] >= -int(bound)) index[k] += int(bound);
    if (i + k < count && !check_index(index[k], bound)) index[k] = 0;
  }
  store4_checked(i, index);
}

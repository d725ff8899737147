// Reports an index outside [0, bound) as a fault. With FROM_END, -bound to -1 count from the end, as in Python.
// One thread checks one index.
layout(local_size_x = THREADS) in;

constant uint count, bound;
input int indices[count];
output int checked[count];

#include "fault.glsl"

void main() {
  uint i = workgroup.x * THREADS + thread;
  if (i >= count) return;
  int index = load_indices(i);
  if (FROM_END != 0 && index < 0 && index >= -int(bound)) index += int(bound);
  store_checked(i, check_index(index, bound) ? index : 0);
}

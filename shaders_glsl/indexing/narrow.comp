// y = x as 32-bit integers. A value that does not fit is a fault, with its two words as the details.
// One thread takes one value.
layout(local_size_x = THREADS) in;

constant uint count;
input int64 x[count];
output int y[count];

#include "fault.glsl"

void main() {
  uint i = workgroup.x * THREADS + thread;
  if (i >= count) return;
  int64 value = load_x(i);
  if (op_to_int64(op_to_int(value)) != value) report_fault(int(value.x), int(value.y));
  store_y(i, op_to_index(value));
}

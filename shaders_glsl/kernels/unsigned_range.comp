// A value of x outside 0 to `highest` is a fault, with its two words as the details.
// One thread takes one value.
layout(local_size_x = THREADS) in;

constant uint count, highest;
input int64 x[count];

#include "fault.glsl"

void main() {
  uint i = workgroup.x * THREADS + thread;
  if (i >= count) return;
  int64 words = load_x(i);
  if (words.y != 0 || words.x > highest) report_fault(int(words.x), int(words.y));
}

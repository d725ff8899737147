// Sets the fault word if the loss or a gradient is not finite, so that the optimiser, which runs next, changes nothing.
// It also marks the step's line of the log, which was written earlier so that the next batch can be fetched meanwhile.
//
// One thread takes every (groups * THREADS)-th vec4, and a healthy step writes nothing. A gradient whose square
// overflows counts as infinite, because it would ruin Adam's state. Float16 gradients are excused for as long as a
// smaller loss scale may cure them.
layout(local_size_x = THREADS) in;

constant uint count, groups, capacity;
constant int site;
constant float smallest_scale;
input float gradients[count];
input float scale;
input int used;
inout raw int lines[capacity][4];
inout raw int fault[4];

const uint OVERFLOWS = 0x5F800000u;  // the bits of 2^64; those of infinity and NaN are larger

void main() {
  uint line = uint(load_used()) - 1;
  int loss_bits = data_lines[address_lines(line, 0)];
  uvec4 largest = uvec4(0);
  if (!has_scale || load_scale() <= smallest_scale) {
    for (uint first = 4 * (workgroup.x * THREADS + thread); first < count; first += 4 * THREADS * groups) {
      largest = max(largest, floatBitsToUint(load4_gradients(first)) & 0x7FFFFFFFu);
    }
  }
  if (is_finite(intBitsToFloat(loss_bits)) && all(lessThan(largest, uvec4(OVERFLOWS)))) return;
  if (atomicCompSwap(data_fault[0], 0, site) == 0) data_fault[1] = loss_bits;
  atomicExchange(data_lines[address_lines(line, 3)], -1);
}

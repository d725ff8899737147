// Appends a line to the log that the host reads a few times a second:
//
//   lines[used++] = (the loss's bits, its weight's bits, right predictions, labels that count or -1 after a fault)
//
// The weight is what the loss is a mean over; a mean over nothing is logged as 0. There is one workgroup, and each
// thread compares every THREADS-th label. The sums are of integers, so the order of the atomics does not matter.
layout(local_size_x = THREADS) in;

constant uint capacity, count;
input float loss;
input float weight;
input int predicted[count];
input int labels[count];
input bool counts[count];
input int faults[4];
inout int used;
inout int lines[capacity][4];

shared int right, counted;

void main() {
  if (thread == 0) right = counted = 0;
  barrier();
  ivec2 own = ivec2(0);
  for (uint i = thread; i < count; i += THREADS) {
    if (load_counts(i)) own += ivec2(load_predicted(i) == load_labels(i), 1);
  }
  if (thread < count) {
    atomicAdd(right, own.x);
    atomicAdd(counted, own.y);
  }
  barrier();
  if (thread != 0) return;
  uint line = min(uint(load_used()), capacity - 1);
  float weight = load_weight();
  ivec2 bits = floatBitsToInt(vec2(weight == 0 ? 0 : load_loss(), weight));
  store4_lines(line, 0, ivec4(bits, right, load_faults(0) == 0 ? counted : -1));
  store_used(int(line) + 1);
}

// Appends a line to the log that the host reads a few times a second:
//
//   lines[used++] = (the loss's bits, right predictions, labels that count, whether a fault has halted training)
//
// There is one workgroup. Each thread compares a share of the labels; those that are no class, such as -100, do not
// count. The sums are of integers, so the order of the atomics does not matter.
layout(local_size_x = THREADS) in;

constant uint capacity, count, classes;
input float loss;
input int predicted[count];
input int labels[count];
input int faults[4];
inout int used;
inout int lines[capacity][4];

shared int right, counted;

void main() {
  if (thread == 0) right = counted = 0;
  barrier();
  ivec2 own = ivec2(0);
  for (uint i = thread; i < count; i += THREADS) {
    int label = load_labels(i);
    own += ivec2(load_predicted(i) == label, uint(label) < classes);
  }
  if (thread < count) {
    atomicAdd(right, own.x);
    atomicAdd(counted, own.y);
  }
  barrier();
  if (thread != 0) return;
  uint line = min(uint(load_used()), capacity - 1);
  store4_lines(line, 0, ivec4(floatBitsToInt(load_loss()), right, counted, load_faults(0)));
  store_used(int(line) + 1);
}

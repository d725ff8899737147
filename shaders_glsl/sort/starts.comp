// starts[line, value] = how many of the line's sorted keys are below `first + value`. One thread searches for one value.
layout(local_size_x = THREADS) in;

constant uint lines, size, values;
constant int first;
input reused int keys[lines][size];
output int starts[lines][values];

void main() {
  uint n = workgroup.x * THREADS + thread, line = n / values, below = 0;
  if (line >= lines) return;
  for (uint step = 1u << findMSB(size); step > 0; step /= 2)
    if (below + step <= size && load_keys(line, below + step - 1) < first + int(n % values)) below += step;
  store_starts(line, n % values, int(below));
}

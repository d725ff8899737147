// y[line, i, j] = the sum of windows[line, w, j, tap] over every w and tap with w * step + tap = i: the gradient of
// Tensor.unfold. One thread sums for one element.
layout(local_size_x = THREADS) in;

constant uint lines, count, inner, taps, size, step;
input reused float windows[lines][count][inner][taps];
output float y[lines][size][inner];

void main() {
  uint n = workgroup.x * THREADS + thread, line = n / inner / size, i = n / inner % size, j = n % inner;
  if (line >= lines) return;
  float total = 0;
  for (uint w = i < taps ? 0 : (i - taps) / step + 1; w < min(count, i / step + 1); w++)
    total += load_windows(line, w, j, i - w * step);
  store_y(line, i, j, total);
}

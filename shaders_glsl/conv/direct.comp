// output[filter, pixel] = weight[filter, line] . patches[line, pixel], where tiles would be mostly empty: a group has
// few filters (a depthwise convolution) or few lines (a network's first layer).
//
// One thread makes four neighbouring pixels for FILTERS filters. The cache does the sharing.
layout(local_size_x = THREADS) in;

constant uint batches, rows, columns;
input reused float a[batches][rows][channels * KERNEL_H * KERNEL_W];
output float c[batches][rows][columns];

#include "conv/patches.glsl"

void main() {
  uint pixel = 4 * (workgroup.x * THREADS + thread), first = workgroup.y * FILTERS, group = workgroup.z;
  if (pixel >= columns) return;
  vec4 sums[FILTERS];
  [[unroll]] for (uint f = 0; f < FILTERS; f++) sums[f] = vec4(0);
  for (uint channel = 0; channel < channels; channel++) {
#if KERNEL_H * KERNEL_W <= 49
    UNROLLED
#endif
    for (uint spot = 0; spot < SPOTS; spot++) {
      uint line = channel * SPOTS + spot;
      vec4 values = patches(group, line, pixel);
      [[unroll]] for (uint f = 0; f < FILTERS; f++) sums[f] += load_a(group, min(first + f, rows - 1), line) * values;
    }
  }
  [[unroll]] for (uint f = 0; f < FILTERS; f++)
    if (first + f < rows) store4_c(group, first + f, pixel, sums[f]);
}

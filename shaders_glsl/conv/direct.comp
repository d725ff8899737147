// output[filter, pixel] = weight[filter, line] . patches[line, pixel], where tiles would be mostly empty: a group has
// few filters (a depthwise convolution) or few lines (a network's first layer).
//
// One thread makes four neighbouring pixels for FILTERS filters, in `blocks` or in `pixels`. The cache does the sharing.
layout(local_size_x = THREADS) in;

#include "conv/patches.glsl"

constant uint batches, rows, columns;
input reused float a[batches][rows][channels * KERNEL_H * KERNEL_W];
output float blocks[batches][rows][images][block_rows][block_columns][4];
output float pixels[batches][rows][columns];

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
      vec4 values = patches(group, channel, spot, pixel);
      [[unroll]] for (uint f = 0; f < FILTERS; f++)
        sums[f] = fma(vec4(load_a(group, below(first + f, rows, FILTERS), channel * SPOTS + spot)), values, sums[f]);
    }
  }
  Block block = block_of(pixel / 4);
#if ROLLED
  [[dont_unroll]]
#else
  [[unroll]]
#endif
  for (uint f = 0; f < FILTERS; f++) {
    if (rows % FILTERS != 0 && first + f >= rows) return;
    if (BLOCKS != 0) store4_blocks(group, first + f, block.image, block.row, block.column, 0, sums[0]);
    else store4_pixels(group, first + f, pixel, sums[0]);
    [[unroll]] for (uint next = 1; next < FILTERS; next++) sums[next - 1] = sums[next];  // constant indices keep them in registers
  }
}

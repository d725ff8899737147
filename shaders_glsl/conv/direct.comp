// output[filter, pixel] = weight[filter, line] . patches[line, pixel], where tiles would be mostly empty: a group has
// few filters (a depthwise convolution) or few LINES (a network's first layer).
//
// One thread makes four neighbouring pixels, in `blocks` or in `pixels`, for FILTERS filters in each of its TURNS.
// Few lines are loaded once, before the first turn: the compiler sees that they do not change.
layout(local_size_x = THREADS) in;

#include "conv/patches.glsl"

constant uint batches, rows, columns;
input float a[batches][rows][LINES];
output float blocks[batches][rows][images][block_rows][block_columns][4];
output float pixels[batches][rows][columns];

const uint OWN = TURNS * FILTERS;  // the filters of a workgroup
shared float weights[TURNS][LINES][FILTERS];

void main() {
  uint pixel = 4 * (workgroup.x * THREADS + thread), first = workgroup.y * OWN, group = workgroup.z;
  [[dont_unroll]] for (uint n = thread; n < OWN * LINES; n += THREADS)
    weights[n / LINES / FILTERS][n % LINES][n / LINES % FILTERS] = load_a(group, below(first + n / LINES, rows, OWN), n % LINES);
  barrier();
  if (pixel >= columns) return;

  Block block = block_of(pixel / 4);
  [[dont_unroll]] for (uint turn = 0; turn < TURNS; turn++) {
    vec4 sums[FILTERS];
    [[unroll]] for (uint f = 0; f < FILTERS; f++) sums[f] = vec4(0);
#if LINES <= 32
    UNROLLED
#endif
    for (uint channel = 0; channel < LINES / SPOTS; channel++) {
#if KERNEL_H * KERNEL_W <= 49
      UNROLLED
#endif
      for (uint spot = 0; spot < SPOTS; spot++) {
        vec4 values = patches(group, channel, spot, pixel);
        [[unroll]] for (uint f = 0; f < FILTERS; f++) sums[f] = fma(vec4(weights[turn][channel * SPOTS + spot][f]), values, sums[f]);
      }
    }
    [[unroll]] for (uint f = 0; f < FILTERS; f++) {
      uint row = first + turn * FILTERS + f;
      if (rows % OWN != 0 && row >= rows) return;
      if (BLOCKS != 0) store4_blocks(group, row, block.image, block.row, block.column, 0, sums[f]);
      else store4_pixels(group, row, pixel, sums[f]);
    }
  }
}

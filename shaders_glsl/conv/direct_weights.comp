// weight_gradient[filter, line] = gradient[filter, pixel] . patches[line, pixel], for the thin shapes of direct.comp.
// The bias's gradient, the sum of gradient[filter, :], comes along. The gradient is in `blocks` or in `pixels`.
//
// The result is tiny and the sums are long, so the pixels are cut into `splits` that a reduction adds afterwards.
// A workgroup takes one split. Each thread keeps FILTERS x LINES sums over every THREADS-th group of four pixels.
layout(local_size_x = THREADS) in;

#include "conv/patches.glsl"

constant uint batches, rows, columns, depth, splits, span;
input float blocks[batches][rows][images][block_rows][block_columns][4];
input float pixels[batches][rows][depth];
output float c[splits][batches][rows][columns];
output float row_sums[splits][batches][rows];

const uint TOTALS = FILTERS * (LINES + 1), PITCH = THREADS / 4 + 1;
shared vec4 partial[TOTALS * PITCH];

vec4 gradients_of(uint row, uint pixel) {
  Block block = block_of(pixel / 4);
  if (BLOCKS != 0) return load4_blocks(workgroup.z, row, block.image, block.row, block.column, 0);
  return load4_pixels(workgroup.z, row, pixel);
}

// Where a part is one channel's window, the compiler knows each line's spot, and finds the loads that lines share.
vec4 line_of_patches(uint first, uint l, uint pixel) {
  if (LINES == SPOTS) return patches(workgroup.z, first / SPOTS, l, pixel);
  if (LINES == KERNEL_W) return patches(workgroup.z, first / SPOTS, first / KERNEL_W % KERNEL_H * KERNEL_W + l, pixel);
  return patches(workgroup.z, below(first + l, columns, LINES), pixel);
}

void main() {
  uint parts = ceil_div(columns, LINES), split = workgroup.y, group = workgroup.z;
  uint first = workgroup.x / parts * FILTERS, first_line = workgroup.x % parts * LINES;
  float sums[FILTERS][LINES + 1];
  [[unroll]] for (uint n = 0; n < TOTALS; n++) sums[n / (LINES + 1)][n % (LINES + 1)] = 0;

  uint end = min(depth, (split + 1) * span);
  [[dont_unroll]] for (uint pixel = split * span + 4 * thread; pixel < end; pixel += 4 * THREADS) {
    vec4 gradients[FILTERS];
    [[unroll]] for (uint f = 0; f < FILTERS; f++) gradients[f] = gradients_of(below(first + f, rows, FILTERS), pixel);
    [[unroll]] for (uint l = 0; l <= LINES; l++) {
      vec4 values = l < LINES ? line_of_patches(first_line, l, pixel) : vec4(1);
      [[unroll]] for (uint f = 0; f < FILTERS; f++)
        [[unroll]] for (uint e = 0; e < 4; e++) sums[f][l] = fma(gradients[f][e], values[e], sums[f][l]);
    }
  }

  [[unroll]] for (uint n = 0; n < TOTALS; n++) partial[n * PITCH + thread / 4][thread % 4] = sums[n / (LINES + 1)][n % (LINES + 1)];
  barrier();
  [[dont_unroll]] for (uint n = thread; n < TOTALS; n += THREADS) {
    vec4 four = vec4(0);
    [[dont_unroll]] for (uint i = n * PITCH; i < n * PITCH + THREADS / 4; i += 4)
      four += (partial[i] + partial[i + 1]) + (partial[i + 2] + partial[i + 3]);
    uint row = first + n / (LINES + 1), l = n % (LINES + 1);
    float total = (four.x + four.y) + (four.z + four.w);
    if (row < rows && l < LINES && first_line + l < columns) store_c(split, group, row, first_line + l, total);
    if (row < rows && l == LINES && first_line == 0) store_row_sums(split, group, row, total);
  }
}

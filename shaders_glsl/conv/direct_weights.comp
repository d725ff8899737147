// weight_gradient[filter, element] = gradient[filter, pixel] . im2col[element, pixel], for the thin shapes of direct.comp:
// M filters, N patch elements and K pixels. The bias's gradient, the sum of gradient[filter, :], comes along. The
// gradient is in `blocks` or in `pixels`.
//
// Split-K: the result is tiny and the sums are long, so a workgroup takes `k_per_split` pixels, and a reduction adds the
// splits afterwards. Each thread keeps a thread tile of THREAD_M x THREAD_N sums over every THREADS-th vec4 of pixels.
layout(local_size_x = THREADS) in;

#include "conv/im2col.glsl"

constant uint batches, M, N, K, split_k, k_per_split;
input float blocks[batches][M][images][block_rows][block_columns][4];
input float pixels[batches][M][K];
output float c[split_k][batches][M][N];
output float row_sums[split_k][batches][M];

const uint TOTALS = THREAD_M * (THREAD_N + 1), PITCH = THREADS / 4 + 1;
shared vec4 partial[TOTALS * PITCH];

vec4 gradients_of(uint row, uint pixel) {
  Block block = block_of(pixel / 4);
  if (BLOCKS != 0) return load4_blocks(workgroup.z, row, block.image, block.row, block.column, 0);
  return load4_pixels(workgroup.z, row, pixel);
}

// Where the thread tile is one channel's window, the compiler knows each tap, and finds the loads that taps share.
vec4 im2col_row(uint first, uint l, uint pixel) {
  if (THREAD_N == TAPS) return im2col(workgroup.z, first / TAPS, l, pixel);
  if (THREAD_N == KERNEL_W) return im2col(workgroup.z, first / TAPS, first / KERNEL_W % KERNEL_H * KERNEL_W + l, pixel);
  return im2col(workgroup.z, clamp_index(first + l, N, THREAD_N), pixel);
}

void main() {
  uint tiles_n = ceil_div(N, THREAD_N), split = workgroup.y, group = workgroup.z;
  uint first = workgroup.x / tiles_n * THREAD_M, first_element = workgroup.x % tiles_n * THREAD_N;
  float sums[THREAD_M][THREAD_N + 1];
  [[unroll]] for (uint n = 0; n < TOTALS; n++) sums[n / (THREAD_N + 1)][n % (THREAD_N + 1)] = 0;

  uint end = min(K, (split + 1) * k_per_split);
  [[dont_unroll]] for (uint pixel = split * k_per_split + 4 * thread; pixel < end; pixel += 4 * THREADS) {
    vec4 gradients[THREAD_M];
    [[unroll]] for (uint f = 0; f < THREAD_M; f++) gradients[f] = gradients_of(clamp_index(first + f, M, THREAD_M), pixel);
    [[unroll]] for (uint l = 0; l <= THREAD_N; l++) {
      vec4 values = l < THREAD_N ? im2col_row(first_element, l, pixel) : vec4(1);
      [[unroll]] for (uint f = 0; f < THREAD_M; f++)
        [[unroll]] for (uint e = 0; e < 4; e++) sums[f][l] = fma(gradients[f][e], values[e], sums[f][l]);
    }
  }

  [[unroll]] for (uint n = 0; n < TOTALS; n++)
    partial[n * PITCH + thread / 4][thread % 4] = sums[n / (THREAD_N + 1)][n % (THREAD_N + 1)];
  barrier();
  [[dont_unroll]] for (uint n = thread; n < TOTALS; n += THREADS) {
    vec4 four = vec4(0);
    [[dont_unroll]] for (uint i = n * PITCH; i < n * PITCH + THREADS / 4; i += 4)
      four += (partial[i] + partial[i + 1]) + (partial[i + 2] + partial[i + 3]);
    uint row = first + n / (THREAD_N + 1), l = n % (THREAD_N + 1);
    float total = (four.x + four.y) + (four.z + four.w);
    if (row < M && l < THREAD_N && first_element + l < N) store_c(split, group, row, first_element + l, total);
    if (row < M && l == THREAD_N && first_element == 0) store_row_sums(split, group, row, total);
  }
}

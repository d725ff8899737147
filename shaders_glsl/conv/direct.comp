// A direct convolution, output[filter, pixel] = weight[filter, element] . im2col[element, pixel], for M filters, N pixels
// and patches of K elements. It serves where tiles would be mostly empty: a depthwise convolution, or a first layer.
//
// One thread makes four neighbouring pixels, in `blocks` or in `pixels`, for THREAD_M filters in each of its ROUNDS.
// A small patch is loaded once, before the first round: the compiler sees that it does not change.
layout(local_size_x = THREADS) in;

#include "conv/im2col.glsl"

constant uint batches, M, N;
input float a[batches][M][K];
output float blocks[batches][M][images][block_rows][block_columns][4];
output float pixels[batches][M][N];

const uint TILE_M = ROUNDS * THREAD_M;  // the filters of a workgroup
shared float weights[ROUNDS][K][THREAD_M];

void main() {
  uint pixel = 4 * (workgroup.x * THREADS + thread), first = workgroup.y * TILE_M, group = workgroup.z;
  [[dont_unroll]] for (uint n = thread; n < TILE_M * K; n += THREADS)
    weights[n / K / THREAD_M][n % K][n / K % THREAD_M] =
        load_a(group, clamp_index(first + n / K, M, TILE_M), n % K);
  barrier();
  if (pixel >= N) return;

  Block block = block_of(pixel / 4);
  [[dont_unroll]] for (uint round = 0; round < ROUNDS; round++) {
    vec4 accumulators[THREAD_M];
    [[unroll]] for (uint f = 0; f < THREAD_M; f++) accumulators[f] = vec4(0);
#if K <= 32
    UNROLLED
#endif
    for (uint channel = 0; channel < K / TAPS; channel++) {
#if KERNEL_H * KERNEL_W <= 49
      UNROLLED
#endif
      for (uint tap = 0; tap < TAPS; tap++) {
        vec4 values = im2col(group, channel, tap, pixel);
        [[unroll]] for (uint f = 0; f < THREAD_M; f++)
          accumulators[f] = fma(vec4(weights[round][channel * TAPS + tap][f]), values, accumulators[f]);
      }
    }
    [[unroll]] for (uint f = 0; f < THREAD_M; f++) {
      uint row = first + round * THREAD_M + f;
      if (M % TILE_M != 0 && row >= M) return;
      if (BLOCKS != 0) store4_blocks(group, row, block.image, block.row, block.column, 0, accumulators[f]);
      else store4_pixels(group, row, pixel, accumulators[f]);
    }
  }
}

// y[pixel, channel] = sum over taps of weight[tap, channel] x[that tap of the pixel's window, channel]
//
// The input's gradient is the same sum over an x with UP - 1 zeros between its pixels. Taps that meet those are skipped.
layout(local_size_x = THREADS) in;

#include "conv/depthwise.glsl"
#include "columns.glsl"

input reused float weight[KERNEL_H][KERNEL_W][channels];
output float y[images][out_height][out_width][channels];
#pragma fusion sums_columns(result = y, parts = row_parts)

#ifdef COLUMN_SUMS
shared uvec4 tiles[3 * THREADS / SUBGROUP_SIZE * THREADS_X];
#endif
#include "column_sums.glsl"

// Whether a position among the pixels and the zeros is a pixel's, and which. GLSL's % needs positive numbers.
bool is_pixel(int position, int up) { return abs(position) % up == 0; }

void convolve(Run run, uint channel) {
  vec4 sums[RUN];
  [[unroll]] for (int e = 0; e < RUN; e++) sums[e] = vec4(0);
#if KERNEL_H * KERNEL_W <= 25
  UNROLLED
#endif
  for (int dy = 0; dy < KERNEL_H; dy++) {
    int down = TOP + int(run.y) * STRIDE_H + dy * DILATION_H;
    if (!is_pixel(down, UP_H)) continue;
#if KERNEL_W <= 16
    UNROLLED
#endif
    for (int dx = 0; dx < KERNEL_W; dx++) {
      vec4 tap = load4_weight(dy, dx, channel);
      [[unroll]] for (int e = 0; e < RUN; e++) {
        int across = LEFT + e * STRIDE_W + dx * DILATION_W;  // from the run's start, which is a pixel's
        if (!is_pixel(across, UP_W)) continue;
        sums[e] = fma(tap, padded(run.image, down / UP_H, run.x * STRIDE_W / UP_W + across / UP_W, channel), sums[e]);
      }
    }
  }
  [[unroll]] for (int e = 0; e < RUN; e++)
    if (out_width % RUN == 0 || run.x + e < out_width) store4_y(run.image, run.y, run.x + e, channel, sums[e]);
}

void main() {
  if (own_column() < channels)
    [[dont_unroll]] for (uint n = first_row(); n < end_row(); n += THREADS_Y) convolve(run_of(n), own_column());
#ifdef COLUMN_SUMS
  store_column_sums(workgroup.y, 4 * THREADS_X * workgroup.x, THREADS_X, 1, THREADS / SUBGROUP_SIZE);
#endif
}

// weight_gradient[tap, channel] = sum over pixels of g[pixel, channel] x[that tap of the pixel's window, channel]
//
// A workgroup sums TILE_H x TILE_W taps over one part of the runs, and a reduction adds the parts afterwards. The bias's
// gradient, the sum of g, comes along.
layout(local_size_x = THREADS) in;

#include "conv/depthwise.glsl"
#include "columns.glsl"

input float g[images][out_height][out_width][channels];
output float weights[parts][KERNEL_H][KERNEL_W][channels];
output float biases[parts][channels];

void main() {
  uint channel = column_of(channels), tiles_across = ceil_div(KERNEL_W, TILE_W);
  uvec2 first = uvec2(workgroup.z / tiles_across * TILE_H, workgroup.z % tiles_across * TILE_W);
  if (TILE_H * TILE_W == KERNEL_H * KERNEL_W) first = uvec2(0);
  vec4 sums[TILE_H * TILE_W], total = vec4(0);
  [[unroll]] for (uint t = 0; t < TILE_H * TILE_W; t++) sums[t] = vec4(0);

  [[dont_unroll]] for (uint n = first_row(); n < end_row(); n += THREADS_Y) {
    Run run = run_of(n);
    [[unroll]] for (uint e = 0; e < RUN; e++) {
      if (out_width % RUN != 0 && run.x + e >= out_width) break;
      vec4 gradient = load4_g(run.image, run.y, run.x + e, channel);
      total += gradient;
      [[unroll]] for (uint t = 0; t < TILE_H * TILE_W; t++) {
        uvec2 tap = first + uvec2(t / TILE_W, t % TILE_W);
        uint y = TOP + run.y * STRIDE_H + tap.x * DILATION_H, x = LEFT + (run.x + e) * STRIDE_W + tap.y * DILATION_W;
        sums[t] = fma(gradient, padded(run.image, y, x, channel), sums[t]);
      }
    }
  }

  [[unroll]] for (uint t = 0; t < TILE_H * TILE_W; t++) {
    uvec2 tap = first + uvec2(t / TILE_W, t % TILE_W);
    vec4 sum = column_sum(sums[t]);
    if (leads_column(channels) && tap.y < KERNEL_W) store4_weights(workgroup.y, tap.x, tap.y, channel, sum);
  }
  if (has_biases) total = column_sum(total);
  if (leads_column(channels) && workgroup.z == 0) store4_biases(workgroup.y, channel, total);
}

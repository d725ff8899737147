// The first pass of the gradient: the sums of g and of g (x - mean) for each channel, over one part of the rows.
layout(local_size_x = THREADS) in;

#include "norm/channels.glsl"

input float g[samples][rows][channels];
input reused float mean[samples][channels];
output float sums[samples][parts][channels];
output float moments[samples][parts][channels];
#pragma fusion column_pass(value = g, factor = x, centre = mean, firsts = sums, seconds = moments)

void main() {
  uint z = workgroup.z, channel = column_of(channels), end = end_row();
  vec4 centre = load4_mean(z, channel), sum = vec4(0), moment = vec4(0);
  for (uint first = first_row(); first < end; first += THREADS_Y * UNROLL) {
    [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {  // several loads in flight hide their latency
      uint row = first + THREADS_Y * ahead;
      vec4 gradient = mix(vec4(0), load4_g(z, min(row, end - 1), channel), bvec4(row < end));
      sum += gradient, moment += gradient * (load4_x(z, min(row, end - 1), channel) - centre);
    }
  }
  sum = column_sum(sum), moment = column_sum(moment);
  if (!leads_column(channels)) return;
  store4_sums(z, workgroup.y, channel, sum);
  store4_moments(z, workgroup.y, channel, moment);
}

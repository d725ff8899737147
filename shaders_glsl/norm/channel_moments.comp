// The first pass of batch or group norm: the moments of each channel, over one part of the rows.
layout(local_size_x = THREADS) in;

#include "norm/channels.glsl"
#include "norm/moments.glsl"

output float counts[parts];
output float means[samples][parts][channels];
output float squares[samples][parts][channels];

void main() {
  uint z = workgroup.z, channel = column_of(channels), end = end_row();
  // A thread sums the deviations from its first value, which lies near the mean.
  vec4 shift = load4_x(z, min(first_row(), end - 1), channel), sum = vec4(0), sum_of_squares = vec4(0);
  float count = 0;
  for (uint first = first_row(); first < end; first += THREADS_Y * UNROLL) {
    [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {  // several loads in flight hide their latency
      uint row = first + THREADS_Y * ahead;
      vec4 deviation = mix(vec4(0), load4_x(z, min(row, end - 1), channel) - shift, bvec4(row < end));
      count += float(row < end), sum += deviation, sum_of_squares += deviation * deviation;
    }
  }
  vec4 offset = sum / max(count, 1);
  Moments own = Moments(count, shift + offset, sum_of_squares - offset * sum);
  Moments part = column_moments(own, end - workgroup.y * part_rows);
  if (workgroup.x == 0 && z == 0 && thread == 0) store_counts(workgroup.y, part.count);
  if (!leads_column(channels)) return;
  store4_means(z, workgroup.y, channel, part.mean);
  store4_squares(z, workgroup.y, channel, part.squares);
}

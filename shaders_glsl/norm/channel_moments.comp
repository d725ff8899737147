// The first pass of batch or group norm: the moments of each channel, over one part of the rows.
layout(local_size_x = THREADS) in;

#include "norm/channels.glsl"

output float counts[parts];
output float means[samples][parts][channels];
output float squares[samples][parts][channels];
#pragma fusion column_pass(value = x, counts = counts, firsts = means, seconds = squares)

void main() {
  uint z = workgroup.z, channel = column_of(channels), end = end_row();
  Deviations own = Deviations(0, load4_x(z, min(first_row(), end - 1), channel), vec4(0), vec4(0));
  for (uint first = first_row(); first < end; first += THREADS_Y * UNROLL) {
    [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {  // several loads in flight hide their latency
      uint row = first + THREADS_Y * ahead;
      add_value(own, load4_x(z, min(row, end - 1), channel), row < end);
    }
  }
  Moments part = column_moments(moments_of(own), end - workgroup.y * part_rows);
  if (workgroup.x == 0 && z == 0 && thread == 0) store_counts(workgroup.y, part.count);
  if (!leads_column(channels)) return;
  store4_means(z, workgroup.y, channel, part.mean);
  store4_squares(z, workgroup.y, channel, part.squares);
}

// y = (x - mean) / sqrt(variance + eps) * weight + bias, with the statistics of `count` values: batch or group norm.
//
// Every workgroup merges the partial moments of channel_moments.comp for itself, which costs less than a dispatch for that.
layout(local_size_x = THREADS) in;

#include "norm/channels.glsl"

constant uint partials;
constant float count, eps;
input reused float counts[partials];
input reused float means[samples][partials][channels];
input reused float squares[samples][partials][channels];
input reused float weight[channels];
input reused float bias[channels];
output float y[samples][rows][channels];
output float mean[samples][channels];
output float variance[samples][channels];
#pragma fusion merges_parts(counts = counts, firsts = means, seconds = squares, parts = partials)

void main() {
  uint z = workgroup.z, channel = column_of(channels), end = end_row();
  vec4 scale = load4_weight(channel), shift = load4_bias(channel);
  Moments own = Moments(0, vec4(0), vec4(0));
  for (uint n = thread_y(); n < partials * GROUP; n += THREADS_Y) {
    uint i = n / GROUP;
    uvec4 at = members(channel, n % GROUP);
    if (GROUP == 1) own = merged(own, Moments(load_counts(i), load4_means(z, i, channel), load4_squares(z, i, channel)));
    else own = merged(own, Moments(load_counts(i), OF_MEMBERS(load_means, i, at), OF_MEMBERS(load_squares, i, at)));
  }
  Moments whole = column_moments(own, count);
  if (leads_column(channels) && workgroup.y == 0) {
    store4_mean(z, channel, whole.mean);
    store4_variance(z, channel, whole.squares / count);
  }
  if (own_column() >= channels) return;

  scale *= inversesqrt(whole.squares / count + eps);
  for (uint first = first_row(); first < end; first += THREADS_Y * UNROLL) {
    vec4 values[UNROLL];
    [[unroll]] for (uint i = 0; i < UNROLL; i++) values[i] = load4_x(z, min(first + THREADS_Y * i, end - 1), channel);
    [[unroll]] for (uint i = 0; i < UNROLL; i++)
      if (is_in_part(first + THREADS_Y * i))
        store4_y(z, first + THREADS_Y * i, channel, (values[i] - whole.mean) * scale + shift);
  }
}

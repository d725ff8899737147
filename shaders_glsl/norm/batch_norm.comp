// y[row, channel] = (x - mean) / sqrt(variance + eps) * weight + bias, with each channel's statistics over all rows.
//
// Every workgroup merges the partial moments of batch_moments.comp for itself, which costs less than a dispatch for that.
layout(local_size_x = THREADS) in;

#include "columns.glsl"
#include "norm/moments.glsl"

constant uint channels, partials;
constant float count, eps;
input float x[rows][channels];
input reused float counts[partials];
input reused float means[partials][channels];
input reused float squares[partials][channels];
input reused float weight[channels];
input reused float bias[channels];
output float y[rows][channels];
output float mean[channels];
output float variance[channels];

void main() {
  uint channel = column_of(channels), end = end_row();
  vec4 scale = load4_weight(channel), shift = load4_bias(channel);
  Moments own = Moments(0, vec4(0), vec4(0));
  for (uint i = thread_y(); i < partials; i += THREADS_Y)
    own = merged(own, Moments(load_counts(i), load4_means(i, channel), load4_squares(i, channel)));
  Moments batch = column_moments(own, count);
  if (leads_column(channels) && workgroup.y == 0) {
    store4_mean(channel, batch.mean);
    store4_variance(channel, batch.squares / count);
  }
  if (own_column() >= channels) return;

  scale *= inversesqrt(batch.squares / count + eps);
  for (uint first = first_row(); first < end; first += THREADS_Y * UNROLL) {
    vec4 values[UNROLL];
    [[unroll]] for (uint i = 0; i < UNROLL; i++) values[i] = load4_x(min(first + THREADS_Y * i, end - 1), channel);
    [[unroll]] for (uint i = 0; i < UNROLL; i++)
      if (is_in_part(first + THREADS_Y * i)) store4_y(first + THREADS_Y * i, channel, (values[i] - batch.mean) * scale + shift);
  }
}

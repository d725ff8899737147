// The gradients of batch norm in training. With n = (x - mean) rstd, and sums over a channel's `count` rows:
//
//   dbias = sum g        dweight = sum g n        dx = weight rstd (g - dbias / count - n dweight / count)
//
// Every workgroup adds the partial sums of batch_norm_sums.comp for itself, which costs less than a dispatch for that.
layout(local_size_x = THREADS) in;

#include "columns.glsl"

constant uint channels, partials;
constant float count, eps;
input float g[rows][channels];
input float x[rows][channels];
input reused float sums[partials][channels];
input reused float moments[partials][channels];
input reused float mean[channels];
input reused float variance[channels];
input reused float weight[channels];
output float dx[rows][channels];
output float dweight[channels];
output float dbias[channels];

void main() {
  uint channel = column_of(channels), end = end_row();
  vec4 centre = load4_mean(channel), rstd = inversesqrt(load4_variance(channel) + eps), scale = load4_weight(channel) * rstd;
  vec4 sum = vec4(0), moment = vec4(0);
  for (uint i = thread_y(); i < partials; i += THREADS_Y) sum += load4_sums(i, channel), moment += load4_moments(i, channel);
  sum = column_sum(sum), moment = column_sum(moment) * rstd;
  if (leads_column(channels) && workgroup.y == 0) {
    store4_dbias(channel, sum);
    store4_dweight(channel, moment);
  }
  if (!has_dx || own_column() >= channels) return;

  // What reaches x through the batch's mean and variance is a straight line in x.
  vec4 intercept = sum / count, slope = moment * rstd / count;
  for (uint first = first_row(); first < end; first += THREADS_Y * UNROLL) {
    vec4 results[UNROLL];
    [[unroll]] for (uint i = 0; i < UNROLL; i++) {
      uint row = min(first + THREADS_Y * i, end - 1);
      results[i] = scale * (load4_g(row, channel) - (intercept + slope * (load4_x(row, channel) - centre)));
    }
    [[unroll]] for (uint i = 0; i < UNROLL; i++)
      if (is_in_part(first + THREADS_Y * i)) store4_dx(first + THREADS_Y * i, channel, results[i]);
  }
}

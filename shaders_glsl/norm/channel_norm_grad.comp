// The gradients of channel_norm.comp. With n = (x - mean) rstd, sums over a channel's rows, and means over its group:
//
//   dbias = sum g        dweight = sum g n        dx = rstd (weight g - mean(weight g) - n mean(weight g n))
//
// Every workgroup adds the partial sums of channel_sums.comp for itself, which costs less than a dispatch for that.
layout(local_size_x = THREADS) in;

#include "norm/channels.glsl"

constant uint partials;
constant float count, eps;
input float g[samples][rows][channels];
input reused float sums[samples][partials][channels];
input reused float moments[samples][partials][channels];
input reused float mean[samples][channels];
input reused float variance[samples][channels];
input reused float weight[channels];
output float dx[samples][rows][channels];
output float dweight[samples][channels];
output float dbias[samples][channels];
#pragma fusion merges_parts(firsts = sums, seconds = moments, parts = partials)

void main() {
  uint z = workgroup.z, channel = column_of(channels), end = end_row();
  vec4 centre = load4_mean(z, channel), rstd = inversesqrt(load4_variance(z, channel) + eps), scale = load4_weight(channel);
  vec4 sum = vec4(0), moment = vec4(0);
  for (uint i = thread_y(); i < partials; i += THREADS_Y)
    sum += load4_sums(z, i, channel), moment += load4_moments(z, i, channel);
  sum = column_sum(sum), moment = column_sum(moment);
  if (leads_column(channels) && workgroup.y == 0) {
    store4_dbias(z, channel, sum);
    store4_dweight(z, channel, moment * rstd);
  }
  if (!has_dx) return;

#if GROUP == 1
  sum *= scale, moment *= scale;
#else
  sum = moment = vec4(0);
  for (uint n = thread_y(); n < partials * GROUP; n += THREADS_Y) {
    uvec4 at = members(channel, n % GROUP);
    vec4 weights = EACH1(vec4, load_weight, at);
    sum += weights * OF_MEMBERS(load_sums, n / GROUP, at), moment += weights * OF_MEMBERS(load_moments, n / GROUP, at);
  }
  sum = column_sum(sum), moment = column_sum(moment);
#endif
  if (own_column() >= channels) return;

  // What reaches x through the mean and the variance is a straight line in x.
  vec4 intercept = sum / count, slope = moment * rstd * rstd / count;
  for (uint first = first_row(); first < end; first += THREADS_Y * UNROLL) {
    vec4 results[UNROLL];
    [[unroll]] for (uint i = 0; i < UNROLL; i++) {
      uint row = min(first + THREADS_Y * i, end - 1);
      results[i] = rstd * (scale * load4_g(z, row, channel) - (intercept + slope * (load4_x(z, row, channel) - centre)));
    }
    [[unroll]] for (uint i = 0; i < UNROLL; i++)
      if (is_in_part(first + THREADS_Y * i)) store4_dx(z, first + THREADS_Y * i, channel, results[i]);
  }
}

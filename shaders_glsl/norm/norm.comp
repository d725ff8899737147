// Layer norm (CENTRED) and RMS norm along each row, of x or of x + residual:
//
//   y = (x - mean) * rstd * weight + bias        rstd = 1 / sqrt(mean of (x - mean)^2 + eps)
//
// RMS norm takes the mean to be zero. The variance is summed around the mean, in a pass of its own, so that values
// near 10,000 with a spread of 1 lose nothing. TEAM threads share a row.
layout(local_size_x = THREADS) in;

constant uint rows, size;
constant float eps;
input float x[rows][size];
input float residual[rows][size];
input reused float weight[size];
input reused float bias[size];
output float y[rows][size];
output float total[rows][size];  // x + residual
output float means[rows];        // these two are for the gradient
output float rstds[rows];
groups ceil_div(rows * TEAM, THREADS);
#pragma fusion norm(result = y, input = x, residual = residual, weight = weight, eps = eps, centred = CENTRED)

#include "row.glsl"

#define X(i) (has_residual ? VECTOR(x, row, i) + VECTOR(residual, row, i) : VECTOR(x, row, i))

void main() {
  uint row = clamped_row();
  CACHE_ROW(x, row)
  CACHE_ROW(residual, row)
  float mean = 0;
  if (CENTRED != 0) {
    FOR_EACH_VECTOR(i) mean += sum4(X(i));
    mean = team_sum(mean) / size;
  }
  vec2 sums = vec2(0);  // of the squares, and of the deviations, which measure the rounding error of the mean
  FOR_EACH_VECTOR(i) {
    vec4 deviation = padded(X(i) - mean, i, 0);
    sums += vec2(dot(deviation, deviation), sum4(deviation));
  }
  sums = (CENTRED != 0 ? team_sum2(sums) : vec2(team_sum(sums.x), 0)) / size;
  float rstd = inversesqrt(abs(sums.x - sums.y * sums.y) + eps);
  if (team_row() >= rows) return;
  if (team_lane() == 0) {
    store_means(row, mean + sums.y);
    store_rstds(row, rstd);
  }
  FOR_EACH_VECTOR(i) {
    precise vec4 deviation = X(i) - mean - sums.y;
    store4_total(row, column_of(i), X(i));
    store4_y(row, column_of(i), deviation * rstd * load4_weight(column_of(i)) + load4_bias(column_of(i)));
  }
}

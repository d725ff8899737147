// Layer norm (CENTRED) and RMS norm along each row, of x or of x + residual:
//
//   y = (x - mean) * rstd * weight + bias        rstd = 1 / sqrt(mean of (x - mean)^2 + eps)
//
// RMS norm takes the mean to be zero. The variance is summed around the mean, in a pass of its own, so that values
// near 10,000 with a spread of 1 lose nothing. A team of threads shares a row.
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

#include "row.glsl"

#define VALUE (has_residual ? QUAD(x) + QUAD(residual) : QUAD(x))

void main() {
  KEEP_ROW(x)
  KEEP_ROW(residual)
  float mean = 0;
  if (CENTRED != 0) {
    FOR_EACH_QUAD mean += sum4(VALUE);
    mean = team_sum(mean) / size;
  }
  vec2 sums = vec2(0);  // of the squares, and of the deviations, which measure the rounding error of the mean
  FOR_EACH_QUAD {
    vec4 deviation = PADDED(VALUE - mean, 0);
    sums += vec2(dot(deviation, deviation), sum4(deviation));
  }
  sums = (CENTRED != 0 ? team_sum2(sums) : vec2(team_sum(sums.x), 0)) / size;
  float rstd = inversesqrt(abs(sums.x - sums.y * sums.y) + eps);
  if (team >= rows) return;
  if (member == 0) {
    store_means(row, mean + sums.y);
    store_rstds(row, rstd);
  }
  FOR_EACH_QUAD {
    precise vec4 deviation = VALUE - mean - sums.y;
    store4_total(row, column, VALUE);
    store4_y(row, column, deviation * rstd * load4_weight(column) + load4_bias(column));
  }
}

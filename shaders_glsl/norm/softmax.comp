// y = softmax(x * scale) along each row, or with LOGARITHM its logarithm:
//
//   z = (x - max x) * scale        y = exp(z) / sum exp(z)        log y = z - log sum exp(z)
//
// Safe softmax in three passes: taking off the maximum keeps exp from overflowing. TEAM threads share a row.
layout(local_size_x = THREADS) in;

constant uint rows, size;
constant float scale;
input float x[rows][size];
output float y[rows][size];

#include "row.glsl"

void main() {
  uint row = clamped_row();
  CACHE_ROW(x, row)
  float row_max = -INFINITY, row_sum = 0;
  FOR_EACH_VECTOR(i) row_max = max(row_max, max4(padded(VECTOR(x, row, i), i, -INFINITY)));
  row_max = team_max(row_max);
  FOR_EACH_VECTOR(i) row_sum += sum4(padded(exp((VECTOR(x, row, i) - row_max) * scale), i, 0));
  row_sum = team_sum(row_sum);
  if (team_row() >= rows) return;
  FOR_EACH_VECTOR(i) {
    precise vec4 z = (VECTOR(x, row, i) - row_max) * scale;
    store4_y(row, column_of(i), LOGARITHM != 0 ? z - log(row_sum) : exp(z) * (1 / row_sum));
  }
}

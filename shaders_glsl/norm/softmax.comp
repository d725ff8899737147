// y = softmax(x * scale) along each row, or with LOGARITHM its logarithm:
//
//   z = (x - max x) * scale        y = exp(z) / sum exp(z)        log y = z - log sum exp(z)
//
// Taking off the maximum first keeps exp from overflowing. A team of threads shares a row.
layout(local_size_x = THREADS) in;

constant uint rows, size;
constant float scale;
input float x[rows][size];
output float y[rows][size];

#include "row.glsl"

void main() {
  KEEP_ROW(x)
  float top = -INFINITY, total = 0;
  FOR_EACH_QUAD top = max(top, max4(PADDED(QUAD(x), -INFINITY)));
  top = team_max(top);
  FOR_EACH_QUAD total += sum4(PADDED(exp((QUAD(x) - top) * scale), 0));
  total = team_sum(total);
  if (team >= rows) return;
  FOR_EACH_QUAD {
    precise vec4 z = (QUAD(x) - top) * scale;
    store4_y(row, column, LOGARITHM != 0 ? z - log(total) : exp(z) * (1 / total));
  }
}

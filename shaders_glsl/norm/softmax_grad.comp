// The gradient of softmax.comp, from its result y and that result's gradient g:
//
//   dx = scale y (g - sum g y)        or with LOGARITHM        dx = scale (g - exp(y) sum g)
//
// TEAM threads share a row.
layout(local_size_x = THREADS) in;

constant uint rows, size;
constant float scale;
input float g[rows][size];
input float y[rows][size];
output float dx[rows][size];

#include "row.glsl"

#define G(i) VECTOR(g, row, i)
#define Y(i) VECTOR(y, row, i)

void main() {
  uint row = clamped_row();
  CACHE_ROW(g, row)
  CACHE_ROW(y, row)
  float total = 0;
  FOR_EACH_VECTOR(i) total += LOGARITHM != 0 ? sum4(G(i)) : dot(G(i), Y(i));
  total = team_sum(total);
  if (team_row() >= rows) return;
  FOR_EACH_VECTOR(i)
    store4_dx(row, column_of(i), scale * (LOGARITHM != 0 ? G(i) - exp(Y(i)) * total : Y(i) * (G(i) - total)));
}

// The gradient of softmax.comp, from its result y and that result's gradient g:
//
//   dx = scale y (g - sum g y)        or with LOGARITHM        dx = scale (g - exp(y) sum g)
//
// A team of threads shares a row.
layout(local_size_x = THREADS) in;

constant uint rows, size;
constant float scale;
input float g[rows][size];
input float y[rows][size];
output float dx[rows][size];

#include "row.glsl"

void main() {
  KEEP_ROW(g)
  KEEP_ROW(y)
  float total = 0;
  FOR_EACH_QUAD total += LOGARITHM != 0 ? sum4(QUAD(g)) : dot(QUAD(g), QUAD(y));
  total = team_sum(total);
  if (team >= rows) return;
  FOR_EACH_QUAD store4_dx(row, column, scale * (LOGARITHM != 0 ? QUAD(g) - exp(QUAD(y)) * total : QUAD(y) * (QUAD(g) - total)));
}

// The gradient of norm.comp with respect to x. With n = (x - mean) * rstd and h = g * weight:
//
//   dx = rstd (h - mean of h - n * mean of (h n))
//
// RMS norm has no "mean of h". A team of threads shares a row.
layout(local_size_x = THREADS) in;

constant uint rows, size;
input float g[rows][size];
input float x[rows][size];
input reused float weight[size];
input float means[rows];
input float rstds[rows];
output float dx[rows][size];

#include "row.glsl"

#define H (QUAD(g) * load4_weight(column))
#define N ((QUAD(x) - mean) * rstd)

void main() {
  KEEP_ROW(g)
  KEEP_ROW(x)
  float mean = load_means(row), rstd = load_rstds(row);
  vec2 sums = vec2(0);
  FOR_EACH_QUAD sums += vec2(dot(H, N), sum4(H));
  sums = (CENTRED != 0 ? team_sum2(sums) : vec2(team_sum(sums.x), 0)) / size;
  if (team >= rows) return;
  FOR_EACH_QUAD store4_dx(row, column, rstd * (H - sums.y - N * sums.x));
}

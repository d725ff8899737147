// The gradients of norm.comp. With n = (x - mean) * rstd and h = g * weight:
//
//   dx = rstd (h - mean of h - n * mean of (h n))        dweight = sum over rows of g n        dbias = sum of g
//
// RMS norm has no "mean of h". TEAM threads share a row, and take ROWS_PER_TEAM rows one after another. Given the
// `partial_` outputs, they also sum dweight and dbias over those rows, so that the rows are read only once.
layout(local_size_x = THREADS) in;

constant uint rows, size, partials;
input float g[rows][size];
input float x[rows][size];
input reused float weight[size];
input float means[rows];
input float rstds[rows];
output float dx[rows][size];
output float partial_dweight[partials][size];
output float partial_dbias[partials][size];

#include "row.glsl"

#define H(i) (VECTOR(g, row, i) * load4_weight(column_of(i)))
#define N(i) ((VECTOR(x, row, i) - mean) * rstd)

void main() {
  vec4 dweight[max(CACHED, 1)], dbias[max(CACHED, 1)];
  [[unroll]] for (uint i = 0; i < CACHED; i++) dweight[i] = dbias[i] = vec4(0);
  [[dont_unroll]] for (uint r = 0; r < ROWS_PER_TEAM; r++) {
    uint wanted = team_row() * ROWS_PER_TEAM + r, row = min(wanted, rows - 1);  // all must reach the barriers
    CACHE_ROW(g, row)
    CACHE_ROW(x, row)
    float mean = load_means(row), rstd = load_rstds(row);
    vec2 sums = vec2(0);
    FOR_EACH_VECTOR(i) sums += vec2(dot(H(i), N(i)), sum4(H(i)));
    sums = (CENTRED != 0 ? team_sum2(sums) : vec2(team_sum(sums.x), 0)) / size;
    if (wanted < rows) FOR_EACH_VECTOR(i) {
      store4_dx(row, column_of(i), rstd * (H(i) - sums.y - N(i) * sums.x));
      if (has_partial_dweight) dweight[i] += VECTOR(g, row, i) * N(i);
      if (has_partial_dbias) dbias[i] += VECTOR(g, row, i);
    }
  }
  if (CACHED > 0 && team_row() < partials) FOR_EACH_VECTOR(i) {
    store4_partial_dweight(team_row(), column_of(i), dweight[i]);
    store4_partial_dbias(team_row(), column_of(i), dbias[i]);
  }
}

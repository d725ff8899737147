// The gradients of norm.comp. With n = (x - mean) * rstd and h = g * weight:
//
//   dx = rstd (h - mean of h - n * mean of (h n))        dweight = sum over rows of g n        dbias = sum of g
//
// RMS norm has no "mean of h". TEAM threads share a row, and take ROWS_PER_TEAM rows one after another. Given the
// `partial_` outputs, a workgroup also sums dweight and dbias over all its rows, so that those are read only once.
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

// Each team's sums, as a row of vec4s.
const uint TEAMS = THREADS / TEAM, ROW_VECTORS = CACHED * TEAM;
shared vec4 team_sums[has_partial_dweight || has_partial_dbias ? TEAMS * ROW_VECTORS : 1];

// Every thread of the workgroup must call it.
void share(vec4 sums[max(CACHED, 1)]) {
  barrier();
  [[unroll]] for (uint i = 0; i < CACHED; i++) team_sums[thread / TEAM * ROW_VECTORS + column_of(i) / 4] = sums[i];
  barrier();
}

vec4 sum_over_teams(uint column) {
  vec4 sum = vec4(0);
  for (uint team = 0; team < TEAMS; team++) sum += team_sums[team * ROW_VECTORS + column / 4];
  return sum;
}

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
  if (has_partial_dweight) {
    share(dweight);
    for (uint c = 4 * thread; c < size; c += 4 * THREADS) store4_partial_dweight(workgroup.x, c, sum_over_teams(c));
  }
  if (has_partial_dbias) {
    share(dbias);
    for (uint c = 4 * thread; c < size; c += 4 * THREADS) store4_partial_dbias(workgroup.x, c, sum_over_teams(c));
  }
}

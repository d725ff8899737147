// The gradients of norm.comp. With n = (x - mean) * rstd and h = g * weight:
//
//   dx = rstd (h - mean of h - n * mean of (h n))        dweight = sum over rows of g n        dbias = sum of g
//
// RMS norm has no "mean of h". A team of threads shares a row, and takes TURNS rows one after another. If there are
// `shares`, it adds up its rows' part of dweight and dbias on the way, so that the rows are read only once.
layout(local_size_x = THREADS) in;

constant uint rows, size, teams;
input float g[rows][size];
input float x[rows][size];
input reused float weight[size];
input float means[rows];
input float rstds[rows];
output float dx[rows][size];
output float weight_shares[teams][size];
output float bias_shares[teams][size];

#include "row.glsl"
#undef row

#define H (QUAD(g) * load4_weight(column))
#define N ((QUAD(x) - mean) * rstd)

void main() {
  vec4 weight_share[max(KEPT, 1)], bias_share[max(KEPT, 1)];
  [[unroll]] for (uint quad = 0; quad < KEPT; quad++) weight_share[quad] = bias_share[quad] = vec4(0);
  [[dont_unroll]] for (uint turn = 0; turn < TURNS; turn++) {
    uint wanted = team * TURNS + turn, row = min(wanted, rows - 1);  // all must reach the barriers
    KEEP_ROW(g)
    KEEP_ROW(x)
    float mean = load_means(row), rstd = load_rstds(row);
    vec2 sums = vec2(0);
    FOR_EACH_QUAD sums += vec2(dot(H, N), sum4(H));
    sums = (CENTRED != 0 ? team_sum2(sums) : vec2(team_sum(sums.x), 0)) / size;
    if (wanted < rows) FOR_EACH_QUAD {
      store4_dx(row, column, rstd * (H - sums.y - N * sums.x));
      if (has_weight_shares) weight_share[quad] += QUAD(g) * N;
      if (has_bias_shares) bias_share[quad] += QUAD(g);
    }
  }
  if (KEPT > 0 && team < teams) FOR_EACH_QUAD {
    store4_weight_shares(team, column, weight_share[quad]);
    store4_bias_shares(team, column, bias_share[quad]);
  }
}

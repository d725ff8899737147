// GEMV: c = a b where a has only a few rows, M, and b's columns lie along memory: a linear layer on one token.
//
// Each element of b is used once, so tiles gain nothing and the speed is that of reading b. TEAM threads stream
// COLUMNS columns of b, one or four, and take their dot products with every row of a. Four share the work of loading a.
//
// With `norm_weight`, fusion has folded an RMS norm of a's rows in. Its factor is the same along a row, so the squares
// are summed beside the products, and the factor is applied last.
layout(local_size_x = THREADS) in;

constant uint batches, N, K;
input reused float a[batches][M][K];
input float b[batches][N][K];
input reused float norm_weight[K];
input reused float norm_eps;
output float c[batches][M][N];
groups ceil_div(ceil_div(N, COLUMNS) * TEAM, THREADS), batches;
flops 2 * batches * M * N * K;
#pragma fusion takes_rms_norm(input = a, weight = norm_weight, eps = norm_eps, enabled = TAKES_NORM)

#include "team.glsl"

TEAM_REDUCTION(vec4, team_sum4, PLUS)

void main() {
  uint batch = workgroup.y, n = team_row() * COLUMNS, lane = team_lane(), end = n < N ? K : 0;
  vec4 sums[M];  // one for each column
  float squares[M];
  [[unroll]] for (uint m = 0; m < M; m++) sums[m] = vec4(0), squares[m] = 0;
  for (uint first = 4 * lane; first < end; first += 4 * TEAM * UNROLL) {
    [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {  // several loads in flight hide their latency
      uint wanted = first + 4 * TEAM * ahead, k = wanted < end ? wanted : first;
      vec4 weights[COLUMNS], scales = has_norm_weight ? load4_norm_weight(k) : vec4(1);
      [[unroll]] for (uint j = 0; j < COLUMNS; j++) weights[j] = load4_b(batch, min(n + j, N - 1), k);
      [[unroll]] for (uint m = 0; m < M; m++) {
        vec4 values = load4_a(batch, m, k), products = vec4(0);
        [[unroll]] for (uint j = 0; j < COLUMNS; j++) products[j] = dot(values * scales, weights[j]);
        sums[m] += wanted < end ? products : vec4(0);
        squares[m] += wanted < end ? dot(values, values) : 0;
      }
    }
  }
  [[unroll]] for (uint m = 0; m < M; m++) {
    vec4 total = vec4(0);
    if (COLUMNS > 1) total = team_sum4(sums[m]), squares[m] = has_norm_weight ? team_sum(squares[m]) : 0;
    else if (has_norm_weight) total.xy = team_sum2(vec2(sums[m].x, squares[m])), squares[m] = total.y;
    else total.x = team_sum(sums[m].x);
    if (has_norm_weight) total *= inversesqrt(squares[m] / K + load_norm_eps());
    if (lane == 0) [[unroll]] for (uint j = 0; j < COLUMNS; j++) if (n + j < N) store_c(batch, m, n + j, total[j]);
  }
}

// GEMV: c = a b where a has only a few rows, M, and b's columns lie along memory: a linear layer on one token.
//
// Each element of b is used once, so tiles gain nothing and the speed is that of reading b. TEAM threads stream one
// column of b and take its dot product with every row of a.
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
groups ceil_div(N * TEAM, THREADS), batches;
flops 2 * batches * M * N * K;
#pragma fusion takes_rms_norm(input = a, weight = norm_weight, eps = norm_eps, enabled = TAKES_NORM)

#include "team.glsl"

void main() {
  uint batch = workgroup.y, n = team_row(), lane = team_lane(), end = n < N ? K : 0;
  vec2 sums[M];  // of the products, and of a's squares
  [[unroll]] for (uint m = 0; m < M; m++) sums[m] = vec2(0);
  for (uint first = 4 * lane; first < end; first += 4 * TEAM * UNROLL) {
    [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {  // several loads in flight hide their latency
      uint wanted = first + 4 * TEAM * ahead, k = wanted < end ? wanted : first;
      vec4 weights = load4_b(batch, n, k), scales = has_norm_weight ? load4_norm_weight(k) : vec4(1);
      [[unroll]] for (uint m = 0; m < M; m++) {
        vec4 values = load4_a(batch, m, k);
        vec2 products = vec2(dot(values * scales, weights), dot(values, values));
        sums[m] += wanted < end ? products : vec2(0);
      }
    }
  }
  [[unroll]] for (uint m = 0; m < M; m++) {
    vec2 total = has_norm_weight ? team_sum2(sums[m]) : vec2(team_sum(sums[m].x), 0);
    if (has_norm_weight) total.x *= inversesqrt(total.y / K + load_norm_eps());
    if (lane == 0 && n < N) store_c(batch, m, n, total.x);
  }
}

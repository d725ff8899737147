// c = a b where a has only a few ROWS and b's columns lie along memory: a linear layer on one token.
//
// Each element of b is used once, so tiles gain nothing and the speed is that of reading b. A team of threads streams
// one column of b and takes its dot product with every row of a.
layout(local_size_x = THREADS) in;

constant uint batches, columns, depth;
input reused float a[batches][ROWS][depth];
input float b[batches][columns][depth];
output float c[batches][ROWS][columns];

#include "team.glsl"

void main() {
  uint batch = workgroup.y, column = team, end = column < columns ? depth : 0;
  float sums[ROWS];
  [[unroll]] for (uint row = 0; row < ROWS; row++) sums[row] = 0;
  for (uint first = 4 * member; first < end; first += 4 * TEAM * UNROLL) {
    [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {  // several loads in flight hide their latency
      uint wanted = first + 4 * TEAM * ahead, k = wanted < end ? wanted : first;
      vec4 weights = load4_b(batch, column, k);
      [[unroll]] for (uint row = 0; row < ROWS; row++) {
        float product = dot(load4_a(batch, row, k), weights);
        sums[row] += wanted < end ? product : 0;
      }
    }
  }
  [[unroll]] for (uint row = 0; row < ROWS; row++) {
    float total = team_sum(sums[row]);
    if (member == 0 && column < columns) store_c(batch, row, column, total);
  }
}

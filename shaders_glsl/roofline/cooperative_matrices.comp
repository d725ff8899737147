// Measures the peak rate of cooperative matrices (tensor cores): sums += left * right, over and over, from registers.
//
// One subgroup keeps FRAGMENTS_M x FRAGMENTS_N accumulators that do not depend on each other. Each thread stores the
// total of its own elements in y[thread], only so that the compiler cannot drop the work.
#include "matrix_types.glsl"
layout(local_size_x = THREADS) in;

constant uint count, turns;
output float y[count];

void main() {
  MatrixA left[FRAGMENTS_M];
  MatrixB right[FRAGMENTS_N];
  MatrixSum sums[FRAGMENTS_M][FRAGMENTS_N];
  [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++)
    [[unroll]] for (int e = 0; e < left[i].length(); e++) left[i][e] = half(float((thread + e + i) % 7) / 8);
  [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
    [[unroll]] for (int e = 0; e < right[j].length(); e++) right[j][e] = half(float((thread + e + j) % 5) / 8);
    [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++) sums[i][j] = MatrixSum(0.0);
  }

  for (uint turn = 0; turn < turns; turn++)
    [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++) {
      left[i] = -left[i];  // so that no matmul can be worked out once, before the loop
      [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) sums[i][j] = coopMatMulAdd(left[i], right[j], sums[i][j]);
    }

  float total = 0;
  [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++)
    [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++)
      [[unroll]] for (int e = 0; e < sums[i][j].length(); e++) total += sums[i][j][e];
  store_y(workgroup.x * THREADS + thread, total);
}

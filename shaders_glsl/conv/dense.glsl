// The plain sides of an implicit GEMM, for matmul/gemm.glsl: the left operand and the results.
input reused float a[batches][M][K];
output float c[split_k][batches][M][N];
output float row_sums[split_k][batches][M];

vec4 fetch_a(uint group, uint m, uint k) { return load4_a(group, m, k); }
void emit(uint group, uint split, uint m, uint n, vec4 sums) { store4_c(split, group, m, n, sums); }
void emit_row_sum(uint group, uint split, uint m, float sum) { store_row_sums(split, group, m, sum); }

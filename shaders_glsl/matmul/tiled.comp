// c = a b for a batch of matrices. The work is done in gemm.glsl; this file says where the elements are.
//
// Each operand is indexed in the order in which it lies in memory, so a transposed view costs nothing.
#define PACKED_FETCH
#define PREFETCHES
#include "matmul/gemm.glsl"

constant uint a_outer, a_inner, b_outer, b_inner;
input reused float a[batches][a_outer][a_inner];
input reused float b[batches][b_outer][b_inner];
output float c[split_k][batches][M][N];
output float row_sums[split_k][batches][M];
#pragma fusion sums_columns(result = c, parts = row_parts, part_rows = TILE_M)

vec4 fetch_a(uint batch, uint outer, uint inner) { return load4_a(batch, outer, inner); }
vec4 fetch_b(uint batch, uint outer, uint inner) { return load4_b(batch, outer, inner); }
#if COOPERATIVE_MATRIX
uvec4 fetch8_a(uint batch, uint outer, uint inner) { return load8_a(batch, outer, inner); }
uvec4 fetch8_b(uint batch, uint outer, uint inner) { return load8_b(batch, outer, inner); }
#endif
void emit(uint batch, uint split, uint m, uint n, vec4 sums) { store4_c(split, batch, m, n, sums); }
float prefetch_emit(uint batch, uint split, uint m, uint n) { return prefetch_c(split, batch, m, n); }
void emit_row_sum(uint batch, uint split, uint m, float sum) { store_row_sums(split, batch, m, sum); }

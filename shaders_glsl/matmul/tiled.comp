// c = a b for a batch of matrices. The work is done in core.glsl; this file says where the elements are.
//
// Each operand is indexed in the order in which it lies in memory, so a transposed view costs nothing.
#define PACKED_FETCH
#include "matmul/core.glsl"

constant uint a_outer, a_inner, b_outer, b_inner;
input reused float a[batches][a_outer][a_inner];
input reused float b[batches][b_outer][b_inner];
output float c[splits][batches][rows][columns];
output float row_sums[splits][batches][rows];

vec4 fetch_a(uint batch, uint outer, uint inner) { return load4_a(batch, outer, inner); }
vec4 fetch_b(uint batch, uint outer, uint inner) { return load4_b(batch, outer, inner); }
#if MATRIX_UNITS
uvec4 fetch8_a(uint batch, uint outer, uint inner) { return load8_a(batch, outer, inner); }
uvec4 fetch8_b(uint batch, uint outer, uint inner) { return load8_b(batch, outer, inner); }
#endif
void emit(uint batch, uint split, uint row, uint column, vec4 sums) { store4_c(split, batch, row, column, sums); }
void emit_row_sum(uint batch, uint split, uint row, float sum) { store_row_sums(split, batch, row, sum); }

// The plain sides of a convolution's product, for matmul/core.glsl: the left operand and the results.
input reused float a[batches][rows][depth];
output float c[splits][batches][rows][columns];
output float row_sums[splits][batches][rows];

vec4 fetch_a(uint group, uint row, uint k) { return load4_a(group, row, k); }
void emit(uint group, uint split, uint row, uint column, vec4 sums) { store4_c(split, group, row, column, sums); }
void emit_row_sum(uint group, uint split, uint row, float sum) { store_row_sums(split, group, row, sum); }

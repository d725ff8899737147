// A convolution as an implicit GEMM, one for each group of channels. The work is done in matmul/gemm.glsl.
//
//   output[filter, pixel]            = weight[filter, element] . im2col[element, pixel]
//   weight_gradient[filter, element] = gradient[filter, pixel] . im2col[element, pixel]     (B_K_MAJOR)
//
// Images are [image, channel, y, x] (NCHW), so either way a thread fetches one patch element of four neighbouring pixels.
#include "matmul/gemm.glsl"
#include "conv/im2col.glsl"

input reused float a[batches][M][K];
output float c[split_k][batches][M][N];
output float row_sums[split_k][batches][M];

vec4 fetch_a(uint group, uint m, uint k) { return load4_a(group, m, k); }
vec4 fetch_b(uint group, uint element, uint pixel) { return im2col(group, element, pixel); }
void emit(uint group, uint split, uint m, uint n, vec4 sums) { store4_c(split, group, m, n, sums); }
void emit_row_sum(uint group, uint split, uint m, float sum) { store_row_sums(split, group, m, sum); }

// A convolution as an implicit GEMM on images that lie as [image, y, x, channel] (NHWC), one for each group of channels.
// The work is done in matmul/gemm.glsl.
//
//   output[pixel, filter]            = im2col[pixel, element] . weight[filter, element]
//   weight_gradient[filter, element] = gradient[pixel, filter] . im2col[pixel, element]     (FOR_WEIGHTS)
//
// An element of a patch is (tap, channel). Neighbouring elements are neighbours in memory, and are all on the image or
// all on the padding, so one address and one load serve four floats or eight halves. The im2col matrix is never stored.
#define PACKED_FETCH
#define PREFETCHES
#include "matmul/gemm.glsl"
#include "conv/windows.glsl"

constant uint dense_outer, dense_inner;
input reused float x[images][height][width][batches][channels];
input reused float dense[batches][dense_outer][dense_inner];  // the other operand: the weight, or the gradient
output float c[split_k][batches][M][N];
output float row_sums[split_k][batches][M];
#pragma fusion sums_columns(result = c, parts = row_parts, part_rows = TILE_M)

// Whether an element of a pixel's patch is on the image, and its image, y and x there.
bool locate(uint pixel, uint element, out uvec3 at) {
  Window window = window_of(pixel);
  at = uvec3(window.image, ivec2(window.y, window.x) + offset_of(TAPS == 1 ? 0 : element / channels));
  return PADDED == 0 || all(lessThan(at.yz, uvec2(height, width)));
}

vec4 im2col(uint group, uint pixel, uint element) {
  uvec3 at;
  return locate(pixel, element, at) ? load4_x(at.x, at.y, at.z, group, element % channels) : vec4(0);
}
vec4 fetch_a(uint group, uint i, uint j) { return FOR_WEIGHTS != 0 ? load4_dense(group, i, j) : im2col(group, i, j); }
vec4 fetch_b(uint group, uint i, uint j) { return FOR_WEIGHTS != 0 ? im2col(group, i, j) : load4_dense(group, i, j); }

#if COOPERATIVE_MATRIX
uvec4 im2col8(uint group, uint pixel, uint element) {
  uvec3 at;
  return locate(pixel, element, at) ? load8_x(at.x, at.y, at.z, group, element % channels) : uvec4(0);
}
uvec4 fetch8_a(uint group, uint i, uint j) { return FOR_WEIGHTS != 0 ? load8_dense(group, i, j) : im2col8(group, i, j); }
uvec4 fetch8_b(uint group, uint i, uint j) { return FOR_WEIGHTS != 0 ? im2col8(group, i, j) : load8_dense(group, i, j); }
#endif

void emit(uint group, uint split, uint m, uint n, vec4 sums) { store4_c(split, group, m, n, sums); }
float prefetch_emit(uint group, uint split, uint m, uint n) { return prefetch_c(split, group, m, n); }
void emit_row_sum(uint group, uint split, uint m, float sum) { store_row_sums(split, group, m, sum); }

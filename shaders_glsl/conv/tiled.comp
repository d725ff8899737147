// A convolution as an implicit GEMM, one for each group of channels. The work is done in matmul/gemm.glsl.
//
//   output[filter, pixel]            = weight[filter, element] . im2col[element, pixel]
//   weight_gradient[filter, element] = gradient[filter, pixel] . im2col[element, pixel]     (B_K_MAJOR)
//
// Images are [image, channel, y, x] (NCHW), so either way a thread fetches one patch element of four neighbouring pixels.
#include "matmul/gemm.glsl"
#include "conv/dense.glsl"
#include "conv/im2col.glsl"

vec4 fetch_b(uint group, uint element, uint pixel) { return im2col(group, element, pixel); }

// A convolution as a matrix product, one for each group of channels. The work is done in matmul/gemm.glsl.
//
//   output[filter, pixel]         = weight[filter, line] . patches[line, pixel]
//   weight_gradient[filter, line] = gradient[filter, pixel] . patches[line, pixel]     (B_K_MAJOR)
//
// Images are [image, channel, y, x], so either way a thread fetches four neighbouring pixels of a line.
#include "matmul/gemm.glsl"
#include "conv/dense.glsl"
#include "conv/patches.glsl"

vec4 fetch_b(uint group, uint line, uint pixel) { return patches(group, line, pixel); }

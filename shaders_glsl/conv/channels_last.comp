// The products of tiled.comp, on images that lie as [image, y, x, channel].
//
// A line of the patch matrix is then (spot, channel). Neighbouring lines are neighbours in memory and are all on the
// image or all on the padding, so one address and one load serve four floats or eight halves.
#define PACKED_FETCH
#include "matmul/core.glsl"
#include "conv/dense.glsl"
#include "conv/windows.glsl"

input reused float x[images][height * width][batches][channels];

vec4 fetch_b(uint group, uint pixel, uint line) {
  Window window = window_of(pixel);
  uint position;
  return locate(window, line / channels, position) ? load4_x(window.image, position, group, line % channels) : vec4(0);
}

#if MATRIX_UNITS
uvec4 fetch8_a(uint group, uint row, uint k) { return load8_a(group, row, k); }
uvec4 fetch8_b(uint group, uint pixel, uint line) {
  Window window = window_of(pixel);
  uint position;
  return locate(window, line / channels, position) ? load8_x(window.image, position, group, line % channels) : uvec4(0);
}
#endif

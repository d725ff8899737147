// The implicit GEMMs of tiled.comp, on images that lie as [image, y, x, channel] (NHWC).
//
// An element of a patch is then (tap, channel). Neighbouring elements are neighbours in memory and are all on the
// image or all on the padding, so one address and one load serve four floats or eight halves.
#define PACKED_FETCH
#include "matmul/gemm.glsl"
#include "conv/dense.glsl"
#include "conv/windows.glsl"

input reused float x[images][height][width][batches][channels];

// Whether an element of a pixel's patch is on the image, and its image, y and x there.
bool locate(uint pixel, uint element, out uvec3 at) {
  Window window = window_of(pixel);
  at = uvec3(window.image, ivec2(window.y, window.x) + offset_of(element / channels));
  return all(lessThan(at, uvec3(images, height, width)));
}

vec4 fetch_b(uint group, uint pixel, uint element) {
  uvec3 at;
  return locate(pixel, element, at) ? load4_x(at.x, at.y, at.z, group, element % channels) : vec4(0);
}

#if COOPERATIVE_MATRIX
uvec4 fetch8_a(uint group, uint m, uint k) { return load8_a(group, m, k); }
uvec4 fetch8_b(uint group, uint pixel, uint element) {
  uvec3 at;
  return locate(pixel, element, at) ? load8_x(at.x, at.y, at.z, group, element % channels) : uvec4(0);
}
#endif

// The matrix of patches, read straight from the images and never stored:
//
//   patches[(channel, spot), pixel] = x[image, channel, that spot of the pixel's window], or 0 on the padding
#include "conv/windows.glsl"

input reused float x[images][batches * channels][height * width];

float patch_element(Window window, uint plane, uint spot) {
  uint position;
  bool on_image = locate(window, spot, position);
#if CLAMPED
  float value = load_x(min(window.image, images - 1), plane, mix(0u, position, on_image));
  return mix(0.0, value, on_image);
#else
  return on_image ? load_x(window.image, plane, position) : 0;
#endif
}

// Four neighbouring pixels of one line of the matrix. RUN of them are known to lie in one row of the output.
vec4 patches(uint group, uint channel, uint spot, uint pixel) {
  uint plane = group * channels + channel;
#if POINTWISE
  return load4_x(pixel / (height * width), plane, pixel % (height * width));
#else
  vec4 values;
  [[unroll]] for (uint e = 0; e < 4; e++) {
    Window window = BLOCKS != 0 ? moved(window_of(pixel), e / 2, e % 2) : moved(window_of(pixel + e / RUN * RUN), 0, e % RUN);
    values[e] = patch_element(window, plane, spot);
  }
  return values;
#endif
}

vec4 patches(uint group, uint line, uint pixel) { return patches(group, line / SPOTS, line % SPOTS, pixel); }

// An index kept below `count`. If whole `step`s make up the count, it is there already, and that costs nothing.
uint below(uint index, uint count, uint step) { return count % step == 0 ? index : min(index, count - 1); }

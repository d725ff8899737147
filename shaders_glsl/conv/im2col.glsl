// The im2col matrix, whose columns are the patches under the windows. It is read from the images and never stored:
//
//   im2col[element = (channel, tap), pixel] = x[image, channel, that tap of the pixel's window], or 0 on the padding
#include "conv/windows.glsl"

input reused float x[images][batches * channels][height][width];

// The address is clamped, and the bounds check comes after the load. Loads that no branch separates are in flight
// together, and the compiler merges those that overlapping windows have in common.
float patch_element(Window window, uint plane, int dy, int dx) {
  uint y = window.y + dy, x = window.x + dx;
  float value = load_x(min(window.image, images - 1), plane, min(y, height - 1), min(x, width - 1));
  return mix(0.0, value, all(lessThan(uvec3(window.image, y, x), uvec3(images, height, width))));
}

// Four neighbouring pixels of one row of the matrix. Without BLOCKS, RUN of them are known to lie in one image row.
vec4 im2col(uint group, uint channel, uint tap, uint pixel) {
  Window window = window_of(pixel);
  vec4 values;
  [[unroll]] for (uint e = 0; e < 4; e++) {
    if (BLOCKS == 0 && e > 0 && e % RUN == 0) window = window_after(window, RUN);
    ivec2 from_first = BLOCKS != 0 ? ivec2(e / 2, e % 2) : ivec2(0, e % RUN);
    ivec2 offset = from_first * ivec2(STRIDE_H, STRIDE_W) + offset_of(tap);
    values[e] = patch_element(window, group * channels + channel, offset.x, offset.y);
  }
  return values;
}

vec4 im2col(uint group, uint element, uint pixel) { return im2col(group, element / TAPS, element % TAPS, pixel); }

// An index clamped below `count`. If whole `step`s make up the count, it is there already, and that costs nothing.
uint clamp_index(uint index, uint count, uint step) { return count % step == 0 ? index : min(index, count - 1); }

// The matrix of patches, read straight from the images and never stored:
//
//   patches[(channel, spot), pixel] = x[image, channel, that spot of the pixel's window], or 0 on the padding
#include "conv/windows.glsl"

input reused float x[images][batches * channels][height][width];

// It loads the nearest element that exists, and chooses afterwards. Loads that no branch separates are in flight
// together, and the compiler merges those that overlapping windows have in common.
float patch_element(Window window, uint plane, int down, int across) {
  uint y = window.y + down, x = window.x + across;
  float value = load_x(min(window.image, images - 1), plane, min(y, height - 1), min(x, width - 1));
  return mix(0.0, value, all(lessThan(uvec3(window.image, y, x), uvec3(images, height, width))));
}

// Four neighbouring pixels of one line of the matrix. Without BLOCKS, RUN of them are known to lie in one row.
vec4 patches(uint group, uint channel, uint spot, uint pixel) {
  Window window = window_of(pixel);
  vec4 values;
  [[unroll]] for (uint e = 0; e < 4; e++) {
    if (BLOCKS == 0 && e > 0 && e % RUN == 0) window = window_after(window, RUN);
    ivec2 from_first = BLOCKS != 0 ? ivec2(e / 2, e % 2) : ivec2(0, e % RUN);
    ivec2 offset = from_first * ivec2(STRIDE_H, STRIDE_W) + offset_of(spot);
    values[e] = patch_element(window, group * channels + channel, offset.x, offset.y);
  }
  return values;
}

vec4 patches(uint group, uint line, uint pixel) { return patches(group, line / SPOTS, line % SPOTS, pixel); }

// An index kept below `count`. If whole `step`s make up the count, it is there already, and that costs nothing.
uint below(uint index, uint count, uint step) { return count % step == 0 ? index : min(index, count - 1); }

// Where a convolution's windows lie. A `pixel` counts the outputs of all images, row by row or with BLOCKS block by
// block, and a filter `tap` counts the positions of a window. The input's gradient flips them, by a negative dilation.
#include "conv/sizes.glsl"

struct Window { uint image; int y, x; };

// With BLOCKS, the pixel must be the first of its block.
Window window_of(uint pixel) {
#if BLOCKS
  Block block = block_of(pixel / 4);
  uvec3 at = uvec3(block.image, 2 * block.row, 2 * block.column);
#else
  uvec3 at = uvec3(pixel / out_width / out_height, pixel / out_width % out_height, pixel % out_width);
#endif
  return Window(at.x, top + int(at.y) * STRIDE_H, left + int(at.z) * STRIDE_W);
}

// The window `count` pixels on, where a row holds a whole number of such runs. It costs no division.
Window window_after(Window window, uint count) {
  int x = window.x + int(count) * STRIDE_W, y = window.y + STRIDE_H;
  bool row_ends = x == left + int(out_width) * STRIDE_W, image_ends = row_ends && y == top + int(out_height) * STRIDE_H;
  return Window(window.image + uint(image_ends), image_ends ? top : row_ends ? y : window.y, row_ends ? left : x);
}

ivec2 offset_of(uint tap) { return ivec2(tap / KERNEL_W, tap % KERNEL_W) * ivec2(DILATION_H, DILATION_W); }

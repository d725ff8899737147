// Where a convolution's windows lie. A `pixel` counts the outputs of all images, row by row or with BLOCKS block by
// block, and a `spot` counts the positions of a window. The input's gradient walks them with a negative dilation.
#include "conv/sizes.glsl"

struct Window { uint image; int y, x; };

Window moved(Window window, uint down, uint across) {
  return Window(window.image, window.y + int(down) * STRIDE_H, window.x + int(across) * STRIDE_W);
}

Window window_of(uint pixel) {
#if BLOCKS
  Block block = block_of(pixel / 4);
  return moved(Window(block.image, top, left), 2 * block.row + pixel / 2 % 2, 2 * block.column + pixel % 2);
#else
  uint line = pixel / out_width;
  return moved(Window(line / out_height, top, left), line % out_height, pixel % out_width);
#endif
}

// Whether a spot of a window is on the image, not on the padding, and its position there.
bool locate(Window window, uint spot, out uint position) {
  int down = int(spot / KERNEL_W) * DILATION_H, across = int(spot % KERNEL_W) * DILATION_W;
  position = (window.y * width + window.x) + (down * width + across);  // loops hold one of the two halves still
  bvec3 within = lessThan(uvec3(window.image, window.y + down, window.x + across), uvec3(images, height, width));
  return all(within);
}

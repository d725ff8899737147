// Where a convolution's windows lie. A `pixel` counts the outputs of all images, and a `spot` counts the
// KERNEL_H x KERNEL_W positions of a window. A dilation may be negative: the input's gradient walks windows backwards.
//
// Pixels go row by row, or with BLOCKS in blocks of 2 x 2. Four neighbours then share most of their windows, and a
// pooling that follows can be fused into their store.
constant uint images, channels, height, width, out_height, out_width;  // `channels` of one group
constant int top, left;  // where the first window starts

const uint SPOTS = KERNEL_H * KERNEL_W;

struct Window { uint image; int y, x; };

Window moved(Window window, uint down, uint across) {
  return Window(window.image, window.y + int(down) * STRIDE_H, window.x + int(across) * STRIDE_W);
}

Window window_of(uint pixel) {
#if BLOCKS
  uint block = pixel / 4, line = block / (out_width / 2);
  Window first = Window(line / (out_height / 2), top, left);
  return moved(first, line % (out_height / 2) * 2 + pixel / 2 % 2, block % (out_width / 2) * 2 + pixel % 2);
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

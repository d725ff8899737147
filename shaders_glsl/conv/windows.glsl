// Where a convolution's windows lie. A `pixel` counts the outputs of all images, row by row, and a `spot` counts the
// KERNEL_H x KERNEL_W positions of a window. A dilation may be negative: the input's gradient walks windows backwards.
constant uint images, channels, height, width, out_height, out_width;  // `channels` of one group
constant int top, left;  // where the first window starts

const uint SPOTS = KERNEL_H * KERNEL_W;

struct Window { uint image; int y, x; };

Window window_of(uint pixel) {
  uint line = pixel / out_width;
  return Window(line / out_height, top + int(line % out_height) * STRIDE_H, left + int(pixel % out_width) * STRIDE_W);
}

// Whether a spot of a window is on the image, not on the padding, and its position there.
bool locate(Window window, uint spot, out uint position) {
  int down = int(spot / KERNEL_W) * DILATION_H, across = int(spot % KERNEL_W) * DILATION_W;
  position = (window.y * width + window.x) + (down * width + across);  // loops hold one of the two halves still
  bvec3 within = lessThan(uvec3(window.image, window.y + down, window.x + across), uvec3(images, height, width));
  return all(within);
}

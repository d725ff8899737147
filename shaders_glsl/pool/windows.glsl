// Where the windows of a pooling lie. Each ivec2 is (y, x). ADAPTIVE windows share an image out evenly, whatever its size.
// A plane is one channel of one image or, channels-last, a whole image with CHANNELS values at each position.
constant uint planes, height, width, out_height, out_width;
constant int top, left;  // where the first window starts

const ivec2 KERNEL = ivec2(KERNEL_H, KERNEL_W), STRIDE = ivec2(STRIDE_H, STRIDE_W);
const ivec2 DILATION = ivec2(DILATION_H, DILATION_W);

ivec2 image_size() { return ivec2(height, width); }
ivec2 out_size() { return ivec2(out_height, out_width); }

#if ADAPTIVE
// a * b / c, rounded down or up, for a <= c. The product may not fit in 32 bits, but the error of an estimate does.
ivec2 scaled(ivec2 a, ivec2 b, ivec2 c, bool up) {
  ivec2 estimate = max(ivec2(vec2(a) * vec2(b) / vec2(c) * 0.999999) - 1, 0);
  return estimate + (a * b - estimate * c + (up ? c - 1 : ivec2(0))) / c;
}
ivec2 window_start(ivec2 window) { return scaled(window, image_size(), out_size(), false); }
ivec2 window_end(ivec2 window) { return scaled(window + 1, image_size(), out_size(), true); }
ivec2 last_window_over(ivec2 at) { return scaled(at + 1, out_size(), image_size(), true) - 1; }
#else
ivec2 window_start(ivec2 window) { return ivec2(top, left) + window * STRIDE; }
ivec2 window_end(ivec2 window) { return window_start(window) + (KERNEL - 1) * DILATION + 1; }
ivec2 last_window_over(ivec2 at) { return ivec2(uvec2(at - ivec2(top, left)) / uvec2(STRIDE)); }
#endif

bool within(ivec2 at, ivec2 end) { return all(lessThan(uvec2(at), uvec2(end))); }

// What an average divides by. A window may hang over the padding too, and that part never counts.
float divisor(ivec2 window) {
  ivec2 border = COUNT_PADDING != 0 ? ivec2(top, left) : ivec2(0);
  ivec2 counted = min(window_end(window), image_size() - border) - max(window_start(window), border);
  return DIVISOR != 0 ? DIVISOR : counted.x * counted.y;
}

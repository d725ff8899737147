// The matrix of patches, read straight from the images and never stored:
//
//   patches[(channel, spot), pixel] = x[image, channel, that spot of the pixel's window], or 0 on the padding
#include "conv/windows.glsl"

input reused float x[images][batches * channels][height * width];

// Four neighbouring pixels of one line of the matrix. RUN of them are known to lie in one row of the output.
vec4 patches(uint group, uint line, uint pixel) {
  uint plane = group * channels + line / SPOTS;
#if POINTWISE
  return load4_x(pixel / (height * width), plane, pixel % (height * width));
#else
  vec4 values;
  Window window;
  [[unroll]] for (uint e = 0; e < 4; e++) {
    if (e % RUN == 0) window = window_of(pixel + e);
    else window.x += STRIDE_W;
    uint position;
    bool on_image = locate(window, line % SPOTS, position);
#if CLAMPED
    float value = load_x(min(window.image, images - 1), plane, on_image ? position : 0);
    values[e] = on_image ? value : 0;
#else
    values[e] = on_image ? load_x(window.image, plane, position) : 0;
#endif
  }
  return values;
#endif
}

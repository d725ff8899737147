// dx[plane, position] = the sum, over the windows that cover the position, of its share of their gradient g:
// all of it if it was the window's MAXIMUM, or 1 / divisor for an average.
//
// One thread gathers for four neighbouring elements, so there are no atomics and the order of the sums is fixed.
// At most COVER_H x COVER_W windows cover a position.
layout(local_size_x = THREADS) in;

#include "pool/windows.glsl"

input reused float g[planes][out_height * out_width][CHANNELS];
input reused int indices[planes][out_height * out_width][CHANNELS];
output float dx[planes * height * width * CHANNELS];

float gathered(uint plane, ivec2 at, uint channel) {
  ivec2 last = last_window_over(at);
  float total = 0;
#if COVER_H * COVER_W <= 9
  UNROLLED
#endif
  for (uint n = 0; n < COVER_H * COVER_W; n++) {
    ivec2 window = last - ivec2(n / COVER_W, n % COVER_W);
    bool counts = within(window, out_size());
    uint index = counts ? window.x * out_width + window.y : 0;
    float gradient = load_g(plane, index, channel);
    bool won = load_indices(plane, index, channel) == at.x * width + at.y;
    if (MAXIMUM != 0) total += all(bvec2(counts, won)) ? gradient : 0;
    else total += counts && within(at, window_end(window)) ? gradient / divisor(window) : 0;
  }
  return total;
}

void main() {
  uint first = 4 * (workgroup.x * THREADS + thread), count = planes * height * width * CHANNELS, line, column, channel;
  if (first >= count) return;
  vec4 totals;
  [[unroll]] for (uint e = 0; e < 4; e++) {
    if (e % RUN == 0) {  // RUN elements are known to lie in one row or, channels-last, at one position
      uint run = min(first + e, count - RUN) / RUN, runs = width * CHANNELS / RUN;
      line = run / runs, column = run % runs * RUN / CHANNELS, channel = run % max(CHANNELS / RUN, 1) * RUN;
    }
    uvec2 step = CHANNELS == 1 ? uvec2(e % RUN, 0) : uvec2(0, e % RUN);
    totals[e] = gathered(line / height, ivec2(line % height, column + step.x), channel + step.y);
  }
  store4_dx(first, totals);
}

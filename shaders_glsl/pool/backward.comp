// dx[plane, position] = the sum, over the windows that cover the position, of its share of their gradient g:
// all of it if it was the window's MAXIMUM, or 1 / divisor for an average.
//
// One thread gathers for four neighbouring positions, so there are no atomics and the order of the sums is fixed.
// At most COVER_H x COVER_W windows cover a position.
layout(local_size_x = THREADS) in;

#include "pool/windows.glsl"

input reused float g[planes][out_height * out_width];
input reused int indices[planes][out_height * out_width];
output float dx[planes * height * width];

float gathered(uint plane, ivec2 at) {
  ivec2 last = last_window_over(at);
  float total = 0;
#if COVER_H * COVER_W <= 9
  UNROLLED
#endif
  for (uint n = 0; n < COVER_H * COVER_W; n++) {
    ivec2 window = last - ivec2(n / COVER_W, n % COVER_W);
    bool counts = within(window, out_size());
    uint index = counts ? window.x * out_width + window.y : 0;
    float gradient = load_g(plane, index);
    if (MAXIMUM != 0) total += all(bvec2(counts, load_indices(plane, index) == at.x * width + at.y)) ? gradient : 0;
    else total += counts && within(at, window_end(window)) ? gradient / divisor(window) : 0;
  }
  return total;
}

void main() {
  uint first = 4 * (workgroup.x * THREADS + thread), count = planes * height * width, line, column;
  if (first >= count) return;
  vec4 totals;
  [[unroll]] for (uint e = 0; e < 4; e++) {
    if (e % RUN == 0) {  // RUN positions are known to lie in one row
      uint run = min(first + e, count - RUN) / RUN;
      line = run / (width / RUN), column = run % (width / RUN) * RUN;
    }
    totals[e] = gathered(line / height, ivec2(line % height, column + e % RUN));
  }
  store4_dx(first, totals);
}

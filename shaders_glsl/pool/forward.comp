// y[plane, window] = the MAXIMUM or the average of x[plane] over a window. `indices` says where each maximum was.
//
// One thread takes a window, or for huge windows TEAM threads share its taps. As in PyTorch, the first of equal
// values wins, and NaN wins over everything.
layout(local_size_x = THREADS) in;

#include "pool/windows.glsl"
#include "team.glsl"

input float x[planes][height * width][CHANNELS];
output float y[planes * out_height * out_width * CHANNELS];
output int indices[planes * out_height * out_width * CHANNELS];

// A candidate is a value's bits and its position, which is -1 for none.
ivec2 better(ivec2 a, ivec2 b) {
  float p = intBitsToFloat(a.x), q = intBitsToFloat(b.x);
  if (is_nan(p) || is_nan(q)) return is_nan(p) && (!is_nan(q) || a.y > b.y) ? a : b;
  return p > q || (p == q && uint(a.y) < uint(b.y)) ? a : b;
}
TEAM_REDUCTION(ivec2, team_best, better)

void main() {
  uint count = planes * out_height * out_width * CHANNELS;
  float results[REPEATS];
  int winners[REPEATS];
  [[unroll]] for (uint repeat = 0; repeat < REPEATS; repeat++) {  // several windows keep more loads in flight
    uint n = min((workgroup.x * REPEATS + repeat) * (THREADS / TEAM) + thread / TEAM, count - 1);
    uint line = n / CHANNELS / out_width;
    ivec2 window = ivec2(line % out_height, n / CHANNELS % out_width), start = window_start(window);
    ivec2 end = min(window_end(window), image_size());
    float result = MAXIMUM != 0 ? -INFINITY : 0;
    int winner = -1;
#if KERNEL_H * KERNEL_W <= 16 * TEAM
    UNROLLED
#endif
    for (uint first = 0; first < KERNEL_H * KERNEL_W; first += TEAM) {
      uint tap = first + team_lane();
      ivec2 at = start + ivec2(tap / KERNEL_W, tap % KERNEL_W) * DILATION;
      bool counts = ALL_INSIDE != 0 || within(at, end);
      int position = counts ? at.x * int(width) + at.y : 0;
      float value = load_x(line / out_height, position, n % CHANNELS);
      if (MAXIMUM == 0) result += counts ? value : 0;
      else if (counts && (value > result || is_nan(value) || winner < 0)) result = value, winner = position;
    }
    if (MAXIMUM != 0) {
      ivec2 best = team_best(ivec2(floatBitsToInt(result), winner));
      results[repeat] = intBitsToFloat(best.x), winners[repeat] = best.y;
    } else {
      results[repeat] = team_sum(result) / divisor(window);
    }
  }
  [[unroll]] for (uint repeat = 0; repeat < REPEATS; repeat++) {
    uint n = (workgroup.x * REPEATS + repeat) * (THREADS / TEAM) + thread / TEAM;
    if (n >= count || team_lane() != 0) return;
    store_y(n, results[repeat]);
    if (MAXIMUM != 0) store_indices(n, winners[repeat]);
  }
}

// A causal depthwise convolution: y[t] = sum over tap of weight[tap] * x[t - (TAPS - 1) + tap].
//
// `latest` is the history for the next call: the inputs just before each sequence's true length. Layouts and the work
// of a thread are in taps.glsl.
#include "delta/taps.glsl"

input int lengths[batch];
output float y[batch][tokens][channels];
output float latest[batch][HISTORY][channels];

void main() {
  if (!find_place()) return;
  uint first = segment * SEGMENT;
  UNROLLED for (uint n = 0; n < HISTORY + SEGMENT; n++) {
    slide(input_at(min(first + n, HISTORY + tokens - 1)));
    vec4 sum = vec4(0);
    FOR_EACH_TAP(tap) sum += n < HISTORY ? vec4(0) : taps[tap] * window[tap];
    if (n >= HISTORY && first + n - HISTORY < tokens) store4_y(sequence, first + n - HISTORY, channel, sum);
  }
  if (!has_latest || segment > 0) return;
  uint end = has_lengths ? uint(clamp(load_lengths(sequence), 0, int(tokens))) : tokens;
  UNROLLED for (uint n = 0; n < HISTORY; n++) store4_latest(sequence, n, channel, input_at(end + n));
}

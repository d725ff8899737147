// The gradients of short_convolution.comp. Input t met weight[tap] in output t + (TAPS - 1) - tap, so
//
//   dx[t] = sum over tap of weight[tap] * dy[t + (TAPS - 1) - tap]
//   dweight[tap] = sum over t of x[t] * dy[t + (TAPS - 1) - tap]
//
// Each thread (taps.glsl) leaves its segment's part of dweight, and a reduction adds them in a fixed order.
#include "delta/taps.glsl"

input reused float dy[batch][tokens][channels];
output float dx[batch][tokens][channels];
output float partial_dweight[batch][segments][TAPS][channels];

void main() {
  if (!find_place()) return;
  vec4 sums[TAPS];
  FOR_EACH_TAP(tap) sums[tap] = window[tap] = vec4(0);
  uint first = segment * SEGMENT;
  UNROLLED for (uint n = 0; n < HISTORY + SEGMENT; n++) {
    slide(first + n < tokens ? load4_dy(sequence, first + n, channel) : vec4(0));
    // The window now ends at the last output that input_at(first + n) reached. The history falls to the first segment.
    if ((n < HISTORY && segment > 0) || first + n >= HISTORY + tokens) continue;
    vec4 value = input_at(first + n), gradient = vec4(0);
    FOR_EACH_TAP(tap) gradient += taps[tap] * window[HISTORY - tap], sums[tap] += value * window[HISTORY - tap];
    if (n >= HISTORY) store4_dx(sequence, first + n - HISTORY, channel, gradient);
  }
  UNROLLED for (uint tap = 0; tap < TAPS; tap++) store4_partial_dweight(sequence, segment, tap, channel, sums[tap]);
}

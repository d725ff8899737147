// Each position is a weighted sum of a few pixels anywhere in its image. Given g, it makes the weights' gradient instead:
//
//   y[n, p, c] = sum over t of weights[n, t, p] x[n, sources[n, t, p], c]
//   dweights[n, t, p] = sum over c of g[n, p, c] x[n, sources[n, t, p], c]
//
// A source of `pixels` lies outside the image, where all is zero. TEAM threads share the channels of one position: one
// thread if the channels are planes, so that neighbouring threads read neighbouring pixels.
layout(local_size_x = THREADS) in;

constant uint images, pixels, positions, channels;
input reused float x[images][pixels][channels];
input int sources[images][TAPS][positions];
input float weights[images][TAPS][positions];
input float g[images][positions][channels];
output float y[images][positions][channels];
output float dweights[images][TAPS][positions];

#include "team.glsl"

void main() {
  uint row = min(team_row(), images * positions - 1), n = row / positions, p = row % positions;  // all reach the barriers
  bool is_real = row == team_row();
  uint source[TAPS];
  float weight[TAPS], products[TAPS];
  UNROLLED for (uint t = 0; t < TAPS; t++)
    source[t] = load_sources(n, t, p), weight[t] = load_weights(n, t, p), products[t] = 0;
  for (uint c = 4 * team_lane(); c < channels; c += 4 * TEAM) {
    vec4 total = vec4(0), gradient = load4_g(n, p, c);
    UNROLLED for (uint t = 0; t < TAPS; t++) {
      vec4 values = mix(vec4(0), load4_x(n, min(source[t], pixels - 1), c), bvec4(source[t] < pixels));
      total += weight[t] * values;
      products[t] += dot(gradient, values);
    }
    if (is_real) store4_y(n, p, c, total);
  }
  if (has_dweights) UNROLLED for (uint t = 0; t < TAPS; t++) {
    float sum = team_sum(products[t]);
    if (is_real && team_lane() == 0) store_dweights(n, t, p, sum);
  }
}

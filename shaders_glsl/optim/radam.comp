// RAdam. v is in effect an average of rho = limit - 2 t b2^t / (1 - b2^t) squares, where limit = 2 / (1 - b2) - 1.
// Until that exceeds 5 the step is lr m'. Then it is Adam's, times
//
//   sqrt((rho - 4) (rho - 2) limit / ((limit - 4) (limit - 2) rho))
#include "optim/moments.glsl"

// coth(y) - 1 / y, for y up to a half.
float langevin(float y) {
  float s = y * y;
  return y * (1.0 / 3 - s * (1.0 / 45 - s * (2.0 / 945 - s / 4725)));
}

vec4 change(uint first, vec4 gradient, float lr, int step) {
  vec4 m, v;
  vec2 correction = update_moments(first, gradient, step, m, v);
  float limit = 2 / load_settings(4) - 1, y = -0.5 * log1p(-load_settings(4));
  // Early on the formula subtracts two large numbers. This form of it has them cancelled.
  float rho = step * y < 0.5 ? step + langevin(y) - step * langevin(step * y)
                             : limit - 2 * step * (1 - correction.y) / correction.y;
  vec4 plain = lr / correction.x * m;
  if (rho <= 5) return plain;
  float rectifier = sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho));
  return quotient(rectifier * sqrt(correction.y) * plain, sqrt(v) + load_settings(2));
}

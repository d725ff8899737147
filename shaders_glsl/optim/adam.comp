// Adam and AdamW:
//
//   m += (1 - b1) (g - m)        v += (1 - b2) (g^2 - v)        w -= lr m' / (sqrt(v') + eps)
//
// where m' = m / (1 - b1^step) and v' = v / (1 - b2^step). AMSGrad takes the largest v so far.
#include "optim/moments.glsl"

inout float max_exp_avg_sq[count];

vec4 change(uint first, vec4 gradient, float lr, int step) {
  float eps = load_settings(2);
  vec4 m, v;
  vec2 correction = update_moments(first, gradient, step, m, v);
  if (has_max_exp_avg_sq) {
    vec4 largest = load4_max_exp_avg_sq(first);
    v = mix(max(largest, v), v, spoiled(largest + v));
    store4_max_exp_avg_sq(first, v);
  }
  return quotient(lr / correction.x * m, sqrt(v / correction.y) + eps);
}

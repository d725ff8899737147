// Adam and AdamW:
//
//   m += (1 - b1) (g - m)        v += (1 - b2) (g^2 - v)        w -= lr m' / (sqrt(v') + eps)
//
// where m' = m / (1 - b1^step) and v' = v / (1 - b2^step). AMSGrad takes the largest v so far.
#include "math.glsl"
#include "optim/update.glsl"

inout float exp_avg[count];
inout float exp_avg_sq[count];
inout float max_exp_avg_sq[count];

vec4 change(uint first, vec4 gradient, float lr, int step) {
  float eps = load_settings(2);
  vec2 rate = vec2(load_settings(3), load_settings(4));  // 1 - b1 and 1 - b2, which a float holds more exactly
  vec2 correction = -vec2(expm1(step * log1p(-rate.x)), expm1(step * log1p(-rate.y)));

  // The count goes on, so spoiled averages restart as if every gradient had been this one: a first step's size.
  vec4 m = load4_exp_avg(first), v = load4_exp_avg_sq(first), square = gradient * gradient;
  bvec4 is_spoiled = spoiled(m + v);
  m = mix(m + rate.x * (gradient - m), correction.x * gradient, is_spoiled);
  v = mix(v + rate.y * (square - v), correction.y * square, is_spoiled);
  store4_exp_avg(first, m);
  store4_exp_avg_sq(first, v);
  if (has_max_exp_avg_sq) {
    vec4 largest = load4_max_exp_avg_sq(first);
    v = mix(max(largest, v), v, spoiled(largest + v));
    store4_max_exp_avg_sq(first, v);
  }
  return quotient(lr / correction.x * m, sqrt(v / correction.y) + eps);
}

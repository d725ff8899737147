// Adamax:
//
//   m += (1 - b1) (g - m)        u = max(b2 u, |g| + eps)        w -= lr / (1 - b1^step) m / u
#include "math.glsl"
#include "optim/update.glsl"

inout float exp_avg[count];
inout float exp_inf[count];

vec4 change(uint first, vec4 gradient, float lr, int step) {
  float eps = load_settings(2);
  vec2 rate = vec2(load_settings(3), load_settings(4));
  vec4 m = load4_exp_avg(first), u = load4_exp_inf(first);
  bvec4 is_spoiled = spoiled(m + u);
  float correction = -expm1(step * log1p(-rate.x));

  m = mix(m + rate.x * (gradient - m), correction * gradient, is_spoiled);  // as in moments.glsl
  u = max(afresh(u - rate.y * u, is_spoiled), abs(gradient) + eps);
  store4_exp_avg(first, m);
  store4_exp_inf(first, u);
  return quotient(lr / correction * m, u);
}

// Adam and AdamW:
//
//   m += (1 - b1) (g - m)        v += (1 - b2) (g^2 - v)        w -= lr m' / (sqrt(v') + eps)
//
// where m' = m / (1 - b1^step) and v' = v / (1 - b2^step). Adam adds decay * w to g; AdamW shrinks w itself.
#include "math.glsl"
#include "optim/update.glsl"

inout float exp_avg[count];
inout float exp_avg_sq[count];

vec4 update(uint first, vec4 weight, vec4 gradient, int step) {
  float lr = load_settings(0), eps = load_settings(1), decay = load_settings(2);
  vec2 rate = vec2(load_settings(3), load_settings(4));  // 1 - b1 and 1 - b2, which a float holds more exactly
  if (DECOUPLED != 0) weight *= 1 - lr * decay;
  else gradient += decay * weight;

  vec4 m = load4_exp_avg(first), v = load4_exp_avg_sq(first);
  m += rate.x * (gradient - m);
  v += rate.y * (gradient * gradient - v);
  store4_exp_avg(first, m);
  store4_exp_avg_sq(first, v);
  vec2 correction = -vec2(expm1(step * log1p(-rate.x)), expm1(step * log1p(-rate.y)));
  vec4 change = lr / correction.x * m / (sqrt(v / correction.y) + eps);
  return weight - mix(change, vec4(0), equal(m, vec4(0)));  // the padding stays zero even if eps is
}

// The running averages of Adam and its relatives:
//
//   m += (1 - b1) (g - m)        v += (1 - b2) (g^2 - v)
#include "math.glsl"
#include "optim/update.glsl"

inout float exp_avg[count];
inout float exp_avg_sq[count];

// Moves m and v on, and returns 1 - b1^step and 1 - b2^step, by which they are too small.
vec2 update_moments(uint first, vec4 gradient, int step, out vec4 m, out vec4 v) {
  vec2 rate = vec2(load_settings(3), load_settings(4));  // 1 - b1 and 1 - b2, which a float holds more exactly
  vec2 correction = -vec2(expm1(step * log1p(-rate.x)), expm1(step * log1p(-rate.y)));

  // The count goes on, so spoiled averages restart as if every gradient had been this one: a first step's size.
  m = load4_exp_avg(first), v = load4_exp_avg_sq(first);
  vec4 square = gradient * gradient;
  bvec4 is_spoiled = spoiled(m + v);
  m = mix(m + rate.x * (gradient - m), correction.x * gradient, is_spoiled);
  v = mix(v + rate.y * (square - v), correction.y * square, is_spoiled);
  store4_exp_avg(first, m);
  store4_exp_avg_sq(first, v);
  return correction;
}

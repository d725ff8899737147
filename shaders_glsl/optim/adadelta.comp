// Adadelta:
//
//   v += (1 - rho) (g^2 - v)        d = g sqrt(u + eps) / sqrt(v + eps)        u += (1 - rho) (d^2 - u)        w -= lr d
#include "optim/update.glsl"

inout float square_avg[count];
inout float acc_delta[count];

vec4 change(uint first, vec4 gradient, float lr, int step) {
  float eps = load_settings(2), rate = load_settings(3);
  vec4 v = load4_square_avg(first), u = load4_acc_delta(first);
  bvec4 is_spoiled = spoiled(v + u);
  v = afresh(v, is_spoiled), u = afresh(u, is_spoiled);

  v += rate * (gradient * gradient - v);
  vec4 delta = quotient(gradient * sqrt(u + eps), sqrt(v + eps));
  store4_square_avg(first, v);
  store4_acc_delta(first, u + rate * (delta * delta - u));
  return lr * delta;
}

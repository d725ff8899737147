// RMSprop:
//
//   v += (1 - alpha) (g^2 - v)        b = momentum b + g / (sqrt(v) + eps)        w -= lr b
//
// The centred form keeps the mean a += (1 - alpha) (g - a), and takes the root of v - a^2.
#include "optim/update.glsl"

inout float square_avg[count];
inout float grad_avg[count];
inout float momentum_buffer[count];

vec4 change(uint first, vec4 gradient, float lr, int step) {
  float eps = load_settings(2), rate = load_settings(3), momentum = load_settings(4);
  vec4 v = load4_square_avg(first), a = vec4(0), b = vec4(0);
  if (has_grad_avg) a = load4_grad_avg(first);
  if (has_momentum_buffer) b = load4_momentum_buffer(first);
  bvec4 is_spoiled = spoiled(v + a + b);
  v = afresh(v, is_spoiled), a = afresh(a, is_spoiled), b = afresh(b, is_spoiled);

  v += rate * (gradient * gradient - v);
  store4_square_avg(first, v);
  if (has_grad_avg) {
    a += rate * (gradient - a);
    store4_grad_avg(first, a);
    v = max(v - a * a, 0);  // rounding can take a steady gradient's variance below zero
  }
  b = momentum * b + quotient(gradient, sqrt(v) + eps);
  if (has_momentum_buffer) store4_momentum_buffer(first, b);
  return lr * b;
}

// Adagrad:
//
//   s += g^2        w -= lr / (1 + (step - 1) lr_decay) g / (sqrt(s) + eps)
#include "optim/update.glsl"

inout float sum[count];

vec4 change(uint first, vec4 gradient, float lr, int step) {
  float eps = load_settings(2), lr_decay = load_settings(3);
  vec4 s = load4_sum(first);
  s = afresh(s, spoiled(s)) + gradient * gradient;
  store4_sum(first, s);
  return lr / (1 + (step - 1) * lr_decay) * quotient(gradient, sqrt(s) + eps);
}

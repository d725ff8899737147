// NAdam, with the momentum mu(t) = b1 (1 - 0.96^(t momentum_decay) / 2) and its product P(t) = mu(1) ... mu(t):
//
//   w -= lr ((1 - mu(t)) / (1 - P(t)) g + mu(t + 1) / (1 - P(t + 1)) m) / (sqrt(v / (1 - b2^t)) + eps)
#include "optim/moments.glsl"

float momentum(int t) { return (1 - load_settings(3)) * (1 - 0.5 * pow(0.96, t * load_settings(5))); }

vec4 change(uint first, vec4 gradient, float lr, int step) {
  vec4 m, v;
  vec2 correction = update_moments(first, gradient, step, m, v);
  float now = momentum(step), next = momentum(step + 1), product = 1;
  for (int t = 1; t <= step && product > 1e-8; t++) product *= momentum(t);  // it about halves at each
  vec4 ahead = (1 - now) / (1 - product) * gradient + next / (1 - product * next) * m;
  return quotient(lr * ahead, sqrt(v / correction.y) + load_settings(2));
}

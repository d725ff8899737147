// Stochastic gradient descent with momentum:
//
//   b = momentum b + (1 - dampening) g        w -= lr b
//
// The first step sets b = g. Nesterov's form steps by g + momentum b.
#include "optim/update.glsl"

inout float momentum_buffer[count];

vec4 change(uint first, vec4 gradient, float lr, int step) {
  float momentum = load_settings(2), dampening = load_settings(3);
  if (has_momentum_buffer) {
    vec4 before = load4_momentum_buffer(first);
    vec4 velocity = step == 1 ? gradient : mix(momentum * before + (1 - dampening) * gradient, gradient, spoiled(before));
    store4_momentum_buffer(first, velocity);
    gradient = NESTEROV != 0 ? gradient + momentum * velocity : velocity;
  }
  return lr * gradient;
}

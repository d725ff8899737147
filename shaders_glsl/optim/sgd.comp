// Stochastic gradient descent with momentum:
//
//   g += decay w        b = momentum b + (1 - dampening) g        w -= lr b
//
// The first step sets b = g. Nesterov's form steps by g + momentum b.
#include "optim/update.glsl"

inout float momentum_buffer[count];

vec4 update(uint first, vec4 weight, vec4 gradient, int step) {
  float lr = load_settings(0), decay = load_settings(1), momentum = load_settings(2), dampening = load_settings(3);
  gradient += decay * weight;
  if (has_momentum_buffer) {
    vec4 velocity = step == 1 ? gradient : momentum * load4_momentum_buffer(first) + (1 - dampening) * gradient;
    store4_momentum_buffer(first, velocity);
    gradient = NESTEROV != 0 ? gradient + momentum * velocity : velocity;
  }
  return weight - lr * gradient;
}

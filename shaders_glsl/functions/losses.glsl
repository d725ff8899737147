// Losses whose gradients are simpler than the chain rule would make them.
#include "math.glsl"

float op_huber(float x, float target, float delta) {
  float error = abs(x - target);
  return error < delta ? 0.5 * error * error : delta * (error - 0.5 * delta);
}

// A probability of exactly 0 or 1 gives a finite loss. NaN passes through.
float bounded_log(float logarithm) { return logarithm < -100 ? -100 : logarithm; }
float op_binary_cross_entropy(float p, float target) {
  return (target - 1) * bounded_log(log1p(-p)) - target * bounded_log(log_anywhere(p));
}

// The gradients of y = x * scale * weight * silu(gate). A workgroup takes one row, in two passes.
#include "math.glsl"
#define THREADS 128
layout(local_size_x = THREADS) in;
input float x[rows][d], gate[rows][d], weight[d], grad_y[rows][d];
output float grad_x[rows][d], grad_gate[rows][d], grad_weight[rows][d];
groups rows;
shared vec2 partial[THREADS];

// Two sums go through one tree, for the barriers of one.
vec2 workgroup_sum(vec2 share) {
  uint t = gl_LocalInvocationID.x;
  partial[t] = share;
  barrier();
  for (uint gap = THREADS / 2; gap > 0; gap /= 2) {
    if (t < gap) partial[t] += partial[t + gap];
    barrier();
  }
  return partial[0];
}

void main() {
  uint r = gl_WorkGroupID.x, t = gl_LocalInvocationID.x;

  // u does not depend on scale, so mean(u * x) need not wait for mean(x^2).
  vec2 sums = vec2(0);
  for (uint c = t; c < d; c += THREADS) {
    float value = x(r, c), g = gate(r, c);
    float u = grad_y(r, c) * weight[c] * g * sigmoid(g);
    sums += vec2(value * value, u * value);
  }
  vec2 means = workgroup_sum(sums) / d;
  float scale = inversesqrt(means.x + 0.01);

  for (uint c = t; c < d; c += THREADS) {
    float value = x(r, c), g = gate(r, c), w = weight[c], arriving = grad_y(r, c);
    float s = sigmoid(g), silu = g * s, normed = value * scale;
    grad_x(r, c) = scale * (arriving * w * silu - normed * scale * means.y);
    grad_gate(r, c) = arriving * normed * w * s * (1 + g * (1 - s));
    grad_weight(r, c) = arriving * normed * silu;
  }
}

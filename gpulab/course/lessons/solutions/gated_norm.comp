// y = x * scale * weight * silu(gate), where scale = 1 / sqrt(mean(x^2) + 0.01). A workgroup takes one row.
#include "math.glsl"
#define THREADS 128
layout(local_size_x = THREADS) in;
input float x[rows][d], gate[rows][d], weight[d];
output float y[rows][d];
groups rows;
shared float partial[THREADS];

// Every thread brings its share, and every thread gets the total.
float workgroup_sum(float share) {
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

  float squares = 0;
  for (uint c = t; c < d; c += THREADS) {
    float value = x(r, c);
    squares += value * value;
  }
  float scale = inversesqrt(workgroup_sum(squares) / d + 0.01);

  // The steps between x and y stay in registers.
  for (uint c = t; c < d; c += THREADS) {
    float g = gate(r, c);
    y(r, c) = x(r, c) * scale * weight[c] * g * sigmoid(g);
  }
}

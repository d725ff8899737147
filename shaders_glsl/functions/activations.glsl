// Activations. Each `_grad` takes the result's gradient g, then the input x or the result y. NaN passes through all.
#include "math.glsl"

#pragma op selects
float op_relu(float x) { return x > 0 || is_nan(x) ? x : 0; }
int op_relu(int x) { return max(x, 0); }
#pragma op selects
float op_relu_grad(float g, float y) { return y <= 0 ? 0 : g; }

float op_leaky_relu(float x, float slope) { return x > 0 ? x : slope * x; }
float op_leaky_relu_grad(float g, float x, float slope) { return x > 0 ? g : slope * g; }

float op_sigmoid(float x) { return sigmoid(x); }
float op_sigmoid_grad(float g, float y) { return g * y * (1 - y); }

float op_logsigmoid(float x) { return (x > 0 ? 0 : x) - log1p(exp(-abs(x))); }
float op_logsigmoid_grad(float g, float x) { return g * sigmoid(-x); }

float op_tanh(float x) { return tanh_anywhere(x); }
float op_tanh_grad(float g, float y) { return g * (1 - y * y); }

float op_silu(float x) { return x * sigmoid(x); }
float op_silu_grad(float g, float x) {
  float s = sigmoid(x);
  return g * s * (1 + x * (1 - s));
}

// gelu(x) = x P(X < x) for a standard normal X. The lower tail comes from erfc, where 1 + erf would cancel.
float normal_cdf(float x) {
  float tail = 0.5 * erfc_positive(abs(x) * 0.7071067812);
  return x < 0 ? tail : 1 - tail;
}
float op_gelu(float x) { return x * normal_cdf(x); }
float op_gelu_grad(float g, float x) { return g * (normal_cdf(x) + x * 0.3989422804 * exp(-0.5 * x * x)); }

// The tanh form, with (1 + tanh u) / 2 written as sigmoid(2u).
float gelu_gate(float x) { return sigmoid(1.5957691216 * (x + 0.044715 * x * x * x)); }
float op_gelu_tanh(float x) { return x * gelu_gate(x); }
float op_gelu_tanh_grad(float g, float x) {
  float s = gelu_gate(x), slope = s * (1 - s);
  return g * (slope == 0 ? s : s + x * slope * 1.5957691216 * (1 + 0.134145 * x * x));
}

float op_softplus(float x, float beta, float threshold) {
  float z = beta * x;
  return z > threshold || is_nan(x) ? x : (max(z, 0) + log1p(exp(-abs(z)))) / beta;
}
float op_softplus_grad(float g, float x, float beta, float threshold) {
  return beta * x > threshold ? g : g * sigmoid(beta * x);
}

float op_swiglu(float gate, float up) { return op_silu(gate) * up; }
float op_swiglu_gate_grad(float g, float gate, float up) { return op_silu_grad(g * up, gate); }

// The piecewise ones have no slope at their corners, where `clamp` has.
float op_hardtanh(float x, float low, float high) { return x < low ? low : x > high ? high : x; }
#pragma op selects
float op_hardtanh_grad(float g, float x, float low, float high) { return x <= low || x >= high ? 0 : g; }

float op_hardsigmoid(float x) { return op_hardtanh(x + 3, 0.0, 6.0) / 6; }
float op_hardsigmoid_grad(float g, float x) { return abs(x) < 3 ? g / 6 : 0; }

float op_hardswish(float x) { return x * op_hardsigmoid(x); }
float op_hardswish_grad(float g, float x) { return x <= -3 ? 0 : x >= 3 ? g : g * (x / 3 + 0.5); }

float op_elu(float x, float alpha, float scale) { return scale * (x <= 0 ? alpha * expm1(x) : x); }
float op_elu_grad(float g, float x, float alpha, float scale) { return g * scale * (x <= 0 ? alpha * exp(x) : 1); }

// tanh(log(1 + e)) = n / (n + 2) with n = e (e + 2), so one exponential serves. From x = 20 on it is 1.
float mish_gate(float x) {
  float e = exp(min(x, 20)), n = e * (e + 2);
  return n / (n + 2);
}
float op_mish(float x) { return x * mish_gate(x); }
float op_mish_grad(float g, float x) {
  float t = mish_gate(x);
  return g * (x >= 20 ? 1 : t + x * sigmoid(x) * (1 - t * t));
}

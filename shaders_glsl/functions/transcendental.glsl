// Powers, logarithms and the like. Each `_grad` takes the result's gradient g, then the input x or the result y.
#include "math.glsl"

float op_exp(float x) { return is_nan(x) ? x : exp(x); }
float op_exp_grad(float g, float y) { return g * y; }
float op_expm1(float x) { return is_nan(x) ? x : expm1(x); }
float op_expm1_grad(float g, float y) { return g * (y + 1); }
float op_log(float x) { return log_anywhere(x); }
float op_log_grad(float g, float x) { return g / x; }
float op_log1p(float x) { return log1p(x); }
float op_log1p_grad(float g, float x) { return g / (1 + x); }
float op_sqrt(float x) { return x < 0 ? NAN : sqrt(x); }
float op_sqrt_grad(float g, float y) { return g / (2 * y); }
float op_rsqrt(float x) { return x < 0 ? NAN : x == 0 ? 1 / x : inversesqrt(x); }
float op_rsqrt_grad(float g, float y) { return -0.5 * g * y * y * y; }
float op_reciprocal(float x) { return 1 / x; }
float op_reciprocal_grad(float g, float y) { return -g * y * y; }
float op_sin(float x) { return sincos(x).x; }
float op_sin_grad(float g, float x) { return g * sincos(x).y; }
float op_cos(float x) { return sincos(x).y; }
float op_cos_grad(float g, float x) { return -g * sincos(x).x; }
float op_erf(float x) { return erf(x); }
float op_erf_grad(float g, float x) { return g * 1.1283791671 * exp(-x * x); }

float op_pow(float base, float exponent) { return power(base, exponent); }
float op_base_grad(float g, float base, float exponent) {
  return exponent == 0 ? 0 : g * exponent * power(base, exponent - 1);
}
float op_exponent_grad(float g, float base, float exponent) {
  return base == 0 && exponent >= 0 ? 0 : g * power(base, exponent) * log_anywhere(base);
}
int op_pow(int base, int exponent) {
  if (exponent < 0 && abs(base) != 1) return 0;
  int result = 1;
  for (uint bits = uint(abs(exponent)); bits != 0; bits >>= 1, base *= base)
    if ((bits & 1) != 0) result *= base;
  return result;
}

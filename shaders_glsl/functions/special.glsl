// Rarer functions. GLSL's own inverse and hyperbolic ones may be 4,096 units in the last place off, or overflow early.
#include "math.glsl"

bool op_signbit(float x) { return floatBitsToInt(x) < 0; }
float with_sign_of(float size, float x) {
  return uintBitsToFloat(floatBitsToUint(size) & 0x7FFFFFFFu | floatBitsToUint(x) & 0x80000000u);
}

// The angle is folded to within pi / 8 of zero, where the Taylor series is short.
float op_atan2(float y, float x) {
  if (is_nan(x) || is_nan(y)) return NAN;
  float small = min(abs(x), abs(y)), large = max(abs(x), abs(y)), scale = large > 1e30 ? 1.0 / 1024 : 1;
  float t = small == large ? float(large > 0) : small * scale / (large * scale);
  bool far = t > 0.41421356;
  t = far ? (t - 1) / (t + 1) : t;
  float series = 0;
  [[unroll]] for (int n = 15; n > 0; n -= 2) series = 1.0 / n - t * t * series;
  float angle = t * series + (far ? 0.7853981634 : 0);
  angle = abs(y) > abs(x) ? 1.5707963268 - angle : angle;
  return with_sign_of(op_signbit(x) ? 3.1415926536 - angle : angle, y);
}
float other_side(float x) { return abs(x) <= 1 ? sqrt((1 - x) * (1 + x)) : NAN; }
float op_atan(float x) { return op_atan2(x, 1); }
float op_asin(float x) { return op_atan2(x, other_side(x)); }
float op_acos(float x) { return op_atan2(other_side(x), x); }
float op_tan(float x) { vec2 both = sincos(x); return both.x / both.y; }

// Half of exp(x), which is finite a little further than exp(x) is.
float half_exp(float x) { precise float root = exp(x / 2), y = root / 2 * root; return y; }
float op_cosh(float x) { return is_nan(x) ? x : half_exp(x) + half_exp(-x); }
float op_sinh(float x) {
  float e = expm1(abs(x));
  return is_nan(x) ? x : with_sign_of(abs(x) > 20 ? half_exp(abs(x)) : (e + e / (e + 1)) / 2, x);
}
const float LOG_OF_2 = 0.6931471806;
float op_asinh(float x) {
  float a = abs(x);
  return with_sign_of(a > 1e4 ? log_anywhere(a) + LOG_OF_2 : log1p(a + a * a / (1 + sqrt(1 + a * a))), x);
}
float op_acosh(float x) {
  return x > 1e4 ? log_anywhere(x) + LOG_OF_2 : x >= 1 ? log1p(x - 1 + sqrt((x - 1) * (x + 1))) : NAN;
}
float op_atanh(float x) { return (log1p(x) - log1p(-x)) / 2; }

float op_exp2(float x) { return is_nan(x) ? x : x == floor(x) && abs(x) < 127 ? ldexp(1.0, int(x)) : exp2(x); }
float op_log2(float x) {
  float y = log_anywhere(x) / LOG_OF_2;
  return x > 0 && is_finite(x) && x == op_exp2(roundEven(y)) ? roundEven(y) : y;
}
float op_log10(float x) {
  float y = log_anywhere(x) * 0.4342944819;
  return x >= 1 && x <= 1e10 && x == power(10, roundEven(y)) ? roundEven(y) : y;
}

float op_hypot(float a, float b) {
  if (abs(a) == INFINITY || abs(b) == INFINITY) return INFINITY;
  float large = max(abs(a), abs(b)), scale = large > 1e18 ? exp2(-80.0) : large < 1e-18 ? exp2(80.0) : 1;
  precise float x = a * scale, y = b * scale;
  return sqrt(x * x + y * y) / scale;
}
float op_logaddexp(float a, float b) {
  return is_nan(a) || is_nan(b) ? NAN : a == b ? a + LOG_OF_2 : max(a, b) + log1p(exp(-abs(a - b)));
}
float op_xlogy(float a, float b) { return a == 0 && !is_nan(b) ? 0 : a * log_anywhere(b); }

// erfc(x) = t exp(p(t) - x^2) with t = 2 / (2 + x). The polynomial is a least-squares fit for x from 0 to 10.5.
float op_erfc(float x) {
  const float P[] = {-1.26545961, 0.998869877, 0.384595794, 0.044401816, -0.0275924619,
                     -0.0259155387, -0.761987743, 1.20609996, -0.701785955, 0.148773912};
  float t = 2 / (2 + abs(x)), p = 0;
  [[unroll]] for (int n = P.length() - 1; n >= 0; n--) p = p * t + P[n];
  float tail = t * exp(p - x * x);
  return is_nan(x) ? x : abs(x) < 0.5 ? 1 - erf(x) : x < 0 ? 2 - tail : tail;
}

// erfinv(x) / x is smooth in w = -log(1 - x^2), and in the tail in its root (Giles, 2010). These are least-squares fits.
float op_erfinv(float x) {
  const float NEAR[] = {1.50140942, 0.246640744, -0.00417767921, -0.00125373111, 0.000218577675,
                        -4.38914304e-06, -3.52228694e-06, 3.43020681e-07, 2.79915805e-08};
  const float TAIL[] = {2.83297692, 1.00167357, 0.00943914821, -0.00761481069, 0.00573479963,
                        -0.00370086151, 0.001369337, 0.000128841131, -0.000223387527};
  if (!(abs(x) < 1)) return abs(x) == 1 ? x * INFINITY : NAN;
  precise float rest = (1 - x) * (1 + x);
  float w = -log(rest), t = w < 5 ? w - 2.5 : sqrt(w) - 3, p = 0;
  [[unroll]] for (int n = 8; n >= 0; n--) p = p * t + (w < 5 ? NEAR[n] : TAIL[n]);
  return p * x;
}

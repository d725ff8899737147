// Arithmetic, comparisons and logic. Where GLSL leaves a result undefined, these give NumPy's.

// `precise` keeps each op's rounding in a fused chain, where a compiler would turn (x + c) - c into x.
float op_add(float a, float b) { precise float y = a + b; return y; }
float op_sub(float a, float b) { precise float y = a - b; return y; }
float op_mul(float a, float b) { precise float y = a * b; return y; }
float op_div(float a, float b) { return a / b; }
float op_neg(float x) { return -x; }
float op_abs(float x) { return abs(x); }
float op_sign(float x) { return float(x > 0) - float(x < 0); }
float op_square(float x) { return x * x; }
float op_floor(float x) { return floor(x); }
float op_ceil(float x) { return ceil(x); }
float op_trunc(float x) { return trunc(x); }
float op_round(float x) { return roundEven(x); }
float op_maximum(float a, float b) { return a > b || is_nan(a) ? a : b; }
float op_minimum(float a, float b) { return a < b || is_nan(a) ? a : b; }
float op_clamp(float x, float low, float high) { return op_minimum(op_maximum(x, low), high); }

int op_add(int a, int b) { return a + b; }
int op_sub(int a, int b) { return a - b; }
int op_mul(int a, int b) { return a * b; }
int op_neg(int x) { return -x; }
int op_abs(int x) { return abs(x); }
int op_sign(int x) { return sign(x); }
int op_square(int x) { return x * x; }
int op_floor(int x) { return x; }
int op_ceil(int x) { return x; }
int op_trunc(int x) { return x; }
int op_round(int x) { return x; }
int op_maximum(int a, int b) { return max(a, b); }
int op_minimum(int a, int b) { return min(a, b); }
int op_clamp(int x, int low, int high) { return min(max(x, low), high); }

// Python's division: the quotient is rounded down, and the remainder has the divisor's sign.
int op_floor_divide(int a, int b) {
  if (b == 0) return 0;
  uint quotient = uint(abs(a)) / uint(abs(b));
  bool exact = quotient * uint(abs(b)) == uint(abs(a));
  return (a < 0) == (b < 0) ? int(quotient) : -int(quotient) - int(!exact);
}
int op_remainder(int a, int b) { return b == 0 ? 0 : a - b * op_floor_divide(a, b); }
// The remainder with the dividend's sign, by long division in base two, in which every subtraction is exact.
float op_fmod(float a, float b) {
  const uint EXPONENT = 0x7F800000u;
  uint divisor = floatBitsToUint(abs(b));
  if (!is_finite(a) || is_nan(b) || (divisor & EXPONENT) == 0) return NAN;
  precise float left = abs(a);
  while (left >= abs(b)) {
    float multiple = uintBitsToFloat(floatBitsToUint(left) & EXPONENT | divisor & ~EXPONENT);
    left -= multiple > left ? multiple / 2 : multiple;
  }
  return a < 0 ? -left : left;
}
float op_remainder(float a, float b) {
  float left = op_fmod(a, b);
  return left != 0 && (a < 0) != (b < 0) ? left + b : left;
}
float op_floor_divide(float a, float b) {
  float left = op_remainder(a, b);
  if (is_nan(left)) return b == 0 ? a / b : NAN;
  return is_finite(b) ? roundEven((a - left) / b) : -float(!is_finite(left));
}
// C's division: the quotient is rounded towards zero.
int op_trunc_divide(int a, int b) { return b == 0 ? 0 : sign(a) * sign(b) * int(uint(abs(a)) / uint(abs(b))); }
int op_fmod(int a, int b) { return b == 0 ? 0 : a - b * op_trunc_divide(a, b); }
float op_trunc_divide(float a, float b) {
  precise float quotient = a / b, better = quotient + fma(-quotient, b, a) / b;  // a GPU may make 6 / 3 less than 2
  return trunc(is_finite(better) ? better : quotient);
}

bool op_eq(float a, float b) { return a == b; }
bool op_ne(float a, float b) { return !(a == b); }
bool op_lt(float a, float b) { return a < b; }
bool op_le(float a, float b) { return a <= b; }
bool op_gt(float a, float b) { return a > b; }
bool op_ge(float a, float b) { return a >= b; }
bool op_eq(int a, int b) { return a == b; }
bool op_ne(int a, int b) { return a != b; }
bool op_lt(int a, int b) { return a < b; }
bool op_le(int a, int b) { return a <= b; }
bool op_gt(int a, int b) { return a > b; }
bool op_ge(int a, int b) { return a >= b; }
bool op_isnan(float x) { return is_nan(x); }
bool op_isfinite(float x) { return is_finite(x); }
bool op_isinf(float x) { return !is_finite(x) && !is_nan(x); }

bool op_logical_and(bool a, bool b) { return a && b; }
bool op_logical_or(bool a, bool b) { return a || b; }
bool op_logical_xor(bool a, bool b) { return a != b; }
bool op_logical_not(bool x) { return !x; }
int op_bitwise_and(int a, int b) { return a & b; }
int op_bitwise_or(int a, int b) { return a | b; }
int op_bitwise_xor(int a, int b) { return a ^ b; }
int op_bitwise_not(int x) { return ~x; }
int op_bitwise_left_shift(int a, int bits) { return uint(bits) < 32 ? a << bits : 0; }
int op_bitwise_right_shift(int a, int bits) { return a >> min(uint(bits), 31); }

float op_where(bool condition, float a, float b) { return condition ? a : b; }
int op_where(bool condition, int a, int b) { return condition ? a : b; }
bool op_where(bool condition, bool a, bool b) { return condition ? a : b; }
// An element at some place in a chunk of packed tensors, whose padding may hold anything.
float op_unpadded(float x, int place, int filled) { return place < filled ? x : 0; }

// Each `_grad` takes the result's gradient g first.
float op_abs_grad(float g, float x) { return g * op_sign(x); }
float op_square_grad(float g, float x) { return 2 * g * x; }
float op_divisor_grad(float g, float a, float b) { return -g * (a / b / b); }
float op_larger_grad(float g, float own, float other) { return own < other ? 0 : own == other ? 0.5 * g : g; }
float op_clamp_grad(float g, float x, float low, float high) { return x >= low && x <= high ? g : 0; }

// Whether x is the extreme value that a reduction found, which may be NaN.
bool op_attains(float x, float extreme) { return x == extreme || is_nan(x); }
bool op_attains(int x, int extreme) { return x == extreme; }

// Zero stays zero even if the scale is infinite, as it is for the mean loss of a batch whose labels are all ignored.
float op_scale_gradient(float gradient, float scale) { return gradient == 0 ? 0 : gradient * scale; }

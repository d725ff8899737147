// 64-bit integers, made of two 32-bit words because many GPUs have no wider type: x is the low word and y the high one,
// in two's complement, just as they lie in memory. This file comes into every shader that meets such a value.
// It is a struct so that `a + 1` does not compile: on a uvec2, that would add one to each word.
struct int64 { uint x, y; };
struct int64x4 { int64 x, y, z, w; };
const int64 ZERO64 = int64(0, 0);

uvec2 words_of(int64 a) { return uvec2(a.x, a.y); }
int64 as_int64(uvec2 words) { return int64(words.x, words.y); }
int64x4 unpack4_int64(uvec4 first, uvec4 second) {
  return int64x4(as_int64(first.xy), as_int64(first.zw), as_int64(second.xy), as_int64(second.zw));
}
// Not named `mix`: an overload would hide the conversions of GLSL's own, as in mix(0, x, 0.5).
int64x4 mix64(int64x4 a, int64x4 b, bvec4 take_b) {
  return int64x4(take_b.x ? b.x : a.x, take_b.y ? b.y : a.y, take_b.z ? b.z : a.z, take_b.w ? b.w : a.w);
}

bool is_negative(int64 a) { return int(a.y) < 0; }
bool unsigned_less(int64 a, int64 b) { return a.y == b.y ? a.x < b.x : a.y < b.y; }
// By fewer than 32 bits. Two shifts, because one by 32 is undefined.
int64 shifted_left(int64 a, int bits) { return int64(a.x << bits, a.y << bits | a.x >> 1 >> 31 - bits); }

int64 op_to_int64(int a) { return int64(a, a >> 31); }
int64 op_to_int64(bool a) { return int64(uint(a), 0); }

bool op_eq(int64 a, int64 b) { return a == b; }
bool op_ne(int64 a, int64 b) { return a != b; }
bool op_lt(int64 a, int64 b) { return a.y == b.y ? a.x < b.x : int(a.y) < int(b.y); }
bool op_le(int64 a, int64 b) { return !op_lt(b, a); }
bool op_gt(int64 a, int64 b) { return op_lt(b, a); }
bool op_ge(int64 a, int64 b) { return !op_lt(a, b); }
bool op_attains(int64 a, int64 extreme) { return a == extreme; }

int64 op_add(int64 a, int64 b) {
  uint carry, low = uaddCarry(a.x, b.x, carry);
  return int64(low, a.y + b.y + carry);
}
int64 op_sub(int64 a, int64 b) {
  uint borrow, low = usubBorrow(a.x, b.x, borrow);
  return int64(low, a.y - b.y - borrow);
}
int64 op_mul(int64 a, int64 b) {
  uint high, low;
  umulExtended(a.x, b.x, high, low);
  return int64(low, high + a.x * b.y + a.y * b.x);
}
int64 op_neg(int64 a) { return op_sub(ZERO64, a); }
int64 op_abs(int64 a) { return is_negative(a) ? op_neg(a) : a; }
int64 op_sign(int64 a) { return op_to_int64(is_negative(a) ? -1 : int(a != ZERO64)); }
int64 op_square(int64 a) { return op_mul(a, a); }
int64 op_floor(int64 a) { return a; }
int64 op_ceil(int64 a) { return a; }
int64 op_trunc(int64 a) { return a; }
int64 op_round(int64 a) { return a; }
int64 op_relu(int64 a) { return is_negative(a) ? ZERO64 : a; }
int64 op_maximum(int64 a, int64 b) { return op_lt(a, b) ? b : a; }
int64 op_minimum(int64 a, int64 b) { return op_lt(a, b) ? a : b; }
int64 op_clamp(int64 a, int64 low, int64 high) { return op_minimum(op_maximum(a, low), high); }
int64 op_where(bool condition, int64 a, int64 b) { return condition ? a : b; }
int64 op_bitwise_and(int64 a, int64 b) { return int64(a.x & b.x, a.y & b.y); }
int64 op_bitwise_or(int64 a, int64 b) { return int64(a.x | b.x, a.y | b.y); }
int64 op_bitwise_xor(int64 a, int64 b) { return int64(a.x ^ b.x, a.y ^ b.y); }
int64 op_bitwise_not(int64 a) { return int64(~a.x, ~a.y); }
int64 op_bitwise_left_shift(int64 a, int64 by) {
  int bits = int(by.x);
  return by.y != 0 || by.x > 63 ? ZERO64 : bits < 32 ? shifted_left(a, bits) : int64(0, a.x << bits - 32);
}
int64 op_bitwise_right_shift(int64 a, int64 by) {
  int bits = by.y != 0 ? 63 : int(min(by.x, 63)), high = int(a.y);
  return bits < 32 ? int64(a.x >> bits | a.y << 1 << 31 - bits, high >> bits) : op_to_int64(high >> bits - 32);
}

// Long division in base two: the dividend's bits move into the remainder, and the quotient's take their place.
int64 unsigned_divide(int64 dividend, int64 divisor) {
  if ((dividend.y | divisor.y) == 0) return int64(dividend.x / divisor.x, 0);
  int64 remainder = ZERO64;
  [[dont_unroll]] for (int bit = 0; bit < 64; bit++) {
    remainder = shifted_left(remainder, 1);
    remainder.x |= dividend.y >> 31;
    dividend = shifted_left(dividend, 1);
    if (unsigned_less(remainder, divisor)) continue;
    remainder = op_sub(remainder, divisor);
    dividend.x |= 1;
  }
  return dividend;
}
int64 op_trunc_divide(int64 a, int64 b) {
  if (b == ZERO64) return b;
  int64 quotient = unsigned_divide(op_abs(a), op_abs(b));
  return is_negative(a) == is_negative(b) ? quotient : op_neg(quotient);
}
int64 op_floor_divide(int64 a, int64 b) {
  int64 quotient = op_trunc_divide(a, b);
  bool rounded_up = b != ZERO64 && is_negative(a) != is_negative(b) && op_mul(quotient, b) != a;
  return op_sub(quotient, op_to_int64(rounded_up));
}
int64 op_fmod(int64 a, int64 b) { return b == ZERO64 ? b : op_sub(a, op_mul(b, op_trunc_divide(a, b))); }
int64 op_remainder(int64 a, int64 b) { return b == ZERO64 ? b : op_sub(a, op_mul(b, op_floor_divide(a, b))); }

int64 op_pow(int64 base, int64 exponent) {
  if (is_negative(exponent) && op_abs(base) != int64(1, 0)) return ZERO64;
  int64 result = int64(1, 0);
  for (int64 bits = op_abs(exponent); bits != ZERO64; bits = int64(bits.x >> 1 | bits.y << 31, bits.y >> 1)) {
    if ((bits.x & 1) != 0) result = op_mul(result, base);
    base = op_square(base);
  }
  return result;
}

bool op_to_bool(int64 a) { return a != ZERO64; }
int op_to_int(int64 a) { return int(a.x); }
// For a shader that takes `int` indices. A value that does not fit stays out of every range, where the low word alone
// could pass for a valid index.
int op_to_index(int64 a) { return op_to_int64(int(a.x)) == a ? int(a.x) : 0x7FFFFFFF ^ int(a.y) >> 31; }

// One word as a sort key. The low word has no sign.
int op_sort_word(int64 a, int word) { return int(word == 0 ? a.x ^ 0x80000000u : a.y); }

// The top 32 bits that count are converted. Their last one says whether any bit below them is set, so that ties are true.
float op_to_float(int64 a) {
  int64 size = op_abs(a);
  int zeros = 31 - findMSB(size.y | 1u);
  int64 top = shifted_left(size, zeros);
  float value = size.y == 0 ? float(size.x) : ldexp(float(top.y | uint(top.x != 0)), 32 - zeros);
  return is_negative(a) ? -value : value;
}
int64 op_to_int64(float a) {
  float size = trunc(abs(a)), high = floor(size / 4294967296.0);
  int64 whole = int64(uint(size - high * 4294967296.0), uint(high));
  return a < 0 ? op_neg(whole) : whole;
}

// Transcendental functions that are accurate, and defined, over all floats. GLSL's own are neither: log and pow are
// undefined below zero, tanh overflows on some devices, and sin promises nothing outside [-pi, pi].

float log_anywhere(float x) {
  if (!(x > 0) || !is_finite(x)) return x == 0 ? -INFINITY : x > 0 ? x : NAN;
  if (abs(x - 1) > 0.25) return log(x);
  // The hardware's error is absolute, which is too coarse near 1: log x = 2 atanh((x - 1) / (x + 1)).
  float s = (x - 1) / (x + 1), z = s * s;
  return 2 * s * (1 + z * (1.0 / 3 + z * (1.0 / 5 + z * (1.0 / 7))));
}

float log1p(float x) {
  if (!(abs(x) < 0.25)) return log_anywhere(1 + x);
  float s = x / (2 + x), z = s * s;
  return 2 * s * (1 + z * (1.0 / 3 + z * (1.0 / 5 + z * (1.0 / 7))));
}

float expm1(float x) {
  float series = x * (1 + x * (1.0 / 2 + x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720 + x * (1.0 / 5040)))))));
  return mix(exp(x) - 1, series, abs(x) < 0.3);
}

float sigmoid(float x) {
  float e = exp(-abs(x));  // never overflows
  float above = 1 / (1 + e);
  return is_nan(x) ? x : x < 0 ? e * above : above;
}

float tanh_anywhere(float x) {
  float e = expm1(-2 * abs(x));
  return mix(mix(-e, e, x < 0) / (e + 2), x, is_nan(x));
}

// 1 - erf(x), for x >= 0: Abramowitz and Stegun 7.1.26, whose error is below 1.5e-7.
float erfc_positive(float x) {
  float t = 1 / (1 + 0.3275911 * x);
  return t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))) * exp(-x * x);
}

float erf(float x) {
  if (!(abs(x) < 0.5)) return is_nan(x) ? x : sign(x) * (1 - erfc_positive(abs(x)));
  float z = x * x;  // the Taylor series keeps small results accurate
  return 1.1283791671 * x * (1 - z * (1.0 / 3 - z * (1.0 / 10 - z * (1.0 / 42 - z * (1.0 / 216 - z / 1320)))));
}

// A large angle as a 32-bit fraction of a turn (Payne and Hanek). x is a whole number times a power of two, which
// picks the only 64 bits of 1 / (2 pi) that matter: earlier ones give whole turns, and later ones too little.
uint fraction_of_turn(float x) {
  const uint DIGITS[] = {0u, 0x28BE60DBu, 0x9391054Au, 0x7F09D5F4u, 0x7D4D3770u, 0x36D8A566u, 0x4F10E410u, 0x7F9458EAu};
  uint bits = floatBitsToUint(x), whole = bits & 0x7FFFFFu | 0x800000u, start = (bits >> 23 & 0xFFu) - 118;
  uvec3 words = uvec3(DIGITS[start / 32], DIGITS[start / 32 + 1], DIGITS[start / 32 + 2]);
  uvec2 window = words.xy << start % 32 | words.yz >> 1 >> 31 - start % 32;
  uint carry, unused;
  umulExtended(whole, window.y, carry, unused);
  return x < 0 ? -(whole * window.x + carry) : whole * window.x + carry;
}

// Sine and cosine. Whole quarter turns are taken off with pi / 2 in pieces so short that their products are exact.
vec2 sincos(float x) {
  float turns = roundEven(x * 0.6366197724);
  precise float r = x - turns * 1.5703125 - turns * 4.825592041015625e-4 - turns * 1.2665987014770508e-6
                    - turns * 9.920935184482005e-10;
  if (abs(x) > 32768) {
    uint fraction = fraction_of_turn(x), quarters = (fraction + (1u << 29)) >> 30;
    turns = quarters;
    r = int(fraction - (quarters << 30)) * 1.4629180792671596e-9;
  }
  float z = r * r;
  vec2 near = vec2(r * (1 - z / 6 * (1 - z / 20 * (1 - z / 42 * (1 - z / 72)))),
                   1 - z / 2 * (1 - z / 12 * (1 - z / 30 * (1 - z / 56))));
  int quarter = int(turns);
  if ((quarter & 1) != 0) near = vec2(near.y, -near.x);
  return !is_finite(x) ? vec2(NAN) : (quarter & 2) != 0 ? -near : near;
}

float power(float base, float exponent) {
  if (exponent == 0 || base == 1) return 1;
  if (is_nan(base) || is_nan(exponent)) return NAN;
  bool whole = exponent == floor(exponent);
  if (whole && abs(exponent) <= 16) {  // by squaring, so that small powers of whole numbers are exact
    float result = 1;
    [[unroll]] for (int bit = 0; bit < 5; bit++, base *= base)
      if ((int(abs(exponent)) >> bit & 1) != 0) result *= base;
    return exponent < 0 ? 1 / result : result;
  }
  float size = abs(base) == 1 ? 1 : exp(exponent * log_anywhere(abs(base)));
  if (base >= 0 || (!whole && !is_finite(base))) return size;
  return !whole ? NAN : fract(exponent / 2) > 0 ? -size : size;
}

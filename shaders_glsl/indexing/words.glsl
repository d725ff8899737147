// A scatter's source as one 32-bit word, which integer atomics can work on. Zero stands for no source.
#include "reduce/combine.glsl"

const bool IS_SUM = OVERWRITE == 0 && OPERATION == 0, FIXED_POINT = IS_SUM && IS_FLOAT != 0;

// Numbers in the order in which values win a maximum or a minimum, with NaN on top, and the way back.
const uint FLIP = OPERATION == 2 ? ~0u : 0, SIGN = 1u << 31;
uint rank(int x) { return x ^ SIGN ^ FLIP; }
uint rank(float x) { return is_nan(x) ? ~0u : floatBitsToUint(x) ^ (floatBitsToInt(x) >> 31 | SIGN) ^ FLIP; }
VALUE ranked(uint r) {
  r ^= FLIP;
  return IS_FLOAT != 0 ? VALUE(uintBitsToFloat(r >= SIGN ? r ^ SIGN : ~r)) : VALUE(int(r ^ SIGN));
}

// Unless the words are summed, the highest wins.
uint word_of(VALUE value, uint position) {
  if (!IS_SUM) return OVERWRITE != 0 ? position + 1 : rank(value);
  return FIXED_POINT ? floatBitsToUint(float(value)) : uint(value);
}

uvec4 merged(uvec4 a, uvec4 b) {
  return FIXED_POINT ? floatBitsToUint(uintBitsToFloat(a) + uintBitsToFloat(b)) : IS_SUM ? a + b : max(a, b);
}

// Counter-based random numbers: a value is a hash of its position and a key, so it needs no state on the device and
// does not depend on which thread makes it. The hash is Philox 2x32 with ten rounds (Salmon and others, 2011).
#include "math.glsl"

uvec2 philox(int position, int seed, int draw) {
  uvec2 counter = uvec2(position, draw);
  uint key = uint(seed);
  [[unroll]] for (uint round = 0; round < 10; round++, key += 0x9E3779B9u) {
    uint high, low;
    umulExtended(counter.x, 0xD256D193u, high, low);
    counter = uvec2(high ^ key ^ counter.y, low);
  }
  return counter;
}

// In [0, 1), in steps of 2^-bits: the result's type must not round it up to 1.
#pragma op costly
float op_uniform(int position, int seed, int draw, int bits) {
  return float(philox(position, seed, draw).x >> 32 - bits) / float(1 << bits);
}

// The Box-Muller transform.
#pragma op costly
float op_normal(int position, int seed, int draw) {
  vec2 u = (vec2(philox(position, seed, draw) >> 9) + 0.5) / 8388608.0;
  return sqrt(-2 * log_anywhere(u.x)) * cos(6.283185307 * (u.y - 0.5));
}

// In [0, range): the top word of a 64-bit random fraction times the range.
#pragma op costly
int op_below(int position, int seed, int draw, int range) {
  uvec2 bits = philox(position, seed, draw);
  uint high, middle, carried, low, carry;
  umulExtended(bits.x, uint(range), high, middle);
  umulExtended(bits.y, uint(range), carried, low);
  uaddCarry(middle, carried, carry);
  return int(high + carry);
}

// 32 random bits, from the low or the high word.
#pragma op costly
int op_random_word(int position, int seed, int draw, int word) { return int(philox(position, seed, draw)[word]); }

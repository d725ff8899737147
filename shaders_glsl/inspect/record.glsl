// A tensor's record of integers. Atomics fill it, and with integers their order cannot matter.
//
//   [0] ~lowest key   [1] highest key   [2] NaNs   [3] +infs   [4] -infs   [5] zeros   [8...] the histogram's counts
//
// A key is an integer that sorts as its value does. Comparing keys is exact even for the denormal floats that a GPU's
// arithmetic may flush to zero. The first two words start as LEAST, and the rest as zero.
// A record starts where its binding does, so its words need no address.
const uint NOT_LOWEST = 0, HIGHEST = 1, NANS = 2, ZEROS = 5, HEADER = 8;
const int LEAST = -2147483647 - 1;

int mirrored(int bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; }  // negative floats sort backwards
int key_of(float x) { return mirrored(floatBitsToInt(x)); }
int key_of(int x) { return x; }
float float_of(int key) { return intBitsToFloat(mirrored(key)); }

#if IS_FLOAT
#define VALUE4 vec4
#else
#define VALUE4 ivec4
#endif

// An integer that sorts as x does. NaN comes last, and the two zeros are equal.
int op_sort_key(float x) {
  int bits = floatBitsToInt(x);
  return is_nan(x) ? 0x7FFFFFFF : bits < 0 ? -(bits & 0x7FFFFFFF) : bits;
}

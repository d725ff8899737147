// What a reduction, a scan or a scatter computes over values of type VALUE. OPERATION is 0 for the sum, 1 the maximum,
// 2 the minimum, 3 the product and 4 the logarithm of the sum of exponentials.
#if IS_FLOAT
const float LOWEST = -1.0 / 0.0, HIGHEST = 1.0 / 0.0, ZERO = 0, ONE = 1;
#elif IS_INT64
const int64 LOWEST = int64(0, 0x80000000u), HIGHEST = int64(~0u, 0x7FFFFFFF), ZERO = ZERO64, ONE = int64(1, 0);
#else
const int LOWEST = int(0x80000000u), HIGHEST = 0x7FFFFFFF, ZERO = 0, ONE = 1;
#endif

const VALUE IDENTITY = OPERATION == 0 ? ZERO : OPERATION == 2 ? HIGHEST : OPERATION == 3 ? ONE : LOWEST;
const VALUE4 IDENTITY4 = FOUR(VALUE4, IDENTITY);

#if IS_INT64
VALUE4 or_identity(VALUE4 values, bvec4 counts) { return mix64(IDENTITY4, values, counts); }
#else
VALUE4 or_identity(VALUE4 values, bvec4 counts) { return mix(IDENTITY4, values, counts); }
#endif

#if IS_INT64 && SUBGROUP_SIZE
int64 subgroupShuffleXor(int64 a, uint mask) { return as_int64(subgroupShuffleXor(words_of(a), mask)); }
#endif

VALUE combine(VALUE a, VALUE b) {
#if OPERATION == 4
  float larger = op_maximum(a, b);
  return is_finite(larger) ? larger + log(1 + exp(-abs(a - b))) : larger;
#elif OPERATION == 3
  return op_mul(a, b);
#else
  return OPERATION == 0 ? op_add(a, b) : OPERATION == 1 ? op_maximum(a, b) : op_minimum(a, b);
#endif
}
VALUE4 combine(VALUE4 a, VALUE4 b) { return EACH2(VALUE4, combine, a, b); }

// For a shader that serves floats and every kind of integer alike, as VALUE and four of them as VALUE4.
// 64-bit integers have no operators, so sums go through op_add.
#if IS_INT64
const VALUE4 ZERO4 = FOUR(VALUE4, ZERO64);
#else
const VALUE4 ZERO4 = VALUE4(0);
#endif

VALUE4 add4(VALUE4 a, VALUE4 b) { return EACH2(VALUE4, op_add, a, b); }

// What a reduction computes: OPERATION (0 sum, 1 maximum, 2 minimum) over values of type VALUE.
#if IS_FLOAT
const float LOWEST = -1.0 / 0.0, HIGHEST = 1.0 / 0.0;
#elif IS_INT64
const int64 LOWEST = int64(0, 0x80000000u), HIGHEST = ~LOWEST;
#else
const int LOWEST = int(0x80000000u), HIGHEST = 0x7FFFFFFF;
#endif

const VALUE IDENTITY = OPERATION == 0 ? VALUE(0) : OPERATION == 1 ? LOWEST : HIGHEST;
const VALUE4 IDENTITY4 = FOUR(VALUE4, IDENTITY);

VALUE combine(VALUE a, VALUE b) {
  return OPERATION == 0 ? op_add(a, b) : OPERATION == 1 ? op_maximum(a, b) : op_minimum(a, b);
}
VALUE4 combine(VALUE4 a, VALUE4 b) { return EACH2(VALUE4, combine, a, b); }

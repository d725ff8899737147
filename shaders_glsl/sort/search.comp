// places[line, i] = how many of the line's sorted keys are below values[line, i], or with RIGHT not above it.
// One thread searches for one value, by bisection. NaN counts as the largest.
layout(local_size_x = THREADS) in;

constant uint lines, size, count;
input reused VALUE keys[lines][size];
input VALUE values[lines][count];
output int places[lines][count];

bool comes_before(VALUE key, VALUE value) {
#if IS_FLOAT
  if (is_nan(value) || is_nan(key)) return RIGHT != 0 ? is_nan(value) : !is_nan(key);
#endif
  return RIGHT != 0 ? op_le(key, value) : op_lt(key, value);
}

void main() {
  uint n = workgroup.x * THREADS + thread, line = n / count, below = 0;
  if (line >= lines) return;
  VALUE value = load_values(line, n % count);
  for (uint step = size > 0 ? 1u << findMSB(size) : 0; step > 0; step /= 2)
    if (below + step <= size && comes_before(load_keys(line, below + step - 1), value)) below += step;
  store_places(line, n % count, int(below));
}

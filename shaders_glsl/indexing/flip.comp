// y[a, row, b, column] = x[a, rows - 1 - row, b, column], and with FLIP_COLUMNS the columns are reversed too.
// One thread writes four neighbouring columns. If x is transposed, neighbouring threads take BAND neighbouring lines,
// so that both the reads and the writes use whole sectors of memory.
layout(local_size_x = THREADS) in;

constant uint outer, rows, inner, columns;
input VALUE x[outer][rows][inner][columns];
output VALUE y[outer][rows][inner][columns];

void main() {
  uint vectors = ceil_div(columns, 4), n = workgroup.x * THREADS + thread;
  uint column = n / BAND % vectors * 4, line = n / BAND / vectors * BAND + n % BAND;
  uint b = line % inner, row = line / inner % rows, a = line / inner / rows, mirror = rows - 1 - row;
  if (a >= outer) return;
  VALUE4 value;
  if (FLIP_COLUMNS == 0) {
    value = load4_x(a, mirror, b, column);
  } else if (columns % 4 == 0) {
    value = load4_x(a, mirror, b, columns - 4 - column);
    value = VALUE4(value.w, value.z, value.y, value.x);
  } else {
    uvec4 from = columns - min(column + uvec4(1, 2, 3, 4), columns);
    value = VALUE4(load_x(a, mirror, b, from.x), load_x(a, mirror, b, from.y),
                   load_x(a, mirror, b, from.z), load_x(a, mirror, b, from.w));
  }
  store4_y(a, row, b, column, value);
}

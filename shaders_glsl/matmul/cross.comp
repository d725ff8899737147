// y[line, :, j] = the cross product of a[line, :, j] and b[line, :, j]. One thread makes all three components.
layout(local_size_x = THREADS) in;

constant uint lines, inner;
input VALUE a[lines][3][inner];
input VALUE b[lines][3][inner];
output VALUE y[lines][3][inner];

void main() {
  uint n = workgroup.x * THREADS + thread, line = n / inner, j = n % inner;
  if (line >= lines) return;
  VALUE u[3], v[3];
  [[unroll]] for (uint i = 0; i < 3; i++) u[i] = load_a(line, i, j), v[i] = load_b(line, i, j);
  [[unroll]] for (uint i = 0; i < 3; i++) {
    uint next = (i + 1) % 3, last = (i + 2) % 3;
    store_y(line, i, j, op_sub(op_mul(u[next], v[last]), op_mul(u[last], v[next])));
  }
}

// y[line, :, j] = the cross product of a[line, :, j] and b[line, :, j]. One thread makes one component.
layout(local_size_x = THREADS) in;

constant uint lines, inner;
input reused VALUE a[lines][3][inner];
input reused VALUE b[lines][3][inner];
output VALUE y[lines][3][inner];

void main() {
  uint n = workgroup.x * THREADS + thread, line = n / inner / 3, i = n / inner % 3, j = n % inner;
  if (line >= lines) return;
  uint next = (i + 1) % 3, last = (i + 2) % 3;
  store_y(line, i, j, op_sub(op_mul(load_a(line, next, j), load_b(line, last, j)),
                             op_mul(load_a(line, last, j), load_b(line, next, j))));
}

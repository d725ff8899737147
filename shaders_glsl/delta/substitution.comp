// x = (I - A)^-1 y by forward substitution, where A is the strictly lower triangle of a:
//
//   x_i = y_i + sum over j < i of A[i][j] x_j
//
// With TRANSPOSED it is x = (I - A^T)^-1 y, from the last row up, which is the gradient.
//
// A workgroup owns LANES vec4s of columns of one system, and each thread four rows of one vec4. In each step the
// owners of the next four rows finish them, and the owners of all later rows add their terms for those.
layout(local_size_x = LANES, local_size_y = STEPS) in;

constant uint systems, size, columns;
input reused float a[systems][size][size];
input float y[systems][size][columns];
output float x[systems][size][columns];

shared mat4 finished[2][LANES];  // double buffering, so that one barrier a step is enough

// Element [i][j] is the weight of row 4 * from + j in row 4 * to + i.
mat4 weights(uint to, uint from) {
  uint row = 4 * (TRANSPOSED != 0 ? from : to), column = 4 * (TRANSPOSED != 0 ? to : from);
  mat4 tile;
  [[unroll]] for (uint i = 0; i < 4; i++) tile[i] = row + i < size ? load4_a(workgroup.y, row + i, column) : vec4(0);
  return TRANSPOSED != 0 ? transpose(tile) : tile;
}

uint in_order(uint n, uint count) { return TRANSPOSED != 0 ? count - 1 - n : n; }

void main() {
  uint lane = thread % LANES, own_step = thread / LANES, own = in_order(own_step, STEPS);
  uint column = 4 * (workgroup.x * LANES + lane);
  mat4 rows;
  [[unroll]] for (uint i = 0; i < 4; i++)
    rows[i] = 4 * own + i < size && column < columns ? load4_y(workgroup.y, 4 * own + i, column) : vec4(0);

  [[dont_unroll]] for (uint step = 0; step < STEPS; step++) {
    mat4 tile = step <= own_step ? weights(own, in_order(step, STEPS)) : mat4(0);
    if (step == own_step) {
      [[unroll]] for (uint i = 1; i < 4; i++)
        [[unroll]] for (uint j = 0; j < i; j++)
          rows[in_order(i, 4)] += tile[in_order(i, 4)][in_order(j, 4)] * rows[in_order(j, 4)];
      finished[step % 2][lane] = rows;
    }
    barrier();
    if (step < own_step) rows += finished[step % 2][lane] * tile;
  }
  [[unroll]] for (uint i = 0; i < 4; i++)
    if (4 * own + i < size && column < columns) store4_x(workgroup.y, 4 * own + i, column, rows[i]);
}

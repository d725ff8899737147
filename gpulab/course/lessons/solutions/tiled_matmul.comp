// c = a @ b. A workgroup makes one tile of c, and walks along k with a tile of a and a tile of b.
#define TILE 16
layout(local_size_x = TILE, local_size_y = TILE) in;
input float a[m][k], b[k][n];
output float c[m][n];
threads n, m;
flops 2 * m * n * k;
shared float a_tile[TILE][TILE], b_tile[TILE][TILE];

void main() {
  uint row = gl_GlobalInvocationID.y, column = gl_GlobalInvocationID.x;
  uint down = gl_LocalInvocationID.y, across = gl_LocalInvocationID.x;

  float sum = 0;
  for (uint first = 0; first < k; first += TILE) {
    // A thread outside c still loads for the others. Zeros past the edges add nothing.
    a_tile[down][across] = row < m && first + across < k ? a(row, first + across) : 0;
    b_tile[down][across] = first + down < k && column < n ? b(first + down, column) : 0;
    barrier();  // the tiles are whole

    for (uint j = 0; j < TILE; j++) sum += a_tile[down][j] * b_tile[j][across];
    barrier();  // all are done with them
  }
  if (row < m && column < n) c(row, column) = sum;
}

// y(c, r) = x(r, c). A workgroup turns one block in shared memory, so that it reads and writes along rows.
#define TILE 32
#define STEP 4
layout(local_size_x = TILE, local_size_y = STEP) in;
input float x[rows][columns];
output float y[columns][rows];
groups ceil_div(columns, TILE), ceil_div(rows, TILE);
shared float tile[TILE][TILE];

void main() {
  uint top = gl_WorkGroupID.y * TILE, left = gl_WorkGroupID.x * TILE;
  uint lane = gl_LocalInvocationID.x;  // the last index in both tensors

  for (uint j = gl_LocalInvocationID.y; j < TILE; j += STEP) {
    if (top + j < rows && left + lane < columns) tile[j][lane] = x(top + j, left + lane);
  }
  barrier();  // a thread writes out what others have read in

  for (uint j = gl_LocalInvocationID.y; j < TILE; j += STEP) {
    if (left + j < columns && top + lane < rows) y(left + j, top + lane) = tile[lane][j];
  }
}

// gap(r, c) = (a[r] - b[c])^2, with a thread for each cell.
layout(local_size_x = 32, local_size_y = 4) in;
input float a[rows], b[columns];
output float gap[rows][columns];
threads columns, rows;

void main() {
  uint r = gl_GlobalInvocationID.y, c = gl_GlobalInvocationID.x;
  // Each axis has its own check: a spare column would land in the next row.
  if (r >= rows || c >= columns) return;
  float difference = a[r] - b[c];
  gap(r, c) = difference * difference;
}

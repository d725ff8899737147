// y(r, c) = gain[r] * x(r, c), with a workgroup for each row.
#define THREADS 64
layout(local_size_x = THREADS) in;
input float x[rows][d], gain[rows];
output float y[rows][d];
groups rows;

void main() {
  uint r = gl_WorkGroupID.x, t = gl_LocalInvocationID.x;
  float g = gain[r];
  // At each turn, neighbouring threads are at neighbouring columns.
  for (uint c = t; c < d; c += THREADS) y(r, c) = g * x(r, c);
}

"""Kernels that the tests share."""

SAXPY = """#version 450
layout(local_size_x = 64) in;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) buffer Y { float y[]; };
layout(push_constant) uniform Constants { float a; uint n; };
void main() {
  uint i = gl_GlobalInvocationID.x;
  if (i < n) y[i] = a * x[i] + y[i];
}
"""
SCALE = "input float x[n]; output float y[n]; constant float a = 2.0; y[i] = a * x[i];"
NAIVE = """input float a[m][k], b[k][n];
output float c[m][n];
flops 2 * m * n * k;
float sum = 0;
for (uint j = 0; j < k; j++) sum += a(row, j) * b(j, column);
c[i] = sum;
"""
TILED = """#define TILE 8
layout(local_size_x = TILE, local_size_y = TILE) in;
input float a[m][k], b[k][n];
output float c[m][n];
shared float left[TILE][TILE], right[TILE][TILE];
void main() {
  uint x = gl_LocalInvocationID.x, y = gl_LocalInvocationID.y;
  uint column = gl_GlobalInvocationID.x, row = gl_GlobalInvocationID.y;
  float sum = 0;
  for (uint start = 0; start < k; start += TILE) {
    left[y][x] = row < m && start + x < k ? a(row, start + x) : 0;
    right[y][x] = start + y < k && column < n ? b(start + y, column) : 0;
    barrier();  // loaded
    for (uint j = 0; j < TILE; j++) sum += left[y][j] * right[j][x];
    barrier();  // used
  }
  if (row < m && column < n) c(row, column) = sum;
}
"""
SNAKE = """input float x[rows][d], alpha[d];
output float y[rows][d];
constant float gain = 1.0;
float s = sin(alpha[column] * x[i]);
y[i] = x[i] + gain * s * s;
"""
SNAKE_BACKWARD = """input float x[rows][d], alpha[d], grad_y[rows][d];
output float grad_x[rows][d], grad_alpha[rows][d];
constant float gain;
float slope = gain * sin(2 * alpha[column] * x[i]);
grad_x[i] = grad_y[i] * (1 + alpha[column] * slope);
grad_alpha[i] = grad_y[i] * x[i] * slope;
"""
TRANSPOSE = """layout(local_size_x = 32, local_size_y = 4) in;
input float x[rows][columns];
output float y[columns][rows];
groups ceil_div(columns, 32), ceil_div(rows, 32);
#define PAD 0
shared float tile[32][32 + PAD];
void main() {
  uvec2 t = gl_LocalInvocationID.xy, from = workgroup.xy * 32 + t, to = workgroup.yx * 32 + t;
  for (uint j = 0; j < 32; j += 4)
    if (from.x < columns && from.y + j < rows) tile[t.y + j][t.x] = x(from.y + j, from.x);
  barrier();
  for (uint j = 0; j < 32; j += 4)
    if (to.x < rows && to.y + j < columns) y(to.y + j, to.x) = tile[t.x][t.y + j];
}"""

// y = a + t * (b - a), with a thread for each element.
layout(local_size_x = 64) in;
input float a[n], b[n];
constant float t;
output float y[n];
threads n;

void main() {
  uint i = gl_WorkGroupID.x * gl_WorkGroupSize.x + gl_LocalInvocationID.x;
  if (i >= n) return;  // the last workgroup may have threads to spare
  float start = a[i];
  y[i] = start + t * (b[i] - start);
}

// energy[r] = the sum of x(r, c)^2, with a workgroup for each row.
#define THREADS 128
layout(local_size_x = THREADS) in;
input float x[rows][d];
output float energy[rows];
groups rows;
shared float partial[THREADS];

void main() {
  uint r = gl_WorkGroupID.x, t = gl_LocalInvocationID.x;

  float sum = 0;  // a thread with no column brings zero
  for (uint c = t; c < d; c += THREADS) {
    float value = x(r, c);
    sum += value * value;
  }
  partial[t] = sum;

  for (uint gap = THREADS / 2; gap > 0; gap /= 2) {
    barrier();  // outside the `if`, so that every thread reaches it
    if (t < gap) partial[t] += partial[t + gap];
  }
  if (t == 0) energy[r] = partial[0];  // thread 0 wrote that itself, and needs no barrier
}

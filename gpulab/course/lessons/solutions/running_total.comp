// y(r, c) = x(r, 0) + ... + x(r, c). A workgroup scans its row one chunk at a time.
#define THREADS 128
layout(local_size_x = THREADS) in;
input float x[rows][d];
output float y[rows][d];
groups rows;
shared float chunk[THREADS];

void main() {
  uint r = gl_WorkGroupID.x, t = gl_LocalInvocationID.x;
  float carry = 0;  // the total of the chunks before this one

  // The loop counts chunks, not this thread's columns, so that all threads pass the same barriers.
  for (uint first = 0; first < d; first += THREADS) {
    uint c = first + t;
    float total = c < d ? x(r, c) : 0;
    chunk[t] = total;
    barrier();

    for (uint reach = 1; reach < THREADS; reach *= 2) {
      if (t >= reach) total += chunk[t - reach];
      barrier();  // all have read the old totals
      chunk[t] = total;
      barrier();  // all have written the new ones
    }

    if (c < d) y(r, c) = carry + total;
    carry += chunk[THREADS - 1];
    barrier();  // all have the carry, so the next chunk may overwrite it
  }
}

// y[i] = the mean of x[i - 7] to x[i]. A workgroup copies its stretch of x, and the halo before it, into a tile.
#define THREADS 128
#define WINDOW 8
#define HALO (WINDOW - 1)
layout(local_size_x = THREADS) in;
input float x[n];
output float y[n];
threads n;
shared float tile[THREADS + HALO];

void main() {
  uint t = gl_LocalInvocationID.x, first = gl_WorkGroupID.x * THREADS;

  // tile[j] is x[first + j - HALO]. The tile is longer than the workgroup, so the first threads copy twice.
  for (uint j = t; j < THREADS + HALO; j += THREADS) {
    bool exists = first + j >= HALO && first + j - HALO < n;
    tile[j] = exists ? x[first + j - HALO] : 0;
  }
  barrier();

  if (first + t >= n) return;  // only now, with the barrier behind it
  float sum = 0;
  for (uint j = 0; j < WINDOW; j++) sum += tile[t + j];
  y[first + t] = sum / WINDOW;
}

// counts[k] += how many labels are k. Each workgroup counts in private, and then adds its totals.
#define THREADS 256
#define BINS 16
layout(local_size_x = THREADS) in;
input int labels[n];
inout int counts[16];
threads n;
shared int votes[BINS];

void main() {
  uint i = gl_GlobalInvocationID.x, t = gl_LocalInvocationID.x;
  if (t < BINS) votes[t] = 0;
  barrier();  // nobody votes before the bins are empty

  if (i < n) atomicAdd(votes[labels[i]], 1);
  barrier();  // nobody reads a bin before all have voted

  if (t < BINS) atomicAdd(counts[t], votes[t]);  // other workgroups add here too
}

// y = softmax(x) along each row, in two passes. A pair (top, sum) stands for some elements: top is their maximum,
// and sum adds up exp(x - top).
#define THREADS 128
layout(local_size_x = THREADS) in;
input float x[rows][d];
output float y[rows][d];
groups rows;
shared float tops[THREADS], sums[THREADS];
const float LOWEST = -3e38;

// Takes a second pair into the first. Both sums are rescaled to the greater maximum, so no exp exceeds 1.
void join(inout float top, inout float sum, float other_top, float other_sum) {
  float greater = max(top, other_top);
  sum = sum * exp(top - greater) + other_sum * exp(other_top - greater);
  top = greater;
}

void main() {
  uint r = gl_WorkGroupID.x, t = gl_LocalInvocationID.x;

  float top = LOWEST, sum = 0;
  for (uint c = t; c < d; c += THREADS) join(top, sum, x(r, c), 1);  // one element is the pair (x, 1)
  tops[t] = top;
  sums[t] = sum;
  barrier();

  for (uint gap = THREADS / 2; gap > 0; gap /= 2) {
    if (t < gap) {
      join(top, sum, tops[t + gap], sums[t + gap]);
      tops[t] = top;
      sums[t] = sum;
    }
    barrier();
  }

  top = tops[0];
  sum = sums[0];
  for (uint c = t; c < d; c += THREADS) y(r, c) = exp(x(r, c) - top) / sum;
}

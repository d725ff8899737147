// The second pass of a tensor's statistics: the histogram, mean and squared deviations of its finite values.
//
// The first pass found the range. Floats are scaled by a power of two into [-4, 4], so that the squares of exploding
// and vanishing gradients neither overflow nor underflow; integers are counted from the lowest. Moments are merged as in
// the parallel form of Welford's algorithm,
//
//   n = na + nb        mean = mean_a + d nb / n        squares = squares_a + squares_b + d^2 na nb / n
//
// with d = mean_b - mean_a, which never subtracts two large sums. One thread takes every (groups * THREADS)-th vec4.
// Each workgroup leaves the bits of its (n, mean, squares) in `moments`, and the host merges those.
layout(local_size_x = THREADS) in;

constant uint count, groups, words;
input VALUE x[count];
inout raw int record[words];
output int moments[groups][3];

#include "inspect/record.glsl"
#define TEAM THREADS
#include "team.glsl"

vec3 merged(vec3 a, vec3 b) {
  float n = a.x + b.x, fraction = n == 0 ? 0 : b.x == n ? 1 : b.x / n, d = b.y - a.y;
  return vec3(n, a.y + d * fraction, a.z + b.z + d * d * a.x * fraction);
}
TEAM_REDUCTION(vec3, team_merged, merged)

shared int histogram[BINS];

void main() {
  if (thread < BINS) histogram[thread] = 0;
  barrier();

  int lowest = ~data_record[NOT_LOWEST], highest = data_record[HIGHEST];
#if IS_FLOAT
  uint exponent = max(floatBitsToUint(float_of(lowest)) << 1, floatBitsToUint(float_of(highest)) << 1) >> 24;
  float scale = uintBitsToFloat(254 - clamp(exponent, 1, 253) << 23);
  float low = float_of(lowest) * scale, high = float_of(highest) * scale;
  float bins_per_unit = high > low ? BINS / (high - low) : 0;
#else
  uint width = uint(highest - lowest) / BINS + 1;
#endif

  vec3 own = vec3(0);
  for (uint first = 4 * (workgroup.x * THREADS + thread); first < count; first += 4 * THREADS * groups) {
    VALUE4 four = load4_x(first);
    [[unroll]] for (uint e = 0; e < 4; e++) {
      if (first + e >= count) continue;
#if IS_FLOAT
      if (!is_finite(four[e])) continue;
      float value = four[e] * scale;
      uint bin = uint(max(value - low, 0) * bins_per_unit);
#else
      float value = float(uint(four[e] - lowest));
      uint bin = uint(four[e] - lowest) / width;
#endif
      atomicAdd(histogram[min(bin, BINS - 1)], 1);
      own = merged(own, vec3(1, value, 0));
    }
  }
  vec3 total = team_merged(own);
  barrier();
  if (thread < BINS && histogram[thread] != 0) atomicAdd(data_record[HEADER + thread], histogram[thread]);
  if (thread == 0) {
    [[unroll]] for (uint part = 0; part < 3; part++) store_moments(workgroup.x, part, floatBitsToInt(total[part]));
  }
}

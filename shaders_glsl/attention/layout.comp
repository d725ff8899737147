// Asks the driver how it deals a cooperative matrix out among the lanes of a subgroup.
//
// One subgroup loads a matrix whose elements are their own positions, once as an accumulator and once as a left
// operand, and each lane reports what it got: places[use][lane][element], or -1 past its last element.
layout(local_size_x = SUBGROUP_SIZE) in;

#include "matrix_types.glsl"

output float places[2][LANES][MOST];

const uint COUNT = MMA_M * MMA_N;
shared uvec4 floats[COUNT / 4], halves[COUNT / 8];

void main() {
  const vec4 RAMP = vec4(0, 1, 2, 3);
  for (uint n = thread; n < COUNT / 4; n += SUBGROUP_SIZE) floats[n] = floatBitsToUint(4 * n + RAMP);
  for (uint n = thread; n < COUNT / 8; n += SUBGROUP_SIZE)
    halves[n] = uvec4(pack4_half(8 * n + RAMP), pack4_half(8 * n + 4 + RAMP));
  barrier();
  MatrixSum sum;
  MatrixA left;
  coopMatLoad(sum, floats, 0, MMA_N / 4, ROW_MAJOR);
  coopMatLoad(left, halves, 0, MMA_K / 8, ROW_MAJOR);
  [[unroll]] for (int e = 0; e < MOST; e++) {
    store_places(0, thread, e, e < sum.length() ? sum[e % sum.length()] : -1);
    store_places(1, thread, e, e < left.length() ? float(left[e % left.length()]) : -1);
  }
}

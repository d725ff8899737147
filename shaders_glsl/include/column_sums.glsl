// The first pass of a batch or group norm, taken over by the shader that makes its input, which saves a barrier and a
// read of that input. Where fusion does this, it defines COLUMN_SUMS, and the shader's store hands each vec4 to `tap`.
//
// A thread must keep to the same four columns. The workgroup's rows are one of `row_parts`, for which it stores:
//
//   forward (COLUMN_SUMS is MOMENTS):  the count, the mean and the squared deviations of x
//   backward:                          the sums of g and of g (x - mean)
constant uint row_parts, tapped_columns;
output float part_counts[row_parts];
output float part_firsts[row_parts][tapped_columns];
output float part_seconds[row_parts][tapped_columns];

#ifdef COLUMN_SUMS
#include "norm/parts.glsl"

Deviations tapped = Deviations(0, vec4(0), vec4(0), vec4(0));

void tap(vec4 x) {
  if (tapped.count == 0) tapped.shift = x;
  add_value(tapped, x, true);
}
void tap(vec4 g, vec4 x, vec4 mean) { tapped.sum += g, tapped.squares += g * (x - mean); }

// A subgroup is `width` lanes wide from `first_column` on. So many `peers`, `gap` subgroups apart, have those columns.
// Every thread of the workgroup must call this. It passes three words for each of those lanes through `tiles`.
void store_column_sums(uint part, uint first_column, uint width, uint gap, uint peers) {
  Moments own = COLUMN_SUMS == MOMENTS ? moments_of(tapped) : Moments(0, tapped.sum, tapped.squares);
  uint lane = gl_SubgroupInvocationID, at = 3 * (gl_SubgroupID * width + lane), column = first_column + 4 * lane;
  [[unroll]] for (uint mask = width; mask < SUBGROUP_SIZE; mask *= 2) {
    own = joined(own, Moments(subgroupShuffleXor(own.count, mask), subgroupShuffleXor(own.mean, mask),
                              subgroupShuffleXor(own.squares, mask)));
  }
  barrier();
  if (lane < width) {
    tiles[at] = floatBitsToUint(own.mean), tiles[at + 1] = floatBitsToUint(own.squares);
    if (COLUMN_SUMS == MOMENTS) tiles[at + 2].x = floatBitsToUint(own.count);
  }
  barrier();
  if (gl_SubgroupID / gap % peers != 0 || lane >= width || column >= tapped_columns) return;
  [[dont_unroll]] for (uint peer = 1; peer < peers; peer++) {
    at += 3 * gap * width;
    own = joined(own, Moments(uintBitsToFloat(tiles[at + 2].x), uintBitsToFloat(tiles[at]), uintBitsToFloat(tiles[at + 1])));
  }
  if (column == 0) store_part_counts(part, own.count);
  store4_part_firsts(part, column, own.mean);
  store4_part_seconds(part, column, own.squares);
}
#endif

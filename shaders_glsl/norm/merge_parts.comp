// Joins every EACH parts that column_sums.glsl has left, where they are too many for each workgroup of the second pass
// to read. One thread makes four columns of one new part.
layout(local_size_x = THREADS) in;

constant uint samples, parts, fewer_parts, columns;
input reused float counts[parts];
input float firsts[samples][parts][columns];
input float seconds[samples][parts][columns];
output float part_counts[fewer_parts];
output float part_firsts[samples][fewer_parts][columns];
output float part_seconds[samples][fewer_parts][columns];

#include "norm/parts.glsl"

void main() {
  uint n = workgroup.x * THREADS + thread, vectors = ceil_div(columns, 4), z = workgroup.y;
  uint part = n / vectors, column = n % vectors * 4;
  if (part >= fewer_parts) return;
  Moments own = Moments(0, vec4(0), vec4(0));
  UNROLLED for (uint each = 0; each < EACH; each++) {
    uint i = min(part * EACH + each, parts - 1);  // no branch stands between the loads, so they are in flight together
    Moments both = joined(own, Moments(load_counts(i), load4_firsts(z, i, column), load4_seconds(z, i, column)));
    if (part * EACH + each < parts) own = both;
  }
  if (column == 0 && z == 0) store_part_counts(part, own.count);
  store4_part_firsts(z, part, column, own.mean);
  store4_part_seconds(z, part, column, own.squares);
}

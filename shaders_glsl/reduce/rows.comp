// y[row, part] = the sum, product or extreme of one part of the row x[row, :], which runs along memory.
//
// TEAM threads share a part, each taking every TEAM-th vec4. Short rows get few threads, so that a workgroup takes
// many. A few long rows are cut into parts of `part_size` elements, and a second pass reduces those.
layout(local_size_x = THREADS) in;

constant uint rows, size, parts, part_size;
input VALUE x[rows][size];
output VALUE y[rows][parts];

#include "reduce/combine.glsl"
#include "team.glsl"
TEAM_REDUCTION(VALUE, team_combine, combine)

void main() {
  uint row = team_row(), lane = team_lane(), part = workgroup.y;
  uint end = row < rows ? min(size, (part + 1) * part_size) : 0;
  VALUE4 total = IDENTITY4;
  for (uint first = part * part_size + 4 * lane; first < end; first += 4 * TEAM * UNROLL) {
    [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {  // several loads in flight hide their latency
      uint i = first + 4 * TEAM * ahead;
      total = combine(total, or_identity(load4_x(row, i < end ? i : first), inside(i, end)));
    }
  }
  VALUE result = team_combine(combine(combine(total.x, total.y), combine(total.z, total.w)));
  if (lane == 0 && row < rows) store_y(row, part, result);
}

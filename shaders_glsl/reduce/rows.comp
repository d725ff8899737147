// y[row, part] = the sum, maximum or minimum of one part of the row x[row, :], which runs along memory.
//
// A team of threads shares a part, each taking every TEAM-th group of four. Short rows get small teams, many to a
// workgroup. A few long rows are cut into parts of `span` elements, and a second pass reduces those.
layout(local_size_x = THREADS) in;

constant uint rows, size, parts, span;
input VALUE x[rows][size];
output VALUE y[rows][parts];

#include "reduce/combine.glsl"
#include "team.glsl"
TEAM_REDUCTION(VALUE, team_combine, combine)

void main() {
  uint row = team, part = workgroup.y;
  uint end = row < rows ? min(size, (part + 1) * span) : 0;
  VALUE4 total = IDENTITY4;
  for (uint first = part * span + 4 * member; first < end; first += 4 * TEAM * UNROLL) {
    [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {  // several loads in flight hide their latency
      uint i = first + 4 * TEAM * ahead;
      total = combine(total, mix(IDENTITY4, load4_x(row, i < end ? i : first), inside(i, end)));
    }
  }
  VALUE result = team_combine(combine(combine(total.x, total.y), combine(total.z, total.w)));
  if (member == 0 && row < rows) store_y(row, part, result);
}

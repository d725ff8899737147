// Shrinks planes to the cells of a heat map. Each cell stands for a block of `height` by `width` elements:
//
//   cells[plane, row, column] = (lowest, highest, sum / (height width), count) of the block's finite values,
//                               then its counts of NaN, +inf and -inf, and a spare
//
// x may be a piece of a larger tensor, and then begins `top` rows and `left` columns into its first blocks.
// TEAM threads share a block, each taking every TEAM-th element.
layout(local_size_x = THREADS) in;

constant uint planes, rows, columns, top, left, height, width, down, across;
input reused float x[planes][rows][columns];
output float cells[planes * down * across][8];

#include "team.glsl"
TEAM_REDUCTION(vec4, team_sum4, PLUS)

void main() {
  uint total = planes * down * across, cell = min(team_row(), total - 1);  // clamped, as all must reach the barriers
  uint plane = cell / (down * across);
  uvec2 block = uvec2(height, width), skipped = uvec2(top, left), corner = uvec2(cell / across % down, cell % across) * block;
  uvec2 start = max(corner, skipped) - skipped, size = min(corner + block - skipped, uvec2(rows, columns)) - start;

  float lowest = INFINITY, highest = -INFINITY, sum = 0, weight = 1 / (float(height) * float(width));
  vec4 counts = vec4(0);
  for (uint i = team_lane(); i < size.x * size.y; i += TEAM) {
    float value = load_x(plane, start.x + i / size.y, start.y + i % size.y);
    uint bits = floatBitsToUint(value);
    counts += vec4(is_finite(value), is_nan(value), bits == 0x7F800000u, bits == 0xFF800000u);
    if (is_finite(value)) {
      lowest = min(lowest, value);
      highest = max(highest, value);
      sum += value * weight;
    }
  }
  counts = team_sum4(counts);
  vec3 summary = vec3(-team_max(-lowest), team_max(highest), team_sum(sum));
  if (team_lane() != 0 || team_row() >= total) return;
  store4_cells(cell, 0, vec4(summary, counts.x));
  store4_cells(cell, 4, vec4(counts.yzw, 0));
}

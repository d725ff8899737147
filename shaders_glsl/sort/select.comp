// positions[row] = where the row's key of rank k lies, counting from 0, as a stable sort would have it: radix select.
//
// The key is found two bits at a time, by counting the keys below three candidates. A second round finds, in the same
// way, which of the keys that equal it has that rank. TEAM threads share a row.
layout(local_size_x = THREADS) in;

constant uint rows, size, k;
input reused int keys[rows][size];
output int positions[rows];

#include "team.glsl"
TEAM_REDUCTION(uvec4, team_count, PLUS)

void main() {
  uint row = team_row(), rank = k, key = 0, found = 0;
  [[dont_unroll]] for (uint round = 0; round < 2; round++) {
    uint below = 0;
    key = found;
    found = 0;
    [[dont_unroll]] for (int shift = round == 0 ? 30 : findMSB(size) & ~1; shift >= 0; shift -= 2) {
      uvec4 candidates = found + (uvec4(0, 1, 2, 3) << shift), counts = uvec4(0);
      for (uint first = 4 * team_lane(); first < (row < rows ? size : 0); first += 4 * TEAM) {
        uvec4 own = uvec4(load4_keys(row, first)) ^ 0x80000000u;
        if (round == 1) own = mix(uvec4(~0u), first + uvec4(0, 1, 2, 3), equal(own, uvec4(key)));
        own = mix(uvec4(~0u), own, inside(first, size));
        [[unroll]] for (uint i = 0; i < 4; i++) counts.yzw += uvec3(lessThan(uvec3(own[i]), candidates.yzw));
      }
      counts = team_count(counts);
      uint digit = uint(counts.y <= rank) + uint(counts.z <= rank) + uint(counts.w <= rank);
      below = max(below, counts[digit]);
      found += digit << shift;
    }
    rank -= below;
  }
  if (team_lane() == 0 && row < rows) store_positions(row, int(found));
}

// indices[row] = the first position of the largest of x[row, :], or with SMALLEST of the smallest, and values[row] is
// that element. NaN beats every number.
//
// TEAM threads share a row, each taking every TEAM-th vec4. They compare integer ranks, then positions.
layout(local_size_x = THREADS) in;

constant uint rows, size;
input VALUE x[rows][size];
output VALUE values[rows];
output int indices[rows];

int rank(int value) { return SMALLEST != 0 ? ~value : value; }
int rank(float value) { return op_sort_key(SMALLEST != 0 ? -value : value); }
ivec2 better(ivec2 a, ivec2 b) { return a.x > b.x || (a.x == b.x && a.y < b.y) ? a : b; }

#include "team.glsl"
TEAM_REDUCTION(ivec2, team_best, better)

void main() {
  uint row = team_row(), lane = team_lane(), end = row < rows ? size : 0;
  ivec2 best = ivec2(0x80000000u, 0);
  for (uint first = 4 * lane; first < end; first += 4 * TEAM * UNROLL) {
    [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {  // several loads in flight hide their latency
      uint i = first + 4 * TEAM * ahead;
      VALUE4 four = load4_x(row, i < end ? i : first);
      [[unroll]] for (uint k = 0; k < 4; k++)
        if (i + k < end && rank(four[k]) > best.x) best = ivec2(rank(four[k]), i + k);
    }
  }
  best = team_best(best);
  if (lane != 0 || row >= rows) return;
  store_indices(row, best.y);
  store_values(row, load_x(row, best.y));
}

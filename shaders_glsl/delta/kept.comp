// kept[row] = sum over columns of state[row] * gradient[row]: how much the loss gains from keeping a channel of the
// state that entered a chunk until the chunk's end. TEAM threads share a row.
layout(local_size_x = THREADS) in;

#include "team.glsl"

constant uint rows, values;
input float state[rows][values];
input float gradient[rows][values];
output float kept[rows];

void main() {
  uint row = min(team_row(), rows - 1), lane = team_lane();  // clamped, because all must reach the barriers
  float sum = 0;
  for (uint column = 4 * lane; column < values; column += 4 * TEAM)
    sum += dot(load4_state(row, column), load4_gradient(row, column));
  sum = team_sum(sum);
  if (lane == 0 && team_row() < rows) store_kept(row, sum);
}

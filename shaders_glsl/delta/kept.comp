// kept[row] = sum over columns of state[row] * gradient[row]: how much the loss gains from keeping a channel of the
// state that entered a chunk until the chunk's end. A team shares a row.
layout(local_size_x = THREADS) in;

#include "team.glsl"

constant uint rows, values;
input float state[rows][values];
input float gradient[rows][values];
output float kept[rows];

void main() {
  uint row = min(team, rows - 1);  // spare teams repeat the last row, because all must reach the barriers
  float sum = 0;
  for (uint column = 4 * member; column < values; column += 4 * TEAM)
    sum += dot(load4_state(row, column), load4_gradient(row, column));
  sum = team_sum(sum);
  if (member == 0 && team < rows) store_kept(row, sum);
}

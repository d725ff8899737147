// weight_gradient[filter, line] = gradient[filter, pixel] . patches[line, pixel], for the thin shapes of direct.comp.
// The bias's gradient, the sum of gradient[filter, :], comes along.
//
// The result is tiny and the sums are long, so the pixels are cut into `splits` that a reduction adds afterwards.
// A team takes one split. Each member keeps FILTERS x LINES sums over every TEAM-th group of four pixels.
layout(local_size_x = THREADS) in;

constant uint batches, rows, columns, depth, splits, span;
input float a[batches][rows][depth];
output float c[splits][batches][rows][columns];
output float row_sums[splits][batches][rows];

#include "conv/patches.glsl"
#include "team.glsl"

void main() {
  uint blocks = ceil_div(columns, LINES), split = team, group = workgroup.z;
  uint first = workgroup.y / blocks * FILTERS, first_line = workgroup.y % blocks * LINES;
  float sums[FILTERS][LINES + 1];
  [[unroll]] for (uint f = 0; f < FILTERS; f++)
    [[unroll]] for (uint l = 0; l <= LINES; l++) sums[f][l] = 0;

  uint end = split < splits ? min(depth, (split + 1) * span) : 0;
  for (uint pixel = split * span + 4 * member; pixel < end; pixel += 4 * TEAM) {
    vec4 gradients[FILTERS];
    [[unroll]] for (uint f = 0; f < FILTERS; f++) gradients[f] = load4_a(group, min(first + f, rows - 1), pixel);
    [[unroll]] for (uint l = 0; l <= LINES; l++) {
      vec4 values = l < LINES ? patches(group, min(first_line + l, columns - 1), pixel) : vec4(1);
      [[unroll]] for (uint f = 0; f < FILTERS; f++)
        [[unroll]] for (uint e = 0; e < 4; e++) sums[f][l] = fma(gradients[f][e], values[e], sums[f][l]);
    }
  }

  // Every member gets every total, so they can share out the stores.
  const uint TOTALS = FILTERS * (LINES + 1), TURNS = (TOTALS + TEAM - 1) / TEAM;
  float own[TURNS];
  [[unroll]] for (uint n = 0; n < TOTALS; n++) {
    float total = team_sum(sums[n / (LINES + 1)][n % (LINES + 1)]);
    if (n % TEAM == 0 || n % TEAM == member) own[n / TEAM] = total;
  }
  [[unroll]] for (uint turn = 0; turn < TURNS; turn++) {
    uint n = turn * TEAM + member, row = first + n / (LINES + 1), l = n % (LINES + 1);
    if (n >= TOTALS || split >= splits || row >= rows) continue;
    if (l < LINES && first_line + l < columns) store_c(split, group, row, first_line + l, own[turn]);
    if (l == LINES && first_line == 0) store_row_sums(split, group, row, own[turn]);
  }
}

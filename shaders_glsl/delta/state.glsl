// A state [keys, values] held in registers. A team owns four columns, and each member QUADS runs of four channels.
// Members take turns along the channels, so that together they read whole lines of shared memory.
#include "team.glsl"

TEAM_REDUCTION(vec4, team_sum4, PLUS)

const uint KEY_QUADS = TEAM * QUADS, TEAMS = THREADS / TEAM;
#define own_team (thread / TEAM)
#define own_column (4 * team_row())
#define quad(n) ((n) * TEAM + team_lane())
#define FOR_EACH_QUAD(n) [[unroll]] for (uint n = 0; n < QUADS; n++)

mat4 state[QUADS];  // state[n][c] holds the four columns of one channel

// The state comes and goes through a copy: where these loops stay rolled, only the copy has to leave the registers.
void start_state() {
  vec4 rows[4 * QUADS];
  UNROLLED for (uint i = 0; i < 4 * QUADS; i++) rows[i] = fetch_state(4 * quad(i / 4) + i % 4, own_column);
  FOR_EACH_QUAD(n) state[n] = mat4(rows[4 * n], rows[4 * n + 1], rows[4 * n + 2], rows[4 * n + 3]);
}

void save_state(uint done) {
  vec4 rows[4 * QUADS];
  [[unroll]] for (uint i = 0; i < 4 * QUADS; i++) rows[i] = state[i / 4][i % 4];
  UNROLLED for (uint i = 0; i < 4 * QUADS; i++) emit_state(done, 4 * quad(i / 4) + i % 4, own_column, rows[i]);
}

// A block's rows of the workgroup's columns pass through shared memory, so that all threads load and store them, in
// whole lines, and the serial part of a scan never waits for memory.
shared vec4 sources[BLOCK][TEAMS], writes[BLOCK][TEAMS], outputs[BLOCK][TEAMS];

#define FOR_EACH_PLACE(i, n, width)                                      \
  UNROLLED for (uint base = 0, i, n; base < BLOCK * (width); base += THREADS) \
    if (i = (base + thread) / (width), n = (base + thread) % (width), BLOCK * (width) % THREADS == 0 || i < BLOCK)
#define column_of(n) (4 * (workgroup.x * TEAMS + (n)))

void stage_sources(uint first) {
  FOR_EACH_PLACE(i, n, TEAMS) sources[i][n] = fetch_source(first + i, column_of(n));
}

void emit_rows(uint first) {
  FOR_EACH_PLACE(i, n, TEAMS) {
    emit_written(first + i, column_of(n), writes[i][n]);
    if (has_o) emit_output(first + i, column_of(n), outputs[i][n]);
  }
}

// These take a vector over all channels, as an array of quads.
// S = diag(factors) S
#define DECAY(factors) FOR_EACH_QUAD(n) state[n] = matrixCompMult(state[n], outerProduct(vec4(1), factors[quad(n)]))
// S += vector row^T
#define WRITE(vector, row) FOR_EACH_QUAD(n) state[n] += outerProduct(row, vector[quad(n)])
// sum += this member's share of S^T vector
#define READ(sum, vector) FOR_EACH_QUAD(n) sum = multiply_add(state[n], vector[quad(n)], sum)

vec4 multiply_add(mat4 m, vec4 x, vec4 sum) { return sum + m[0] * x.x + m[1] * x.y + m[2] * x.z + m[3] * x.w; }

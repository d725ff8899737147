// A state [keys, values] held in registers. A workgroup has TILE_N of its columns, and a thread tile is THREAD_M channels
// of four columns. The TEAM threads of those columns take every TEAM-th vec4 of channels, so that together they read
// whole lines of shared memory.
#include "team.glsl"

TEAM_REDUCTION(vec4, team_sum4, PLUS)

const uint KEY_VECTORS = TILE_M / 4, VECTORS = THREAD_M / 4, THREADS_N = TILE_N / 4;

// The thread mapping: a thread's vec4 of the tile's columns, its first column in the state, and its n-th vec4 of channels.
uint column_vector() { return thread / TEAM; }
uint first_column() { return 4 * team_row(); }
uint key_vector(uint n) { return n * TEAM + team_lane(); }
#define FOR_EACH_VECTOR(n) [[unroll]] for (uint n = 0; n < VECTORS; n++)

mat4 state[VECTORS];  // state[n][c] holds the four columns of one channel

// The state comes and goes through a copy: where these loops stay rolled, only the copy has to leave the registers.
void start_state() {
  vec4 rows[4 * VECTORS];
  OVER_REGISTERS for (uint i = 0; i < 4 * VECTORS; i++) rows[i] = fetch_state(4 * key_vector(i / 4) + i % 4, first_column());
  FOR_EACH_VECTOR(n) state[n] = mat4(rows[4 * n], rows[4 * n + 1], rows[4 * n + 2], rows[4 * n + 3]);
}

void save_state(uint done) {
  vec4 rows[4 * VECTORS];
  [[unroll]] for (uint i = 0; i < 4 * VECTORS; i++) rows[i] = state[i / 4][i % 4];
  OVER_REGISTERS for (uint i = 0; i < 4 * VECTORS; i++)
    emit_state(done, 4 * key_vector(i / 4) + i % 4, first_column(), rows[i]);
}

// A block's rows of the workgroup's columns pass through shared memory, so that all threads load and store them, in
// whole lines, and the serial part of a scan never waits for memory.
shared vec4 sources[BLOCK][THREADS_N], writes[BLOCK][THREADS_N], outputs[BLOCK][THREADS_N];

#define FOR_EACH_IN_TILE(i, n, width)                                         \
  UNROLLED for (uint base = 0, i, n; base < BLOCK * (width); base += THREADS) \
    if (i = (base + thread) / (width), n = (base + thread) % (width), BLOCK * (width) % THREADS == 0 || i < BLOCK)

uint column_of(uint n) { return 4 * (workgroup.x * THREADS_N + n); }

void stage_sources(uint first) {
  FOR_EACH_IN_TILE(i, n, THREADS_N) sources[i][n] = fetch_source(first + i, column_of(n));
}

void emit_rows(uint first) {
  FOR_EACH_IN_TILE(i, n, THREADS_N) {
    emit_written(first + i, column_of(n), writes[i][n]);
    if (has_o) emit_output(first + i, column_of(n), outputs[i][n]);
  }
}

// These take a vector over all channels, as an array of vec4s.
// S = diag(factors) S
#define DECAY(factors) \
  FOR_EACH_VECTOR(n) state[n] = matrixCompMult(state[n], outerProduct(vec4(1), factors[key_vector(n)]))
// S += vector row^T
#define WRITE(vector, row) FOR_EACH_VECTOR(n) state[n] += outerProduct(row, vector[key_vector(n)])
// sum += this lane's part of S^T vector
#define READ(sum, vector) FOR_EACH_VECTOR(n) sum = multiply_add(state[n], vector[key_vector(n)], sum)

vec4 multiply_add(mat4 m, vec4 x, vec4 sum) { return sum + m[0] * x.x + m[1] * x.y + m[2] * x.z + m[3] * x.w; }

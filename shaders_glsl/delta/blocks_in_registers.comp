// The chunked scan of blocks.glsl in float32, with no cooperative matrices.
//
// A workgroup owns some columns of one head, and each thread a piece of the state (state.glsl). The tokens of a block
// do not wait for each other: all read the same state, and then all write to it.
layout(local_size_x = THREADS) in;

#include "delta/blocks.glsl"
#include "delta/state.glsl"

shared vec4 reader[BLOCK][KEY_VECTORS], writer[BLOCK][KEY_VECTORS], query[BLOCK][KEY_VECTORS], decay[KEY_VECTORS];
shared vec4 mixes[BLOCK][BLOCK / 4], score[BLOCK][BLOCK / 4];

void load_tiles(uint block) {
  FOR_EACH_IN_TILE(i, n, KEY_VECTORS) {
    bool in_bounds = 4 * n < keys;
    reader[i][n] = in_bounds ? load4_reading(scan_head(), block, i, 4 * n) : vec4(0);
    writer[i][n] = in_bounds ? load4_writing(scan_head(), block, i, 4 * n) : vec4(0);
    query[i][n] = in_bounds ? load4_queries(scan_head(), block, i, 4 * n) : vec4(0);
  }
  for (uint n = thread; n < KEY_VECTORS; n += THREADS)
    decay[n] = 4 * n < keys ? load4_decays(scan_head(), block, 4 * n) : vec4(0);
  FOR_EACH_IN_TILE(i, n, BLOCK / 4) {
    mixes[i][n] = load4_mixing(scan_head(), block, i, 4 * n);
    score[i][n] = load4_scores(scan_head(), block, i, 4 * n);
  }
  stage_sources(block * BLOCK);
  barrier();
}

// sum += this lane's part of a row of a small matrix times the thread's columns of x
#define MIX(sum, row, x) \
  for (uint j = team_lane(); j < BLOCK; j += TEAM) sum += row[j / 4][j % 4] * x[j][column_vector()]

void main() {
  start_state();
  [[dont_unroll]] for (uint done = 0;; done += BLOCK) {
    if (done == steps || at_border(done)) save_state(done);
    if (done == steps) break;
    uint first = run_start(done, BLOCK);
    load_tiles(first / BLOCK);
    UNROLLED for (uint i = 0; i < BLOCK; i++) {
      vec4 sum = vec4(0);
      MIX(sum, mixes[i], sources);
      READ(sum, reader[i]);
      sum = team_sum4(sum);
      if (team_lane() == 0) writes[i][column_vector()] = sum;
    }
    barrier();
#if !REVERSE
    UNROLLED for (uint i = 0; i < BLOCK; i++) {
      vec4 sum = vec4(0);
      MIX(sum, score[i], writes);
      READ(sum, query[i]);
      sum = team_sum4(sum);
      if (team_lane() == 0) outputs[i][column_vector()] = sum;
    }
#endif
    DECAY(decay);
    [[dont_unroll]] for (uint i = 0; i < BLOCK; i++) {
      WRITE(writer[i], writes[i][column_vector()]);
      if (REVERSE != 0) WRITE(query[i], sources[i][column_vector()]);
    }
    barrier();
    emit_rows(first);
  }
}

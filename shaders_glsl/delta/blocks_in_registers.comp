// The chunked scan of blocks.glsl in float32, with no matrix units.
//
// A workgroup owns some columns of one head, and each thread a piece of the state (state.glsl). The tokens of a block
// do not wait for each other: all read the same state, and then all write to it.
layout(local_size_x = THREADS) in;

#include "delta/blocks.glsl"
#include "delta/state.glsl"

shared vec4 reads[BLOCK][KEY_QUADS], writes[BLOCK][KEY_QUADS], query[BLOCK][KEY_QUADS], decay[KEY_QUADS];
shared vec4 mixes[BLOCK][BLOCK / 4], score[BLOCK][BLOCK / 4], y[BLOCK][TEAMS], r[BLOCK][TEAMS];

void stage(uint block) {
  barrier();
  UNROLLED for (uint base = 0; base < BLOCK * KEY_QUADS; base += THREADS) {
    uint i = (base + thread) / KEY_QUADS, n = (base + thread) % KEY_QUADS;
    if (BLOCK * KEY_QUADS % THREADS != 0 && i >= BLOCK) break;
    bool real = 4 * n < keys;
    reads[i][n] = real ? load4_reading(scan_head, block, i, 4 * n) : vec4(0);
    writes[i][n] = real ? load4_writing(scan_head, block, i, 4 * n) : vec4(0);
    query[i][n] = real ? load4_queries(scan_head, block, i, 4 * n) : vec4(0);
  }
  for (uint n = thread; n < KEY_QUADS; n += THREADS)
    decay[n] = 4 * n < keys ? load4_decays(scan_head, block, 4 * n) : vec4(0);
  for (uint place = thread; place < BLOCK * BLOCK / 4; place += THREADS) {
    uint i = place / (BLOCK / 4), n = place % (BLOCK / 4);
    mixes[i][n] = load4_mixing(scan_head, block, i, 4 * n);
    score[i][n] = load4_scores(scan_head, block, i, 4 * n);
  }
  for (uint i = member; i < BLOCK; i += TEAM) y[i][own_team] = fetch_source(block * BLOCK + i, own_column);
  barrier();
}

// sum += this member's share of a row of a small matrix times the team's columns of x
#define MIX(sum, row, x) for (uint j = member; j < BLOCK; j += TEAM) sum += row[j / 4][j % 4] * x[j][own_team]

void main() {
  start_state();
  [[dont_unroll]] for (uint done = 0;; done += BLOCK) {
    if (done == steps || at_border(done)) save_state(done);
    if (done == steps) break;
    uint first = run_start(done, BLOCK);
    stage(first / BLOCK);
    UNROLLED for (uint i = 0; i < BLOCK; i++) {
      vec4 sum = vec4(0);
      MIX(sum, mixes[i], y);
      READ(sum, reads[i]);
      sum = team_sum4(sum);
      if (member == 0) r[i][own_team] = sum, emit_written(first + i, own_column, sum);
    }
    barrier();
#if !REVERSE
    UNROLLED for (uint i = 0; i < BLOCK; i++) {
      vec4 sum = vec4(0);
      MIX(sum, score[i], r);
      READ(sum, query[i]);
      sum = team_sum4(sum);
      if (member == 0) emit_output(first + i, own_column, sum);
    }
#endif
    DECAY(decay);
    [[dont_unroll]] for (uint i = 0; i < BLOCK; i++) {
      WRITE(writes[i], r[i][own_team]);
      if (REVERSE != 0) WRITE(query[i], y[i][own_team]);
    }
  }
}

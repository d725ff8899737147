// The gated delta rule, token by token, with the state in registers from the first token to the last:
//
//   S = diag(exp(g)) S       r = w * v - S^T (b * k)    S += k r^T            o = S^T q
//   dS += q do^T             dr = dS^T k                dS -= (b * k) dr^T    dS = diag(exp(g)) dS      with REVERSE
//
// A workgroup owns some columns of one head. It brings BLOCK tokens at a time into shared memory; then each thread
// runs through them on its own piece of the state (state.glsl), and meets its team only for the sums over channels.
layout(local_size_x = THREADS) in;

#include "delta/tokens.glsl"
#include "delta/scan.glsl"
#include "delta/state.glsl"

shared vec4 query[BLOCK][KEY_QUADS], key[BLOCK][KEY_QUADS], erase[BLOCK][KEY_QUADS], decay[BLOCK][KEY_QUADS];

void stage(uint first) {
  FOR_EACH_PLACE(i, n, KEY_QUADS) {
    Token token = load_token(scan_head, first + i, 4 * n);
    query[i][n] = token.query, key[i][n] = token.key, erase[i][n] = token.erase, decay[i][n] = token.decay;
  }
  stage_sources(first);
  barrier();
}

void advance(uint i) {
  vec4 held = vec4(0), seen = vec4(0), source = sources[i][own_team];
#if REVERSE
  WRITE(query[i], source);
  READ(held, key[i]);
  vec4 r = team_sum4(held);
  WRITE(erase[i], -r);
  DECAY(decay[i]);
#else
  DECAY(decay[i]);
  READ(held, erase[i]);
  vec4 r = source - team_sum4(held);
  WRITE(key[i], r);
  READ(seen, query[i]);
  seen = team_sum4(seen);
  if (member == 0) outputs[i][own_team] = seen;
#endif
  if (member == 0 && has_written) writes[i][own_team] = r;
}

void main() {
  start_state();
  [[dont_unroll]] for (uint done = 0;; done += BLOCK) {
    if (done == steps || at_border(done)) save_state(done);
    if (done == steps) break;
    uint first = run_start(done, BLOCK);
    stage(first);
    // On a GPU the tokens of one turn overlap: the next one starts while this one's output is being summed.
    [[dont_unroll]] for (uint turn = 0; turn < BLOCK; turn += OVERLAP)
      [[unroll]] for (uint n = 0; n < OVERLAP; n++) advance(REVERSE != 0 ? BLOCK - 1 - turn - n : turn + n);
    barrier();
    emit_rows(first);
  }
}

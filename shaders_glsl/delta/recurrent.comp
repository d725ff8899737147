// The gated delta rule, token by token, with the state in registers from the first token to the last:
//
//   S = diag(exp(g)) S       r = w * v - S^T (b * k)    S += k r^T            o = S^T q
//   dS += q do^T             dr = dS^T k                dS -= (b * k) dr^T    dS = diag(exp(g)) dS      with REVERSE
//
// A workgroup owns some columns of one head. It brings BLOCK tokens at a time into shared memory; then each thread
// runs through them on its own piece of the state (state.glsl), and meets other lanes only for sums over channels.
layout(local_size_x = THREADS) in;

#include "delta/tokens.glsl"
#include "delta/scan.glsl"
#include "delta/state.glsl"

shared vec4 query[BLOCK][KEY_VECTORS], key[BLOCK][KEY_VECTORS], erase[BLOCK][KEY_VECTORS], decay[BLOCK][KEY_VECTORS];

void load_tiles(uint first) {
  FOR_EACH_IN_TILE(i, n, KEY_VECTORS) {
    Token token = load_token(scan_head(), first + i, 4 * n);
    query[i][n] = token.query, key[i][n] = token.key, erase[i][n] = token.erase, decay[i][n] = token.decay;
  }
  stage_sources(first);
  barrier();
}

// Gives what token i writes, and this lane's part of its output.
void advance(uint i, out vec4 r, out vec4 read_out) {
  vec4 held = read_out = vec4(0), source = sources[i][column_vector()];
#if REVERSE
  WRITE(query[i], source);
  READ(held, key[i]);
  r = team_sum4(held);
  WRITE(erase[i], -r);
  DECAY(decay[i]);
#else
  DECAY(decay[i]);
  READ(held, erase[i]);
  r = source - team_sum4(held);
  WRITE(key[i], r);
  READ(read_out, query[i]);
#endif
}

#define FOR_EACH_TOKEN(n) [[unroll]] for (uint n = 0; n < UNROLL; n++)
uint in_order(uint i) { return REVERSE != 0 ? BLOCK - 1 - i : i; }

// No token waits for an output, so those of UNROLL tokens are summed together, with their shuffles in flight at once.
void advance_tokens(uint done) {
  vec4 r[UNROLL], read_out[UNROLL];
  FOR_EACH_TOKEN(n) advance(in_order(done + n), r[n], read_out[n]);
  if (has_o) FOR_EACH_TOKEN(n) read_out[n] = team_sum4(read_out[n]);
  if (team_lane() == 0) FOR_EACH_TOKEN(n) {
    if (has_written) writes[in_order(done + n)][column_vector()] = r[n];
    if (has_o) outputs[in_order(done + n)][column_vector()] = read_out[n];
  }
}

void main() {
  start_state();
  [[dont_unroll]] for (uint done = 0;; done += BLOCK) {
    if (done == steps || at_border(done)) save_state(done);
    if (done == steps) break;
    uint first = run_start(done, BLOCK);
    load_tiles(first);
    [[dont_unroll]] for (uint i = 0; i < BLOCK; i += UNROLL) advance_tokens(i);
    barrier();
    emit_rows(first);
  }
}

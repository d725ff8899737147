// The gradients of flash attention. The weights P are recomputed from q, k and the forward pass's softmax statistics:
//
//   dP = out_grad v^T      dS = P (dP - delta), where delta = out . out_grad
//   q_grad = scale dS k    k_grad = scale dS^T q      v_grad = P^T out_grad
//
// q_grad sums along the keys and the other two along the queries. Atomic adds would make the result depend on the order
// of the workgroups, so there are two kinds in this one dispatch: some own TILE_M keys and loop over query tiles
// (flash.glsl), and the others own TILE_M queries and loop over key tiles.
#define BACKWARD 1
#include "attention/flash.glsl"

input reused float result[batches][heads][queries][V_DIM];
input reused float out_grad[batches][heads][queries][V_DIM];
input reused float softmax[batches][heads][2][queries];
input reused float deltas[batches][heads][queries];  // absent with FOLD_DELTAS
output float q_grad[batches][heads][queries][DIM];
output float k_grad[batches][kv_heads][keys][DIM];
output float v_grad[batches][kv_heads][keys][V_DIM];
inout float mask_grad[batches][heads][queries][keys];  // zeros on entry

vec3 own_stats[THREAD_M];  // of a query: its maximum score, log2 of its sum, and its delta

vec3 stats_of(uint line) { return vec3(row_maxes[line], has_mask ? log_sums[line] : 0, row_deltas[line]); }

void prologue(bool owns_keys) {
  if (!owns_keys) FOR_EACH_ROW own_stats[r] = stats_of(thread_row(r));
}

void process_tile(bool owns_keys, uint head, uint corner, uint first_column, uint line, uint at) {
  compute_scores(FIRST, at);  // S
  mask_scores(owns_keys, head, corner, first_column);
  compute_scores(SECOND, at + STAGE_TOKENS * PITCH);  // dP
  FOR_EACH_COLUMN FOR_EACH_ROW {
    vec3 stats = owns_keys ? stats_of(line + thread_column(c)) : own_stats[r];
    uint row = corner + thread_row(r), column = first_column + thread_column(c);
    float score = scores[FIRST][r][c];
    float p = exp2(has_mask ? (score - stats.x) * log2_scale() - stats.y : fma(score, log2_scale(), -stats.x));
    float keep = dropout_factor(head, owns_keys ? column : row, owns_keys ? row : column);
    scores[FIRST][r][c] = p * keep;
    scores[SECOND][r][c] = p * (scores[SECOND][r][c] * keep - stats.z);
    if (has_mask_grad && !owns_keys && row < queries && column < keys)
      store_mask_grad(batch, head, row, column, scores[SECOND][r][c]);
  }
  if (owns_keys) accumulate(SECOND, FIRST, at + STAGE_TOKENS * PITCH);  // v_grad += P^T out_grad
  accumulate(FIRST, SECOND, at);  // q_grad += dS k, or k_grad += dS^T q
}

void store_gradient(uint sum, bool owns_keys, uint head, uint token, uint channel, vec4 values) {
  if (channel >= (sum == FIRST ? DIM : V_DIM)) return;
  if (sum == SECOND) store4_v_grad(batch, head, token, channel, values);
  else if (owns_keys) store4_k_grad(batch, head, token, channel, scale * values);
  else store4_q_grad(batch, head, token, channel, scale * values);
}

// A thread takes channels in pairs, half a head apart, because the gradient of a rotated vector is rotated back.
void store_results(uint sum, bool owns_keys, uint head, uint corner) {
  const uint PER_ROW = PADDED_DIM / 8, GAP = has_angles ? DIM / 2 : PADDED_DIM / 2;
  stage_results(sum, 0);  // there is one part: the owned operands took as much room
  UNROLLED for (uint done = 0; done < TILE_M * PER_ROW; done += THREADS) {
    uint row = (done + thread) / PER_ROW, channel = (done + thread) % PER_ROW * 4, token = corner + row;
    if ((TILE_M * PER_ROW % THREADS != 0 && row >= TILE_M) || channel >= GAP
        || !in_bounds(token, owns_keys ? keys : queries)) continue;
    vec4 low = staged_result(row, channel), high = staged_result(row, GAP + channel);
    if (has_angles && sum == FIRST) {
      vec4 cosines = load4_angles(token, channel), sines = load4_angles(token, GAP + channel), first = low;
      low = low * cosines + high * sines;
      high = high * cosines - first * sines;
    }
    store_gradient(sum, owns_keys, head, token, channel, low);
    store_gradient(sum, owns_keys, head, token, GAP + channel, high);
  }
}

void run(bool owns_keys, uint kv_head, uint tile) {
  uint head = owns_keys ? kv_head : kv_head * group_size() + tile % group_size();
  uint corner = (owns_keys ? tile : ceil_div(queries, TILE_M) - 1 - tile / group_size()) * TILE_M;
  main_loop(owns_keys, head, corner);
  store_results(FIRST, owns_keys, head, corner);
  if (owns_keys) store_results(SECOND, true, head, corner);
}

void main() {
  if (batch_head() >= batches * kv_heads) return;
  enter_sequence(batch_head() / kv_heads);
  uint kv_head = batch_head() % kv_heads, key_tiles = ceil_div(keys, TILE_M);
  bool owns_keys = workgroup.y < key_tiles;
#if IS_SOFTWARE
  run(owns_keys, kv_head, owns_keys ? workgroup.y : workgroup.y - key_tiles);  // half as much code to compile
#else
  if (owns_keys) run(true, kv_head, workgroup.y);
  else run(false, kv_head, workgroup.y - key_tiles);
#endif
}

// The gradients of flash attention. With the weights P made again from q, k and what the forward pass kept:
//
//   dP = out_grad v^T      dS = P (dP - delta), where delta = out . out_grad
//   q_grad = scale dS k    k_grad = scale dS^T q      v_grad = P^T out_grad
//
// q_grad sums along the keys and the other two along the queries. So that no two workgroups add to one number, which
// would make the result depend on their order, there are two kinds in this one dispatch: some own ROWS keys and walk
// along the queries (tiles.glsl), and the others own ROWS queries and walk along the keys.
#define BACKWARD 1
#include "attention/tiles.glsl"

input reused float result[batches][heads][queries][V_DIM];
input reused float out_grad[batches][heads][queries][V_DIM];
input reused float softmax[batches][heads][2][queries];
input reused float deltas[batches][heads][queries];  // absent with FOLD_DELTAS
output float q_grad[batches][heads][queries][DIM];
output float k_grad[batches][kv_heads][keys][DIM];
output float v_grad[batches][kv_heads][keys][V_DIM];
inout float mask_grad[batches][heads][queries][keys];  // zeros on entry

vec3 own_notes[OWN];

vec3 notes_of(uint line) { return vec3(tops[line], has_mask ? log_sums[line] : 0, row_deltas[line]); }

void begin(bool owns_keys) {
  if (!owns_keys) EACH_ROW own_notes[r] = notes_of(own_row(r));
}

void visit(bool owns_keys, uint head, uint corner, uint seen, uint line, uint at) {
  multiply(FIRST, at);
  mask_scores(owns_keys, head, corner, seen);
  multiply(SECOND, at + LINES * PITCH);
  EACH_COLUMN EACH_ROW {
    vec3 notes = owns_keys ? notes_of(line + seen_column(c)) : own_notes[r];
    uint row = corner + own_row(r), column = seen + seen_column(c);
    float score = scores[FIRST][r][c];
    float weight = exp2(has_mask ? (score - notes.x) * to_exponent - notes.y : fma(score, to_exponent, -notes.x));
    float keep = kept(head, owns_keys ? column : row, owns_keys ? row : column);
    scores[FIRST][r][c] = weight * keep;
    scores[SECOND][r][c] = weight * (scores[SECOND][r][c] * keep - notes.z);
    if (has_mask_grad && !owns_keys && row < queries && column < keys)
      store_mask_grad(batch, head, row, column, scores[SECOND][r][c]);
  }
  if (owns_keys) accumulate(SECOND, FIRST, at + LINES * PITCH);
  accumulate(FIRST, SECOND, at);
}

void store(uint sum, bool owns_keys, uint head, uint token, uint channel, vec4 values) {
  if (channel >= (sum == FIRST ? DIM : V_DIM)) return;
  if (sum == SECOND) store4_v_grad(batch, head, token, channel, values);
  else if (owns_keys) store4_k_grad(batch, head, token, channel, scale * values);
  else store4_q_grad(batch, head, token, channel, scale * values);
}

// A thread takes channels in pairs, half a head apart, because the gradient of a rotated vector is rotated back.
void write(uint sum, bool owns_keys, uint head, uint corner) {
  const uint ACROSS = WIDTH / 8, GAP = has_angles ? DIM / 2 : WIDTH / 2;
  lay_out(sum, 0);  // there is one part: the owned operands took as much room
  UNROLLED for (uint done = 0; done < ROWS * ACROSS; done += THREADS) {
    uint row = (done + thread) / ACROSS, channel = (done + thread) % ACROSS * 4, token = corner + row;
    if ((ROWS * ACROSS % THREADS != 0 && row >= ROWS) || channel >= GAP || !is_real(token, owns_keys ? keys : queries)) continue;
    vec4 low = laid_out(row, channel), high = laid_out(row, GAP + channel);
    if (has_angles && sum == FIRST) {
      vec4 cosines = load4_angles(token, channel), sines = load4_angles(token, GAP + channel), first = low;
      low = low * cosines + high * sines;
      high = high * cosines - first * sines;
    }
    store(sum, owns_keys, head, token, channel, low);
    store(sum, owns_keys, head, token, GAP + channel, high);
  }
}

void run(bool owns_keys, uint kv_head, uint block) {
  uint head = owns_keys ? kv_head : kv_head * group + block % group;
  uint corner = (owns_keys ? block : ceil_div(queries, ROWS) - 1 - block / group) * ROWS;
  walk(owns_keys, head, corner);
  write(FIRST, owns_keys, head, corner);
  if (owns_keys) write(SECOND, true, head, corner);
}

void main() {
  if (head_of_all() >= batches * kv_heads) return;
  enter_sequence(head_of_all() / kv_heads);
  uint kv_head = head_of_all() % kv_heads, key_blocks = ceil_div(keys, ROWS);
  bool owns_keys = workgroup.y < key_blocks;
#if IS_SOFTWARE
  run(owns_keys, kv_head, owns_keys ? workgroup.y : workgroup.y - key_blocks);  // half as much code to compile
#else
  if (owns_keys) run(true, kv_head, workgroup.y);
  else run(false, kv_head, workgroup.y - key_blocks);
#endif
}

// Attention for a single query, as in decoding: out = softmax(scale q k^T + mask) v.
//
// Each key is used once, so tiles gain nothing and the speed is that of reading k and v. A workgroup takes one head.
// A team of threads shares the channels of a key, the teams share out the keys, and each keeps a running softmax as in
// forward.comp. At the end the teams' sums are brought to one top score and added. A long row is cut into `splits`, a
// workgroup each, which merge.comp joins in the same way.
//
// With `new_k` and `new_v` this is a whole step of a cache: q and the new key are rotated by `angles`, and the new key
// and value are written at `starts`. Other workgroups cannot wait for that write, so each uses a copy of its own.
layout(local_size_x = THREADS) in;

#include "attention/scores.glsl"
#include "team.glsl"

constant uint splits;
input reused float new_k[batches][kv_heads][DIM];
input reused float new_v[batches][kv_heads][V_DIM];
input reused float angles[batches][DIM];
inout float k_cache[batches][kv_heads][keys][DIM];  // the same memory as k and v
inout float v_cache[batches][kv_heads][keys][V_DIM];
output float result[splits][batches][heads][V_DIM];
output float softmax[splits][batches][heads][2];

const uint TEAMS = THREADS / TEAM, PACKS = TEAM * QUADS;
shared vec4 fresh[3][PACKS];  // the query, the new key and the new value
shared float team_tops[TEAMS];
shared vec4 team_sums[TEAMS][PACKS + 1];  // the last holds the sum of the weights

void take_fresh(uint head) {
  uint kv_head = head / group;
  bool writes = has_new_k && head % group == 0 && workgroup.x == 0 && start < real_keys;
  for (uint channel = thread; channel < 4 * PACKS; channel += THREADS) {
    vec2 own = vec2(0);
    if (channel < DIM) own = vec2(load_q(batch, head, 0, channel), load_new_k(batch, kv_head, channel));
    if (has_angles && channel < DIM) {
      const uint PAIRS = (DIM + 1) / 2;
      uint across = (channel + PAIRS) % DIM, pair = channel % PAIRS;
      vec2 partner = vec2(load_q(batch, head, 0, across), load_new_k(batch, kv_head, across));
      own = own * load_angles(batch, pair) + (channel < PAIRS ? -partner : partner) * load_angles(batch, PAIRS + pair);
    }
    vec3 values = vec3(own, channel < V_DIM ? load_new_v(batch, kv_head, channel) : 0);
    [[unroll]] for (uint i = 0; i < 3; i++) fresh[i][channel / 4][channel % 4] = values[i];
    if (writes && channel < DIM) store_k_cache(batch, kv_head, start, channel, values.y);
    if (writes && channel < V_DIM) store_v_cache(batch, kv_head, start, channel, values.z);
  }
  barrier();
}

vec4 next_k[UNROLL][QUADS], next_v[UNROLL][QUADS];

// Loads this team's next UNROLL keys and values at once, which hides their latency.
void fetch(uint kv_head, uint first, uint end) {
  [[unroll]] for (uint u = 0; u < UNROLL; u++)
    [[unroll]] for (uint j = 0; j < QUADS; j++) {
      uint key = first + u * TEAMS + thread / TEAM, channel = 4 * (team_lane() + j * TEAM);
      bool stored = key < end && !(has_new_k && key == start);
      next_k[u][j] = stored && channel < DIM ? load4_k(batch, kv_head, key, channel) : vec4(0);
      next_v[u][j] = stored && channel < V_DIM ? load4_v(batch, kv_head, key, channel) : vec4(0);
    }
}

void main() {
  enter_sequence(workgroup.z);
  uint head = workgroup.y, split = workgroup.x, span = ceil_div(real_keys, splits);
  uint first = split * span, end = min(real_keys, first + span);
  fetch(head / group, first, end);
  take_fresh(head);

  float top = LOWEST, total = 0;
  vec4 sums[QUADS];
  [[unroll]] for (uint j = 0; j < QUADS; j++) sums[j] = vec4(0);
  while (first < end) {
    float scores[UNROLL], highest = top;
    [[unroll]] for (uint u = 0; u < UNROLL; u++) {
      uint key = first + u * TEAMS + thread / TEAM;
      float product = 0;
      [[unroll]] for (uint j = 0; j < QUADS; j++) {
        uint pack = team_lane() + j * TEAM;
        if (has_new_k && key == start) next_k[u][j] = fresh[1][pack], next_v[u][j] = fresh[2][pack];
        product += dot(fresh[0][pack], next_k[u][j]);
      }
      product = team_sum(product);
      scores[u] = key < end ? masked(product, head, 0, key) : -INFINITY;
      highest = max(highest, scores[u]);
    }
    float shrink = exp2((top - highest) * to_exponent);
    top = highest;
    total *= shrink;
    [[unroll]] for (uint j = 0; j < QUADS; j++) sums[j] *= shrink;
    [[unroll]] for (uint u = 0; u < UNROLL; u++) {
      float weight = exp2((scores[u] - top) * to_exponent);
      total += weight;
      [[unroll]] for (uint j = 0; j < QUADS; j++) sums[j] += weight * next_v[u][j];
    }
    first += UNROLL * TEAMS;
    if (first < end) fetch(head / group, first, end);
  }

  if (team_lane() == 0) team_tops[thread / TEAM] = top;
  barrier();
  float highest = LOWEST;
  UNROLLED for (uint t = 0; t < TEAMS; t++) highest = max(highest, team_tops[t]);
  float shrink = exp2((top - highest) * to_exponent);
  [[unroll]] for (uint j = 0; j < QUADS; j++) team_sums[thread / TEAM][team_lane() + j * TEAM] = shrink * sums[j];
  if (team_lane() == 0) team_sums[thread / TEAM][PACKS].x = shrink * total;
  barrier();
  for (uint channel = thread; channel < V_DIM; channel += THREADS) {
    vec2 sum = vec2(0);
    UNROLLED for (uint t = 0; t < TEAMS; t++) sum += vec2(team_sums[t][channel / 4][channel % 4], team_sums[t][PACKS].x);
    store_result(split, batch, head, channel, sum.y == 0 ? 0 : sum.x / sum.y);
    if (channel == 0) {
      store_softmax(split, batch, head, 0, highest);
      store_softmax(split, batch, head, 1, sum.y == 0 ? (splits > 1 ? -INFINITY : 0) : log2(sum.y));
    }
  }
}

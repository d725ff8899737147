// Attention for a single query, as in decoding: out = softmax(scale q k^T + mask) v.
//
// Each key is used once, so tiles gain nothing and the speed is that of reading k and v. A workgroup takes one head.
// TEAM threads share the channels of a key. SLICES such sets take different keys, each with an online softmax as in
// forward.comp, and at the end their accumulators are rescaled to one maximum and added.
// Split-K (flash decoding): a long row is cut into `split_k` parts, a workgroup each, which merge.comp joins likewise.
//
// With `new_k` and `new_v` this is a whole step of a KV cache: q and the new key are rotated by `angles`, and the new key
// and value are written at `starts`. Other workgroups cannot wait for that write, so each uses a copy of its own.
layout(local_size_x = THREADS) in;

#include "attention/scores.glsl"
#include "team.glsl"

constant uint split_k;
input reused float new_k[batches][kv_heads][DIM];
input reused float new_v[batches][kv_heads][V_DIM];
input reused float angles[batches][DIM];
inout float k_cache[batches][kv_heads][keys][DIM];  // the same memory as k and v
inout float v_cache[batches][kv_heads][keys][V_DIM];
output float result[split_k][batches][heads][V_DIM];
output float softmax[split_k][batches][heads][2];

const uint SLICES = THREADS / TEAM, PACKS = TEAM * VECTORS;
uint slice_index() { return thread / TEAM; }

shared vec4 new_token[3][PACKS];  // the query, the new key and the new value
shared float slice_maxes[SLICES];
shared vec4 slice_sums[SLICES][PACKS + 1];  // the last holds the sum of the weights

void load_new_token(uint head) {
  uint kv_head = head / group_size();
  bool writes = has_new_k && head % group_size() == 0 && workgroup.x == 0 && start < real_keys;
  for (uint channel = thread; channel < 4 * PACKS; channel += THREADS) {
    vec2 own = vec2(0);
    if (channel < DIM) own = vec2(load_q(batch, head, 0, channel), load_new_k(batch, kv_head, channel));
    if (has_angles && channel < DIM) {
      const uint PAIRS = (DIM + 1) / 2;
      uint opposite = (channel + PAIRS) % DIM, pair = channel % PAIRS;
      vec2 partner = vec2(load_q(batch, head, 0, opposite), load_new_k(batch, kv_head, opposite));
      own = own * load_angles(batch, pair) + (channel < PAIRS ? -partner : partner) * load_angles(batch, PAIRS + pair);
    }
    vec3 values = vec3(own, channel < V_DIM ? load_new_v(batch, kv_head, channel) : 0);
    [[unroll]] for (uint i = 0; i < 3; i++) new_token[i][channel / 4][channel % 4] = values[i];
    if (writes && channel < DIM) store_k_cache(batch, kv_head, start, channel, values.y);
    if (writes && channel < V_DIM) store_v_cache(batch, kv_head, start, channel, values.z);
  }
  barrier();
}

vec4 next_k[UNROLL][VECTORS], next_v[UNROLL][VECTORS];

// Loads this slice's next UNROLL keys and values at once, which hides their latency.
void prefetch(uint kv_head, uint first, uint end) {
  [[unroll]] for (uint u = 0; u < UNROLL; u++)
    [[unroll]] for (uint j = 0; j < VECTORS; j++) {
      uint key = first + u * SLICES + slice_index(), channel = 4 * (team_lane() + j * TEAM);
      bool stored = key < end && !(has_new_k && key == start);
      next_k[u][j] = stored && channel < DIM ? load4_k(batch, kv_head, key, channel) : vec4(0);
      next_v[u][j] = stored && channel < V_DIM ? load4_v(batch, kv_head, key, channel) : vec4(0);
    }
}

void main() {
  enter_sequence(workgroup.z);
  uint head = workgroup.y, split = workgroup.x, k_per_split = ceil_div(real_keys, split_k);
  uint first = split * k_per_split, end = min(real_keys, first + k_per_split);
  prefetch(head / group_size(), first, end);
  load_new_token(head);

  float running_max = LOWEST, running_sum = 0;
  vec4 accumulators[VECTORS];
  [[unroll]] for (uint j = 0; j < VECTORS; j++) accumulators[j] = vec4(0);
  while (first < end) {  // the online softmax, UNROLL keys at a time
    float scores[UNROLL], new_max = running_max;
    [[unroll]] for (uint u = 0; u < UNROLL; u++) {
      uint key = first + u * SLICES + slice_index();
      float dot_product = 0;
      [[unroll]] for (uint j = 0; j < VECTORS; j++) {
        uint pack = team_lane() + j * TEAM;
        if (has_new_k && key == start) next_k[u][j] = new_token[1][pack], next_v[u][j] = new_token[2][pack];
        dot_product += dot(new_token[0][pack], next_k[u][j]);
      }
      dot_product = team_sum(dot_product);
      scores[u] = key < end ? masked(dot_product, head, 0, key) : -INFINITY;
      new_max = max(new_max, scores[u]);
    }
    float rescale = exp2((running_max - new_max) * log2_scale());
    running_max = new_max;
    running_sum *= rescale;
    [[unroll]] for (uint j = 0; j < VECTORS; j++) accumulators[j] *= rescale;
    [[unroll]] for (uint u = 0; u < UNROLL; u++) {
      float p = exp2((scores[u] - running_max) * log2_scale());
      running_sum += p;
      [[unroll]] for (uint j = 0; j < VECTORS; j++) accumulators[j] += p * next_v[u][j];
    }
    first += UNROLL * SLICES;
    if (first < end) prefetch(head / group_size(), first, end);
  }

  // Join the slices.
  if (team_lane() == 0) slice_maxes[slice_index()] = running_max;
  barrier();
  float maximum = LOWEST;
  UNROLLED for (uint t = 0; t < SLICES; t++) maximum = max(maximum, slice_maxes[t]);
  float rescale = exp2((running_max - maximum) * log2_scale());
  [[unroll]] for (uint j = 0; j < VECTORS; j++)
    slice_sums[slice_index()][team_lane() + j * TEAM] = rescale * accumulators[j];
  if (team_lane() == 0) slice_sums[slice_index()][PACKS].x = rescale * running_sum;
  barrier();
  for (uint channel = thread; channel < V_DIM; channel += THREADS) {
    vec2 sum = vec2(0);
    UNROLLED for (uint t = 0; t < SLICES; t++)
      sum += vec2(slice_sums[t][channel / 4][channel % 4], slice_sums[t][PACKS].x);
    store_result(split, batch, head, channel, sum.y == 0 ? 0 : sum.x / sum.y);
    if (channel == 0) {
      store_softmax(split, batch, head, 0, maximum);
      store_softmax(split, batch, head, 1, sum.y == 0 ? (split_k > 1 ? -INFINITY : 0) : log2(sum.y));
    }
  }
}

// What every attention shader starts from: the operands, and which keys a query sees.
//
//   out = softmax(scale q k^T + mask) v
//
// Query head h reads key/value head h / (heads / kv_heads). With `starts`, a sequence has that many keys in a cache
// before its first query. With `lengths`, only that many of its new tokens are real and the rest are padding.
constant uint batches, heads, kv_heads, queries, keys;
constant float scale;  // positive
input reused float q[batches][heads][queries][DIM];
input reused float k[batches][kv_heads][keys][DIM];
input reused float v[batches][kv_heads][keys][V_DIM];
input reused MASK mask[batches][heads][queries][keys];
input reused int starts[batches];
input reused int lengths[batches];

uint group_size() { return heads / kv_heads; }  // of grouped-query attention

// A row's running maximum starts here rather than at -inf, so a row that sees no key gives zeros and not NaN.
const float LOWEST = -3.4028234e38;

uint batch, start, real_keys;

void enter_sequence(uint index) {
  batch = index;
  start = uint(load_starts(batch));
  uint most = has_starts ? queries : keys;
  real_keys = min(keys, start + (has_lengths ? uint(clamp(load_lengths(batch), 0, int(most))) : most));
}

float with_mask(float score, bool keep) { return keep ? score * scale : -INFINITY; }
float with_mask(float score, float bias) { return fma(score, scale, bias); }

// The softmax is taken of exp2(score * log2_scale()). Without a mask, `scale` is left for there, where it costs nothing.
float log2_scale() { return (has_mask ? 1.0 : scale) * 1.44269504089; }

// The score, from q . k.
float masked(float dot_product, uint head, uint query, uint key) {
  if (key >= real_keys || (CAUSAL != 0 && key > start + query)) return -INFINITY;
  if (!has_mask) return dot_product;
  return query < queries ? with_mask(dot_product, load_mask(batch, head, query, key)) : -INFINITY;
}

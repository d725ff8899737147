// Writes new keys and values into a KV cache, after the `starts` tokens that each sequence has there already.
//
// One thread copies four channels of one token. Padding, and whatever would not fit, is left out.
layout(local_size_x = THREADS) in;

constant uint batches, heads, tokens, capacity, dim;
input float new_k[batches][heads][tokens][dim];
input float new_v[batches][heads][tokens][dim];
input reused int starts[batches];
input reused int lengths[batches];
inout float k_cache[batches][heads][capacity][dim];
inout float v_cache[batches][heads][capacity][dim];

void main() {
  uint n = workgroup.x * THREADS + thread, head = workgroup.y, batch = workgroup.z;
  uint token = n / ceil_div(dim, 4), channel = n % ceil_div(dim, 4) * 4, place = uint(load_starts(batch)) + token;
  if (token >= tokens || place >= capacity || (has_lengths && int(token) >= load_lengths(batch))) return;
  store4_k_cache(batch, head, place, channel, load4_new_k(batch, head, token, channel));
  store4_v_cache(batch, head, place, channel, load4_new_v(batch, head, token, channel));
}

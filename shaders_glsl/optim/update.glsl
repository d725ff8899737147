// What the optimisers share. One dispatch updates many parameters, which lie end to end, each padded to whole chunks.
//
// One thread handles four weights. Each chunk counts its own steps, so a parameter that sat some out stays right.
// Nothing changes while the device has a fault, or when scaled gradients have overflowed.
// Settings 0 and 1 are the learning rate and the weight decay, which is added to the gradient unless it is DECOUPLED.
layout(local_size_x = THREADS) in;

constant uint count, chunks, groups, half_count;
input float settings[8];  // in a buffer, so that a captured step follows a changing learning rate
input float gradients[count];
input int filled[chunks];  // how much of each chunk is no padding, which among the gradients may hold anything
input int faults[4];
input bool overflowed;
inout float weights[count];
inout int steps[chunks];
// A captured step under autocast keeps a half copy of the weights that it would otherwise cast at its start.
input int half_places[groups];  // where in the copy each workgroup's weights go, or -1
inout float half_weights[half_count];

// What to take from the four weights from `first` on, at their `step`-th update.
vec4 change(uint first, vec4 gradient, float lr, int step);

// State that a NaN or an overflow has spoiled starts afresh. Otherwise it would spoil restored weights for ever.
bvec4 spoiled(vec4 state) { return equal(floatBitsToUint(state) & 0x7F800000u, uvec4(0x7F800000u)); }
vec4 afresh(vec4 state, bvec4 is_spoiled) { return mix(state, vec4(0), is_spoiled); }

// The padding stays zero even if eps is.
vec4 quotient(vec4 a, vec4 b) { return mix(a / b, vec4(0), equal(a, vec4(0))); }

void main() {
  uint first = 4 * (workgroup.x * THREADS + thread), safe = min(first, count - 4);
  int step = load_steps(safe / CHUNK) + 1;
  vec4 weight = load4_weights(safe), gradient = load4_gradients(safe);
  if (has_filled) gradient = mix(vec4(0), gradient, inside(safe % CHUNK, load_filled(safe / CHUNK)));
  int half_place = has_half_places ? load_half_places(workgroup.x) : -1;
  bool halted = load_faults(0) != 0 || load_overflowed();
  memoryBarrierBuffer();
  barrier();  // the whole chunk has read its count before one thread raises it
  if (first >= count || halted) return;
  if (first % CHUNK == 0) store_steps(first / CHUNK, step);

  float lr = load_settings(0), decay = load_settings(1);
  if (MAXIMIZE != 0) gradient = -gradient;
  if (DECOUPLED != 0) weight *= 1 - lr * decay;
  else gradient += decay * weight;
  weight -= change(first, gradient, lr, step);
  store4_weights(first, weight);
  if (half_place >= 0) store4_half_weights(half_place + 4 * thread, weight);
}

// What the optimisers share. One dispatch updates many parameters, which lie end to end, each padded to whole chunks.
//
// One thread handles four weights. Each chunk counts its own steps, so a parameter that sat some out stays right.
// Nothing changes while the device has a fault, or when scaled gradients have overflowed.
layout(local_size_x = THREADS) in;

constant uint count, chunks;
input float settings[8];  // in a buffer, so that a captured step follows a changing learning rate
input float gradients[count];
input int faults[4];
input bool overflowed;
inout float weights[count];
inout int steps[chunks];

// The new values of the four weights from `first` on, at their `step`-th update.
vec4 update(uint first, vec4 weight, vec4 gradient, int step);

void main() {
  uint first = 4 * (workgroup.x * THREADS + thread), safe = min(first, count - 4);
  int step = load_steps(safe / CHUNK) + 1;
  vec4 weight = load4_weights(safe), gradient = load4_gradients(safe);
  bool halted = load_faults(0) != 0 || load_overflowed();
  memoryBarrierBuffer();
  barrier();  // the whole chunk has read its count before one thread raises it
  if (first >= count || halted) return;
  if (first % CHUNK == 0) store_steps(first / CHUNK, step);
  store4_weights(first, update(first, weight, gradient, step));
}

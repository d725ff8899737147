// The first pass of a stable sort: orders each run of 2^RUN_BITS keys in a line, and keeps its first `kept`.
//
// A workgroup sorts whole runs in shared memory with a bitonic network, in which each step compares the pairs of
// places that differ in one bit. Positions break ties, so the sort is stable. A thread takes into registers the places
// that differ in OWN_BITS neighbouring bits, and so makes that many steps between barriers.
layout(local_size_x = THREADS) in;

constant uint lines, size, runs, kept, sorted_size;
input int keys[lines][size];
output int sorted_keys[lines][sorted_size];
output int positions[lines][sorted_size];

const uint RUN = 1 << RUN_BITS, OWN = 1 << OWN_BITS, TILE = THREADS * OWN;
shared ivec2 entries[TILE + TILE / 16];  // a key and its position
uint padded(uint place) { return place + place / 16; }  // the gaps avoid bank conflicts

// The steps for bits `high` - 1 down to `low`, of the stage that makes sorted stretches of 2^stage.
void make_steps(int stage, int high, int low) {
  uint first = (thread >> low << (low + OWN_BITS)) + (thread & ((1u << low) - 1));
  ivec2 own[OWN];
  [[unroll]] for (uint i = 0; i < OWN; i++) own[i] = entries[padded(first + (i << low))];
  [[unroll]] for (int bit = OWN_BITS - 1; bit >= 0; bit--) {
    if (low + bit >= high) continue;
    [[unroll]] for (uint pair = 0; pair < OWN / 2; pair++) {
      uint i = pair + (pair >> bit << bit), j = i + (1u << bit);
      ivec2 a = own[i], b = own[j];
      bool falling = ((first | i << low) & (RUN - 1) & 1u << stage) != 0;
      bvec2 swap = bvec2((a.x == b.x ? a.y > b.y : a.x > b.x) != falling);
      own[i] = mix(a, b, swap);
      own[j] = mix(b, a, swap);
    }
  }
  [[unroll]] for (uint i = 0; i < OWN; i++) entries[padded(first + (i << low))] = own[i];
}

void main() {
  UNROLLED for (uint i = 0; i < OWN; i++) {
    uint place = i * THREADS + thread, run = workgroup.x * (TILE / RUN) + place / RUN;
    uint line = run / runs, position = run % runs * RUN + place % RUN;
    int key = load_keys(min(line, lines - 1), min(position, size - 1));
    entries[padded(place)] = ivec2(position < size ? key : 0x7FFFFFFF, position);
  }
  barrier();
  UNROLLED for (int stage = 1; stage <= RUN_BITS; stage++) {
    UNROLLED for (int high = stage; high > 0; high -= OWN_BITS) {
      make_steps(stage, high, max(high - OWN_BITS, 0));
      barrier();
    }
  }
  UNROLLED for (uint i = 0; i < OWN; i++) {
    uint place = i * THREADS + thread, run = workgroup.x * (TILE / RUN) + place / RUN;
    ivec2 sorted = entries[padded(place)];
    if (run / runs >= lines || place % RUN >= kept || sorted.y >= size) continue;
    store_sorted_keys(run / runs, run % runs * kept + place % RUN, sorted.x);
    store_positions(run / runs, run % runs * kept + place % RUN, sorted.y);
  }
}

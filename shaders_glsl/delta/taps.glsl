// What the short convolution and its gradient share. Channels come last, as a linear layer leaves them. A thread owns
// four channels of a segment of SEGMENT tokens, and slides a window of TAPS tokens over it in registers.
layout(local_size_x = THREADS) in;

constant uint batch, tokens, channels, segments;
input reused float x[batch][tokens][channels];
input reused float history[batch][HISTORY][channels];  // the TAPS - 1 tokens before the first; zeros if absent
input reused float weight[TAPS][channels];

#define FOR_EACH_TAP(tap) [[unroll]] for (uint tap = 0; tap < TAPS; tap++)

uint sequence, segment, channel;
vec4 taps[TAPS], window[TAPS];

// Says whether this thread has anything to do.
bool find_place() {
  uint place = workgroup.x * THREADS + thread, vectors = ceil_div(channels, 4);
  channel = place % vectors * 4, segment = place / vectors % segments, sequence = place / vectors / segments;
  UNROLLED for (uint tap = 0; tap < TAPS; tap++) taps[tap] = load4_weight(tap, channel);
  return sequence < batch;
}

// The input, counted from the start of the history.
vec4 input_at(uint n) { return n < HISTORY ? load4_history(sequence, n, channel) : load4_x(sequence, n - HISTORY, channel); }

void slide(vec4 newest) {
  FOR_EACH_TAP(tap) window[tap] = tap < HISTORY ? window[min(tap + 1, HISTORY)] : newest;
}

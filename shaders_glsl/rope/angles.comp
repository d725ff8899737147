// The table that RoPE reads: for each token, the cosines and then the sines of position * frequencies.
//
// A token's position is its number, plus `offset`, plus its sequence's entry in `starts`. One thread does one angle.
layout(local_size_x = THREADS) in;

constant uint batches, tokens, pairs;
constant int offset;
input float frequencies[pairs];
input int starts[batches];
output float angles[batches][tokens][2][pairs];

#include "math.glsl"

void main() {
  uint n = workgroup.x * THREADS + thread, batch = workgroup.y, token = n / pairs, pair = n % pairs;
  if (token >= tokens) return;
  vec2 turn = sincos(float(offset + load_starts(batch) + int(token)) * load_frequencies(pair));
  store_angles(batch, token, 0, pair, turn.y);
  store_angles(batch, token, 1, pair, turn.x);
}

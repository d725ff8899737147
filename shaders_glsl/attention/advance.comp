// Counts new tokens into a KV cache: filled += tokens, or each sequence's `lengths`. One thread takes one sequence.
//
// The count lives on the device, so one captured step serves every position. A full cache is reported as a fault.
layout(local_size_x = THREADS) in;

#include "fault.glsl"

constant uint batches, tokens, capacity;
input int lengths[batches];
inout int filled[batches];

void main() {
  uint batch = workgroup.x * THREADS + thread;
  if (batch >= batches) return;
  int total = load_filled(batch) + (has_lengths ? clamp(load_lengths(batch), 0, int(tokens)) : int(tokens));
  if (total == 0 || check_index(total - 1, capacity)) store_filled(batch, total);
}

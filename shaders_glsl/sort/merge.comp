// A later pass of a stable sort: merges each WAYS neighbouring sorted runs of `run` keys, and keeps the first `kept`.
//
// One thread takes one key. Its place is the number of keys that come before it, found in each of the other runs by
// binary search. Those searches do not depend on each other, so their loads overlap.
layout(local_size_x = THREADS) in;

constant uint lines, size, run, kept, merged_size;
input reused int keys[lines][size];
input int positions[lines][size];
output int merged_keys[lines][merged_size];
output int merged_positions[lines][merged_size];

void main() {
  uint n = workgroup.x * THREADS + thread, line = n / size, i = n % size;
  if (line >= lines) return;
  uint group = i / (WAYS * run), own = i / run % WAYS, before[WAYS], place = 0;
  int key = load_keys(line, i);
  [[unroll]] for (uint way = 0; way < WAYS; way++) before[way] = 0;
  for (uint step = 1u << findMSB(run); step > 0; step /= 2) {
    [[unroll]] for (uint way = 0; way < WAYS; way++) {
      uint probe = (group * WAYS + way) * run + before[way] + step - 1;
      int rival = load_keys(line, min(probe, size - 1));
      if (before[way] + step <= run && probe < size && (way < own ? rival <= key : rival < key)) before[way] += step;
    }
  }
  [[unroll]] for (uint way = 0; way < WAYS; way++) place += way == own ? i % run : before[way];
  if (place >= kept) return;
  store_merged_keys(line, group * kept + place, key);
  store_merged_positions(line, group * kept + place, load_positions(line, i));
}

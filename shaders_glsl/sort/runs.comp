// The first pass of a stable sort: orders each run of RUN keys in a line, and keeps its first `kept`.
//
// One thread takes one key and counts the keys of its run that come before it. That count is its place.
layout(local_size_x = THREADS) in;

constant uint lines, size, runs, kept, sorted_size;
input int keys[lines][size];
output int sorted_keys[lines][sorted_size];
output int positions[lines][sorted_size];

shared int neighbours[THREADS];

void main() {
  uint run = workgroup.x * (THREADS / RUN) + thread / RUN, own = thread % RUN;
  uint line = run / runs, position = run % runs * RUN + own;
  bool exists = line < lines && position < size;
  int key = exists ? load_keys(line, position) : 0x7FFFFFFF;
  neighbours[thread] = key;
  barrier();
  uint place = 0;
  UNROLLED for (uint other = 0; other < RUN; other++) {
    int rival = neighbours[thread - own + other];
    place += uint(other < own ? rival <= key : rival < key);
  }
  if (!exists || place >= kept) return;
  store_sorted_keys(line, run % runs * kept + place, key);
  store_positions(line, run % runs * kept + place, int(position));
}

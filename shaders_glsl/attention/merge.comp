// Joins attention over several spans of the keys into attention over them all.
//
// Each span's result counts in proportion to its share of the softmax's sum, exp2((top - highest) * unit + log_sum),
// which is zero for a span with no keys. A workgroup takes one query, and a thread one channel at a time.
layout(local_size_x = THREADS) in;

constant uint splits, rows, channels;
constant float unit;
input reused float parts[splits][rows][channels];
input reused float part_softmax[splits][rows][2];
output float result[rows][channels];
output float softmax[rows][2];

void main() {
  uint row = workgroup.x;
  float highest = load_part_softmax(0, row, 0);
  for (uint split = 1; split < splits; split++) highest = max(highest, load_part_softmax(split, row, 0));
  for (uint channel = thread; channel < channels; channel += THREADS) {
    float sum = 0, total = 0;
    for (uint split = 0; split < splits; split++) {
      float share = exp2((load_part_softmax(split, row, 0) - highest) * unit + load_part_softmax(split, row, 1));
      sum += share * load_parts(split, row, channel);
      total += share;
    }
    store_result(row, channel, total == 0 ? 0 : sum / total);
    if (channel == 0) {
      store_softmax(row, 0, highest);
      store_softmax(row, 1, total == 0 ? 0 : log2(total));
    }
  }
}

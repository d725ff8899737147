// The reduction of split-K attention: joins attention over several parts of the keys into attention over them all.
//
// A part's result is weighted by its softmax's sum, rescaled to the common maximum:
//
//   weight = exp2((part's maximum - maximum) * log2_scale + log2 of the part's sum)        zero for a part with no keys
//
// A workgroup takes one query, and a thread one channel at a time.
layout(local_size_x = THREADS) in;

constant uint split_k, rows, channels;
constant float log2_scale;
input reused float parts[split_k][rows][channels];
input reused float part_softmax[split_k][rows][2];
output float result[rows][channels];
output float softmax[rows][2];

void main() {
  uint row = workgroup.x;
  float maximum = load_part_softmax(0, row, 0);
  for (uint split = 1; split < split_k; split++) maximum = max(maximum, load_part_softmax(split, row, 0));
  for (uint channel = thread; channel < channels; channel += THREADS) {
    float sum = 0, total = 0;
    for (uint split = 0; split < split_k; split++) {
      float weight = exp2((load_part_softmax(split, row, 0) - maximum) * log2_scale + load_part_softmax(split, row, 1));
      sum += weight * load_parts(split, row, channel);
      total += weight;
    }
    store_result(row, channel, total == 0 ? 0 : sum / total);
    if (channel == 0) {
      store_softmax(row, 0, maximum);
      store_softmax(row, 1, total == 0 ? 0 : log2(total));
    }
  }
}

// Softmax cross-entropy and its gradient in one pass. For a row of logits z with label y and smoothing e:
//
//   target = (1 - e) onehot(y) + e / classes        loss = logsumexp(z) - target . z        dloss/dz = softmax(z) - target
//
// A team of threads shares a row. The gradient is scaled afterwards, and fusion folds that into the store.
layout(local_size_x = THREADS) in;

constant uint rows, size;  // `size` is the number of classes
constant int ignore_index;
constant float smoothing;
input reused float logits[rows][size];
input int labels[rows];
output float losses[rows];
output float gradient[rows][size];

#include "fault.glsl"
#include "team.glsl"

void main() {
  uint row = min(team, rows - 1);  // spare teams repeat the last row, because all must reach the barriers
  int label = load_labels(row);
  bool counted = label != ignore_index && check_index(label, size);

  // The running maximum keeps exp from overflowing; the sum is rescaled whenever it rises.
  float top = -3.4e38, total = 0, logit_sum = 0, chosen = 0;
  for (uint column = 4 * member; column < size; column += 4 * TEAM) {
    vec4 z = load4_logits(row, column);
    logit_sum += sum4(z);
    chosen += sum4(mix(vec4(0), z, equal(column + uvec4(0, 1, 2, 3), uvec4(label))));
    z = mix(vec4(-INFINITY), z, inside(column, size));
    float new_top = max(top, max4(z));
    total = total * exp(top - new_top) + sum4(exp(z - new_top));
    top = new_top;
  }
  float row_top = team_max(top);
  float picked = smoothing == 0 ? chosen : (1 - smoothing) * chosen + smoothing / size * logit_sum;
  vec2 sums = team_sum2(vec2(total * exp(top - row_top), picked));
  if (team >= rows) return;

  precise float loss = (row_top - sums.y) + log(sums.x);  // in this order, or huge logits swallow the logarithm
  if (member == 0) store_losses(row, counted ? loss : 0);
  if (!has_gradient) return;
  for (uint column = 4 * member; column < size; column += 4 * TEAM) {
    vec4 probability = exp(load4_logits(row, column) - row_top) / sums.x;
    vec4 target = (1 - smoothing) * vec4(equal(column + uvec4(0, 1, 2, 3), uvec4(label))) + smoothing / size;
    store4_gradient(row, column, counted ? probability - target : vec4(0));
  }
}

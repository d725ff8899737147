// Softmax cross-entropy and its gradient in one pass. For a row of logits z with label y and smoothing e:
//
//   target = (1 - e) onehot(y) + e / classes        loss = logsumexp(z) - target . z        dloss/dz = softmax(z) - target
//
// TEAM threads share a row. The gradient is scaled afterwards, and fusion folds that into the store.
layout(local_size_x = THREADS) in;

constant uint rows, size;  // `size` is the number of classes
constant int ignore_index;
constant float smoothing;
input reused float logits[rows][size];
input int labels[rows];
output float losses[rows];
output float gradient[rows][size];
// A thread stores just the elements that it has loaded, so the gradient may overwrite logits that nothing needs later.
#pragma fusion in_place(input = logits, output = gradient)

#include "fault.glsl"
#include "team.glsl"

void main() {
  uint row = min(team_row(), rows - 1), lane = team_lane();  // clamped, because all must reach the barriers
  int label = load_labels(row);
  bool counted = label != ignore_index && check_index(label, size);

  // Online softmax: the running maximum keeps exp from overflowing; the sum is rescaled whenever it rises.
  float running_max = -3.4e38, running_sum = 0, logit_sum = 0, chosen = 0;
  for (uint column = 4 * lane; column < size; column += 4 * TEAM) {
    vec4 z = load4_logits(row, column);
    logit_sum += sum4(z);
    chosen += sum4(mix(vec4(0), z, equal(column + uvec4(0, 1, 2, 3), uvec4(label))));
    z = mix(vec4(-INFINITY), z, inside(column, size));
    float new_max = max(running_max, max4(z));
    running_sum = running_sum * exp(running_max - new_max) + sum4(exp(z - new_max));
    running_max = new_max;
  }
  float row_max = team_max(running_max);
  float picked = smoothing == 0 ? chosen : (1 - smoothing) * chosen + smoothing / size * logit_sum;
  vec2 sums = team_sum2(vec2(running_sum * exp(running_max - row_max), picked));
  if (team_row() >= rows) return;

  precise float loss = (row_max - sums.y) + log(sums.x);  // in this order, or huge logits swallow the logarithm
  if (lane == 0) store_losses(row, counted ? loss : 0);
  if (!has_gradient) return;
  for (uint column = 4 * lane; column < size; column += 4 * TEAM) {
    vec4 probability = exp(load4_logits(row, column) - row_max) / sums.x;
    vec4 target = (1 - smoothing) * vec4(equal(column + uvec4(0, 1, 2, 3), uvec4(label))) + smoothing / size;
    store4_gradient(row, column, counted ? probability - target : vec4(0));
  }
}

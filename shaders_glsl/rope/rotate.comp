// Rotary position embedding: channels i and i + dim / 2 of each token turn together, as a point in the plane.
//
//   y[i] = x[i] cos - x[i + dim / 2] sin        y[i + dim / 2] = x[i + dim / 2] cos + x[i] sin
//
// The gradient is the same with `direction` -1. One thread turns four neighbouring pairs. The tokens of all heads are
// taken in the order in which they lie in memory: the axes are [batch, head, token] or [batch, token, head].
layout(local_size_x = THREADS) in;

constant uint batches, outer, inner, pairs;
constant float direction;
input float x[batches][outer][inner][2][pairs];
input reused float angles[batches][outer][inner][2][pairs];
output float y[batches][outer][inner][2][pairs];

void main() {
  uint n = workgroup.x * THREADS + thread, vectors = ceil_div(pairs, 4);
  uint pair = n % vectors * 4, j = n / vectors % inner, i = n / vectors / inner % outer, batch = n / vectors / inner / outer;
  if (batch >= batches) return;
  vec4 low = load4_x(batch, i, j, 0, pair), high = load4_x(batch, i, j, 1, pair);
  vec4 cosines = load4_angles(batch, i, j, 0, pair), sines = direction * load4_angles(batch, i, j, 1, pair);
  store4_y(batch, i, j, 0, pair, low * cosines - high * sines);
  store4_y(batch, i, j, 1, pair, high * cosines + low * sines);
}

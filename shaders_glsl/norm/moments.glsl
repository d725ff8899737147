// The count, the mean and the sum of squared deviations of some values, for four channels.
struct Moments { float count; vec4 mean, squares; };

// Two sets of values as one (Chan, Golub and LeVeque). No large sums are subtracted, so an offset costs no accuracy.
Moments merged(Moments a, Moments b) {
  float count = a.count + b.count, share = b.count / max(count, 1);
  vec4 gap = b.mean - a.mean;
  return Moments(count, a.mean + gap * share, a.squares + b.squares + gap * (gap * (a.count * share)));
}

// The moments of all `count` values that a column's threads have between them.
Moments column_moments(Moments own, float count) {
  vec4 mean = column_sum(own.mean * (own.count / count)), gap = own.mean - mean;
  return Moments(count, mean, column_sum(own.squares + gap * (gap * own.count)));
}

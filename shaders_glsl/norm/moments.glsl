// The count, the mean and the sum of squared deviations of some values, for four channels.
struct Moments { float count; vec4 mean, squares; };

// Two sets of values as one (Chan, Golub and LeVeque). No large sums are subtracted, so an offset costs no accuracy.
Moments merged(Moments a, Moments b) {
  float count = a.count + b.count, share = b.count / max(count, 1);
  vec4 gap = b.mean - a.mean;
  return Moments(count, a.mean + gap * share, a.squares + b.squares + gap * (gap * (a.count * share)));
}

// Moments in the making: a thread sums the deviations from one of its values, the `shift`, which lies near the mean.
struct Deviations { float count; vec4 shift, sum, squares; };

void add_value(inout Deviations own, vec4 x, bool counts) {
  vec4 deviation = mix(vec4(0), x - own.shift, bvec4(counts));
  own.count += float(counts), own.sum += deviation, own.squares += deviation * deviation;
}

Moments moments_of(Deviations own) {
  vec4 offset = own.sum / max(own.count, 1);
  return Moments(own.count, own.shift + offset, own.squares - offset * own.sum);
}

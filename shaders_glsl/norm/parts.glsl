// What the first pass of batch norm leaves for each part of the rows: moments, or for the gradient two plain sums, which
// travel in the same struct. COLUMN_SUMS says which.
#include "norm/moments.glsl"

#define MOMENTS 1

Moments joined(Moments a, Moments b) {
  return COLUMN_SUMS == MOMENTS ? merged(a, b) : Moments(0, a.mean + b.mean, a.squares + b.squares);
}

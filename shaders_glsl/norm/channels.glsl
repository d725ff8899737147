// What the passes of batch, group and instance norm share. They see x as [sample][row][channel], where a row is a pixel.
// Statistics are taken over all rows of one sample, and over a GROUP of neighbouring channels. Batch norm is the case
// of a single sample that holds the whole batch, and groups of one.
#include "columns.glsl"
#include "norm/moments.glsl"

constant uint samples, channels;
input float x[samples][rows][channels];

// For each of four channels, the value of the `member`-th channel of its group in the i-th partial result.
uvec4 members(uint channel, uint member) { return min(channel + uvec4(0, 1, 2, 3), channels - 1) / GROUP * GROUP + member; }
#define OF_MEMBERS(load, i, at) \
  vec4(load(workgroup.z, i, at.x), load(workgroup.z, i, at.y), load(workgroup.z, i, at.z), load(workgroup.z, i, at.w))

// The moments of all `count` values that a column's threads have between them.
Moments column_moments(Moments own, float count) {
  vec4 mean = column_sum(own.mean * (own.count / count)), gap = own.mean - mean;
  return Moments(count, mean, column_sum(own.squares + gap * (gap * own.count)));
}

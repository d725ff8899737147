// u = G w G^T: a 3 x 3 filter in the sixteen coordinates of winograd.glsl, with zeros up to whole tiles.
// One thread transforms one filter's weights for one channel. FLIPPED windows are walked backwards.
layout(local_size_x = THREADS) in;

constant uint batches, rows, channels, padded_rows, padded_channels;
input float w[batches][rows][channels][9];
output float u[batches][padded_channels][16][padded_rows];

vec4 spread(vec3 v) { return vec4(v.x, (v.x + v.z + v.y) / 2, (v.x + v.z - v.y) / 2, v.z); }

void main() {
  uint n = workgroup.x * THREADS + thread, row = n % padded_rows, channel = n / padded_rows, group = workgroup.y;
  if (channel >= padded_channels) return;
  mat3 weights = mat3(0);
  if (row < rows && channel < channels)
    [[unroll]] for (uint spot = 0; spot < 9; spot++)
      weights[spot / 3][spot % 3] = load_w(group, row, channel, FLIPPED != 0 ? 8 - spot : spot);
  mat4x3 halfway = transpose(mat3x4(spread(weights[0]), spread(weights[1]), spread(weights[2])));
  [[unroll]] for (uint p = 0; p < 16; p++) store_u(group, channel, p, row, spread(halfway[p % 4])[p / 4]);
}

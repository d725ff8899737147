// u = G w G^T: a 3 x 3 filter in the sixteen coordinates of winograd.glsl, with zeros up to whole tiles.
// One thread transforms one filter's weights for one channel. FLIPPED reverses the taps, for the input's gradient.
layout(local_size_x = THREADS) in;

constant uint batches, M, channels, padded_m, padded_k;
input float w[batches][M][channels][9];
output float u[batches][padded_k][16][padded_m];

vec4 spread(vec3 v) { return vec4(v.x, (v.x + v.z + v.y) / 2, (v.x + v.z - v.y) / 2, v.z); }

void main() {
  uint n = workgroup.x * THREADS + thread, row = n % padded_m, channel = n / padded_m, group = workgroup.y;
  if (channel >= padded_k) return;
  mat3 weights = mat3(0);
  if (row < M && channel < channels)
    [[unroll]] for (uint tap = 0; tap < 9; tap++)
      weights[tap / 3][tap % 3] = load_w(group, row, channel, FLIPPED != 0 ? 8 - tap : tap);
  mat4x3 halfway = transpose(mat3x4(spread(weights[0]), spread(weights[1]), spread(weights[2])));
  [[unroll]] for (uint p = 0; p < 16; p++) store_u(group, channel, p, row, spread(halfway[p % 4])[p / 4]);
}

// Lays the weights out as halo.comp keeps them in shared memory, so that it loads whole cache lines: TILE_K channels at
// a time, innermost, with zeros up to whole tiles. One thread moves four neighbouring channels.
layout(local_size_x = THREADS) in;

constant uint batches, M, channels, k_tiles, padded_m;
input float w[batches][M][TAPS][channels];
output float a[batches][k_tiles][padded_m][TAPS][TILE_K];

void main() {
  uint n = 4 * (workgroup.x * THREADS + thread), tap = n / TILE_K % TAPS, group = workgroup.y;
  uint row = n / (TILE_K * TAPS) % padded_m, k_tile = n / (TILE_K * TAPS) / padded_m;
  uint channel = k_tile * TILE_K + n % TILE_K;
  if (k_tile < k_tiles)
    store4_a(group, k_tile, row, tap, n % TILE_K,
             row < M && channel < channels ? load4_w(group, row, tap, channel) : vec4(0));
}

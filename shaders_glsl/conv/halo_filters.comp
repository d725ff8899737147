// Lays the weights out as halo.comp keeps them in shared memory, so that it loads whole cache lines: TILE_K channels at
// a time, innermost, with zeros up to whole tiles. One thread moves four neighbouring channels.
layout(local_size_x = THREADS) in;

constant uint batches, rows, channels, steps, padded_rows;
input float w[batches][rows][SPOTS][channels];
output float a[batches][steps][padded_rows][SPOTS][TILE_K];

void main() {
  uint n = 4 * (workgroup.x * THREADS + thread), spot = n / TILE_K % SPOTS, group = workgroup.y;
  uint row = n / (TILE_K * SPOTS) % padded_rows, step = n / (TILE_K * SPOTS) / padded_rows, channel = step * TILE_K + n % TILE_K;
  if (step < steps) store4_a(group, step, row, spot, n % TILE_K, row < rows && channel < channels ? load4_w(group, row, spot, channel) : vec4(0));
}

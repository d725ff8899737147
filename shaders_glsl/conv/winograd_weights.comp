// The gradients of a 3 x 3 convolution's weight and bias, by the GEMMs of winograd.glsl read backwards:
//
//   dw = G^T [ sum over blocks of (A g A^T) * (B^T d B) ] G        g: the gradient of a block of 2 x 2 outputs
//
// M counts filters, N channels and K blocks. K is long, so split-K is the rule.
// A gradient of even sizes comes in `blocks`, and any other in `pixels`.
#include "conv/winograd.glsl"

input reused float blocks[batches][M][images][block_rows][block_columns][4];
input reused float pixels[batches][M][images][out_height][out_width];
output float c[split_k][batches][M][9][N];
output float row_sums[split_k][batches][M];

const uint COUNT_A = TILE_K * TILE_M, LOADS_A = (COUNT_A + THREADS - 1) / THREADS;
const uint COUNT_B = TILE_K * TILE_N, LOADS_B = (COUNT_B + THREADS - 1) / THREADS;
vec4 next_a[LOADS_A];
mat4 next_b[LOADS_B];
float totals[LOADS_A];  // of the gradients that this thread has loaded

vec4 gradients_of(uint row, uint n) {
  if ((M % TILE_M != 0 && row >= M) || (K % TILE_K != 0 && n >= K)) return vec4(0);
  Block block = block_of(n);
  if (has_blocks) return load4_blocks(workgroup.z, row, block.image, block.row, block.column, 0);
  vec4 g;
  [[unroll]] for (uint e = 0; e < 4; e++) {
    uint y = 2 * block.row + e / 2, x = 2 * block.column + e % 2;
    g[e] = y < out_height && x < out_width ? load_pixels(workgroup.z, row, block.image, y, x) : 0;
  }
  return g;
}

// Neighbouring threads take neighbouring blocks, and a thread has the same block in all its loads.
void load_global(uvec2 corner, uint k) {
  [[unroll]] for (uint l = 0; l < LOADS_B; l++) {
    uint n = thread + l * THREADS;
    if (copy_in_bounds(n, COUNT_B)) next_b[l] = inputs_under(block_of(k + thread % TILE_K), corner.y + n / TILE_K);
  }
  [[unroll]] for (uint l = 0; l < LOADS_A; l++) {
    uint n = thread + l * THREADS;
    if (copy_in_bounds(n, COUNT_A)) next_a[l] = gradients_of(corner.x + n / TILE_K, k + thread % TILE_K);
  }
}

vec4 times_a(vec2 g) { return vec4(g.x, g.x + g.y, g.x - g.y, -g.y); }

void store_shared() {
  [[unroll]] for (uint l = 0; l < LOADS_B; l++) {
    uint n = thread + l * THREADS;
    if (copy_in_bounds(n, COUNT_B)) store_b(thread % TILE_K, n / TILE_K, transformed_inputs(next_b[l]));
  }
  [[unroll]] for (uint l = 0; l < LOADS_A; l++) {
    uint n = thread + l * THREADS, row = n / TILE_K;
    if (!copy_in_bounds(n, COUNT_A)) continue;
    vec4 upper = times_a(next_a[l].xy), lower = times_a(next_a[l].zw);
    mat4 m = mat4(upper, upper + lower, upper - lower, -lower);
    totals[l] += m[1][1];
    [[unroll]] for (uint p = 0; p < 16; p++)
      tiles[place_a(thread % TILE_K, 0, row / 4) + p * THREADS_M][row % 4] = m[p / 4][p % 4];
  }
}

vec3 times_gt(vec4 m) { return vec3(m.x + (m.y + m.z) / 2, (m.y - m.z) / 2, (m.y + m.z) / 2 + m.w); }

void emit(uint row, uint column, mat4 m) {
  mat3 w = mat3(times_gt(m[0] + (m[1] + m[2]) / 2), times_gt((m[1] - m[2]) / 2), times_gt((m[1] + m[2]) / 2 + m[3]));
  // A tap that met only zeros has a gradient of exactly zero. Here that is a difference of sums, and Adam would blow
  // its rounding error up to a full step, so what is too small to be told from that error is dropped.
  vec4 sizes = max(max(abs(m[0]), abs(m[1])), max(abs(m[2]), abs(m[3])));
  float largest = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), noise = is_finite(largest) ? 1e-6 * largest : 0;
  [[unroll]] for (uint tap = 0; tap < 9; tap++) {
    float value = w[tap / 3][tap % 3];
    store_c(workgroup.y, workgroup.z, row, tap, column, mix(value, 0.0, abs(value) < noise));
  }
}

void main() {
  [[unroll]] for (uint l = 0; l < LOADS_A; l++) totals[l] = 0;
  run_gemms();

  uvec2 corner = tile_corner();
  if (!has_row_sums || corner.y > 0) return;
  barrier();
  [[unroll]] for (uint l = 0; l < LOADS_A; l++) tiles[thread + l * THREADS].x = totals[l];
  barrier();
  if (thread >= TILE_M || corner.x + thread >= M) return;
  float total = 0;
  [[unroll]] for (uint k = 0; k < TILE_K; k++) total += tiles[thread * TILE_K + k].x;
  store_row_sums(workgroup.y, workgroup.z, corner.x + thread, total);
}

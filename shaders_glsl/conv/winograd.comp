// A 3 x 3 convolution by the GEMMs of winograd.glsl: M counts filters, N blocks and K channels.
// The filters come ready from winograd_filters.comp.
//
// Outputs of even sizes go to `blocks`, four at a time. Others go to `pixels`, which can leave a block's edge out.
#include "conv/winograd.glsl"

constant uint padded_m, padded_k;
input reused float u[batches * padded_k * 16 * padded_m];
output float blocks[split_k][batches][M][images][block_rows][block_columns][4];
output float pixels[split_k][batches][M][images][out_height][out_width];

const uint COUNT_A = TILE_K * 16 * TILE_M / 4, LOADS_A = (COUNT_A + THREADS - 1) / THREADS;
const uint COUNT_B = TILE_K * TILE_N, LOADS_B = (COUNT_B + THREADS - 1) / THREADS;
vec4 next_a[LOADS_A];
mat4 next_b[LOADS_B];

void load_global(uvec2 corner, uint k) {
  [[unroll]] for (uint l = 0; l < LOADS_B; l++) {
    uint n = thread + l * THREADS;
    if (copy_in_bounds(n, COUNT_B)) next_b[l] = inputs_under(block_of(corner.y + n % TILE_N), k + n / TILE_N);
  }
  uint first = ((workgroup.z * padded_k + k) * 16 + thread / (TILE_M / 4)) * padded_m
               + corner.x + thread % (TILE_M / 4) * 4;
  [[unroll]] for (uint l = 0; l < LOADS_A; l++)
    if (copy_in_bounds(thread + l * THREADS, COUNT_A))
      next_a[l] = load4_u(first + l * (THREADS / (TILE_M / 4)) * padded_m);
}

void store_shared() {
  [[unroll]] for (uint l = 0; l < LOADS_B; l++) {
    uint n = thread + l * THREADS;
    if (copy_in_bounds(n, COUNT_B)) store_b(n / TILE_N, n % TILE_N, transformed_inputs(next_b[l]));
  }
  [[unroll]] for (uint l = 0; l < LOADS_A; l++) {
    uint n = thread + l * THREADS, line = n / (TILE_M / 4);
    if (copy_in_bounds(n, COUNT_A)) tiles[place_a(line / 16, line % 16, n % (TILE_M / 4))] = next_a[l];
  }
}

vec2 times_at(vec4 m) { return vec2(m.x + m.y + m.z, m.y - m.z - m.w); }

void emit(uint row, uint column, mat4 m) {
  vec4 y = vec4(times_at(m[0] + m[1] + m[2]), times_at(m[1] - m[2] - m[3]));
  Block block = block_of(column);
  store4_blocks(workgroup.y, workgroup.z, row, block.image, block.row, block.column, 0, y);
  [[unroll]] for (uint e = 0; e < 4; e++) {
    uvec2 at = uvec2(2 * block.row + e / 2, 2 * block.column + e % 2);
    if (has_pixels && at.x < out_height && at.y < out_width)
      store_pixels(workgroup.y, workgroup.z, row, block.image, at.x, at.y, y[e]);
  }
}

void main() { run_gemms(); }

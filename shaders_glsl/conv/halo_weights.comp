// weight_gradient[filter, spot, channel] = sum over places of g[place, filter] * tile[place + the spot's offset, channel]
// The bias's gradient comes along, as the product of g with a matrix of ones.
//
// A workgroup makes TILE_M filters, TILE_N channels and TILE_SPOTS spots from `span` tiles of halo.glsl, and a
// reduction adds these `splits` afterwards. Each subgroup owns SUBGROUP_M filters, SUBGROUP_N channels and EACH_SPOTS spots.
#include "conv/halo.glsl"

constant uint splits, span, tile_count;
input reused float g[images][batches * rows][out_height * out_width];
output float c[splits][batches][rows][KERNEL_H * KERNEL_W][channels];
output float row_sums[splits][batches][rows];

const uint DOWN = SUBGROUP_M / MMA_M, ACROSS = SUBGROUP_N / MMA_N;  // the matrices of one subgroup, for each spot

// Memory holds packs of eight halves.
const uint PITCH_A = TILE_M / 8 | 1, PITCH_B = TILE_N / 8 | 1, START_B = PLACES * PITCH_A;
// At the end each subgroup passes its sums through the same memory, a matrix at a time.
const uint QUADS = MMA_M * MMA_N / 4;
shared uvec4 tiles[max(START_B + STAGED * PITCH_B, SUBGROUPS * QUADS)];

MatrixSum sums[EACH_SPOTS][DOWN][ACROSS], totals[DOWN];
uvec3 corner, own;  // the first filter, channel and spot: the workgroup's, and the subgroup's from there

uvec3 digits(uint n, uint first, uint second) { return uvec3(n % first, n / first % second, n / (first * second)); }

Pixel gradient_at(uint tile, uint place) { return output_at(tile, place / pitch, place % pitch); }

STAGING(stage_gradients, load_g, rows, out_width, gradient_at, PLACES, (TILE_M / 8), 0, PITCH_A)
STAGING(stage_inputs, load_x, channels, width, input_at, STAGED, (TILE_N / 8), START_B, PITCH_B)

void multiply() {
  [[dont_unroll]] for (uint place = 0; place < PLACES; place += MMA_K) {
    MatrixA by_filter[DOWN];
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
      coopMatLoad(by_filter[i], tiles, place * PITCH_A + (own.x + i * MMA_M) / 8, PITCH_A, COLUMN_MAJOR);
      if (has_row_sums) totals[i] = coopMatMulAdd(by_filter[i], MatrixB(1.0), totals[i]);
    }
    [[unroll]] for (uint s = 0; s < EACH_SPOTS * ACROSS; s++) {
      MatrixB values;
      uint j = s % ACROSS, spot = min(corner.z + own.z + s / ACROSS, SPOTS - 1), offset = offset_of(spot / KERNEL_W, spot % KERNEL_W);
      coopMatLoad(values, tiles, START_B + (place + offset) * PITCH_B + (own.y + j * MMA_N) / 8, PITCH_B, ROW_MAJOR);
      [[unroll]] for (uint i = 0; i < DOWN; i++)
        sums[s / ACROSS][i][j] = coopMatMulAdd(by_filter[i], values, sums[s / ACROSS][i][j]);
    }
  }
}

// Which lane holds which element of a cooperative matrix is the driver's secret. Shared memory sorts them out, in
// rounds that share one copy of this code. The sums are indexed only by constants, or they would leave the registers.
void write_sums() {
  const uint EACH = EACH_SPOTS * ACROSS + uint(has_row_sums);  // matrices for the same filters, the bias's last
  [[dont_unroll]] for (uint round = 0; round < DOWN * EACH; round++) {
    subgroupBarrier();
    [[unroll]] for (uint r = 0; r < DOWN * EACH; r++) {
      if (r != round) continue;
      uint s = min(r % EACH, EACH_SPOTS * ACROSS - 1);
      if (s == r % EACH) coopMatStore(sums[s / ACROSS][r / EACH][s % ACROSS], tiles, gl_SubgroupID * QUADS, MMA_N / 4, ROW_MAJOR);
      else coopMatStore(totals[r / EACH], tiles, gl_SubgroupID * QUADS, MMA_N / 4, ROW_MAJOR);
    }
    subgroupBarrier();
    bool is_bias = round % EACH == EACH_SPOTS * ACROSS;
    uint s = is_bias ? 0 : round % EACH;
    UNROLLED for (uint done = 0; done < QUADS; done += SUBGROUP_SIZE) {
      uint n = done + gl_SubgroupInvocationID;
      uvec3 at = corner + own + uvec3(round / EACH * MMA_M + n / (MMA_N / 4), s % ACROSS * MMA_N + n % (MMA_N / 4) * 4, s / ACROSS);
      if (n >= QUADS || any(greaterThanEqual(at, uvec3(rows, channels, SPOTS)))) continue;
      vec4 values = uintBitsToFloat(tiles[gl_SubgroupID * QUADS + n]);
      if (!is_bias) store4_c(workgroup.y, workgroup.z, at.x, at.z, at.y, values);
      else if (at.yz == uvec2(0)) store_row_sums(workgroup.y, workgroup.z, at.x, values.x);
    }
  }
}

void main() {
  corner = digits(workgroup.x, ceil_div(rows, TILE_M), ceil_div(channels, TILE_N)) * uvec3(TILE_M, TILE_N, TILE_SPOTS);
  own = digits(gl_SubgroupID, TILE_M / SUBGROUP_M, TILE_N / SUBGROUP_N) * uvec3(SUBGROUP_M, SUBGROUP_N, EACH_SPOTS);
  if (TILE_SPOTS == SPOTS) corner.z = 0;  // which the compiler cannot know
  if (TILE_SPOTS == EACH_SPOTS) own.z = 0;
  [[unroll]] for (uint i = 0; i < DOWN; i++) {
    totals[i] = MatrixSum(0.0);
    [[unroll]] for (uint s = 0; s < EACH_SPOTS * ACROSS; s++) sums[s / ACROSS][i][s % ACROSS] = MatrixSum(0.0);
  }

  [[dont_unroll]] for (uint tile = workgroup.y * span; tile < min(tile_count, (workgroup.y + 1) * span); tile++) {
    stage_gradients(tile, corner.x);
    stage_inputs(tile, corner.y);
    barrier();
    multiply();
    barrier();
  }
  write_sums();
}

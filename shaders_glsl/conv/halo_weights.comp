// weight_gradient[filter, tap, channel] = sum over places of g[place, filter] * tile[place + the tap's offset, channel]
// The bias's gradient comes along, as g times a matrix of ones.
//
// A workgroup makes TILE_M filters, TILE_N channels and TILE_TAPS taps, and a subgroup tile is SUBGROUP_M, SUBGROUP_N
// and SUBGROUP_TAPS of those. Split-K: it sums `tiles_per_split` tiles of halo.glsl, and a reduction adds the splits.
#include "conv/halo.glsl"

constant uint split_k, tiles_per_split, tile_count;
input reused float g[images][out_height][out_width][batches][M];
output float c[split_k][batches][M][KERNEL_H * KERNEL_W][channels];
output float row_sums[split_k][batches][M];

const uint FRAGMENTS_M = SUBGROUP_M / MMA_M, FRAGMENTS_N = SUBGROUP_N / MMA_N;  // of one subgroup, for each tap

// Memory holds packs of eight halves.
const uint PITCH_A = PARTS * TILE_M / 8 | 1, PITCH_B = PARTS * TILE_N / 8 | 1, START_B = PLACES * PITCH_A;
// At the end each subgroup passes its sums through the same memory, a matrix at a time.
const uint VECTORS = MMA_M * MMA_N / 4;
shared uvec4 tiles[max(START_B + STAGED * PITCH_B, SUBGROUPS * VECTORS)];

MatrixSum accumulators[SUBGROUP_TAPS][FRAGMENTS_M][FRAGMENTS_N], bias_sums[FRAGMENTS_M];
uvec3 corner, own;  // the first filter, channel and tap: the workgroup's, and the subgroup's from there

uvec3 digits(uint n, uint first, uint second) { return uvec3(n % first, n / first % second, n / (first * second)); }

Pixel gradient_at(uint tile, uint place) { return output_at(tile, place / pitch, place % pitch); }

#include "conv/halo_staging.glsl"
STAGING(stage_gradients, load4_g, load8_g, M, gradient_at, G_LAST, PLACES, (TILE_M / 8), 0, PITCH_A)
STAGING(stage_inputs, load4_x, load8_x, channels, input_at, X_LAST, STAGED, (TILE_N / 8), START_B, PITCH_B)

void multiply() {
  [[dont_unroll]] for (uint place = 0; place < PLACES; place += MMA_K) {
    MatrixA by_filter[FRAGMENTS_M][PARTS];
    [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++) FOR_EACH_PART {
      uint first = place * PITCH_A + (part * TILE_M + own.x + i * MMA_M) / 8;
      coopMatLoad(by_filter[i][part], tiles, first, PITCH_A, COLUMN_MAJOR);
      if (has_row_sums) bias_sums[i] = coopMatMulAdd(by_filter[i][part], MatrixB(1.0), bias_sums[i]);
    }
    [[unroll]] for (uint s = 0; s < SUBGROUP_TAPS * FRAGMENTS_N; s++) {
      MatrixB values[PARTS];
      uint j = s % FRAGMENTS_N, tap = min(corner.z + own.z + s / FRAGMENTS_N, TAPS - 1);
      uint line = START_B + (place + offset_of(tap / KERNEL_W, tap % KERNEL_W)) * PITCH_B;
      FOR_EACH_PART coopMatLoad(values[part], tiles, line + (part * TILE_N + own.y + j * MMA_N) / 8, PITCH_B, ROW_MAJOR);
      [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++)
        MULTIPLY_ADD(by_filter[i], values, accumulators[s / FRAGMENTS_N][i][j]);
    }
  }
}

// Which lane holds which element of a cooperative matrix is the driver's secret. Shared memory sorts them out, in
// rounds that share one copy of this code. The sums are indexed only by constants, or they would leave the registers.
void store_results() {
  const uint EACH = SUBGROUP_TAPS * FRAGMENTS_N + uint(has_row_sums);  // matrices for the same filters, the bias's last
  [[dont_unroll]] for (uint round = 0; round < FRAGMENTS_M * EACH; round++) {
    subgroupBarrier();
    [[unroll]] for (uint r = 0; r < FRAGMENTS_M * EACH; r++) {
      if (r != round) continue;
      uint s = min(r % EACH, SUBGROUP_TAPS * FRAGMENTS_N - 1);
      if (s == r % EACH)
        coopMatStore(accumulators[s / FRAGMENTS_N][r / EACH][s % FRAGMENTS_N], tiles,
                     gl_SubgroupID * VECTORS, MMA_N / 4, ROW_MAJOR);
      else
        coopMatStore(bias_sums[r / EACH], tiles, gl_SubgroupID * VECTORS, MMA_N / 4, ROW_MAJOR);
    }
    subgroupBarrier();
    bool is_bias = round % EACH == SUBGROUP_TAPS * FRAGMENTS_N;
    uint s = is_bias ? 0 : round % EACH;
    UNROLLED for (uint done = 0; done < VECTORS; done += SUBGROUP_SIZE) {
      uint n = done + gl_SubgroupInvocationID;
      uvec3 at = corner + own + uvec3(round / EACH * MMA_M + n / (MMA_N / 4),
                                      s % FRAGMENTS_N * MMA_N + n % (MMA_N / 4) * 4, s / FRAGMENTS_N);
      if (n >= VECTORS || any(greaterThanEqual(at, uvec3(M, channels, TAPS)))) continue;
      vec4 values = uintBitsToFloat(tiles[gl_SubgroupID * VECTORS + n]);
      if (!is_bias) store4_c(workgroup.y, workgroup.z, at.x, at.z, at.y, values);
      else if (at.yz == uvec2(0)) store_row_sums(workgroup.y, workgroup.z, at.x, values.x);
    }
  }
}

void main() {
  corner = digits(workgroup.x, ceil_div(M, TILE_M), ceil_div(channels, TILE_N)) * uvec3(TILE_M, TILE_N, TILE_TAPS);
  own = digits(gl_SubgroupID, TILE_M / SUBGROUP_M, TILE_N / SUBGROUP_N) * uvec3(SUBGROUP_M, SUBGROUP_N, SUBGROUP_TAPS);
  if (TILE_TAPS == TAPS) corner.z = 0;  // which the compiler cannot know
  if (TILE_TAPS == SUBGROUP_TAPS) own.z = 0;
  [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++) {
    bias_sums[i] = MatrixSum(0.0);
    [[unroll]] for (uint s = 0; s < SUBGROUP_TAPS * FRAGMENTS_N; s++)
      accumulators[s / FRAGMENTS_N][i][s % FRAGMENTS_N] = MatrixSum(0.0);
  }

  [[dont_unroll]] for (uint tile = workgroup.y * tiles_per_split;
                       tile < min(tile_count, (workgroup.y + 1) * tiles_per_split); tile++) {
    stage_gradients(tile, corner.x);
    stage_inputs(tile, corner.y);
    barrier();
    multiply();
    barrier();
  }
  store_results();
}

// output[filter, place] = sum over taps of weight[filter, tap, :] . tile[place + the tap's offset, :]
//
// A workgroup makes TILE_M filters for one tile of halo.glsl, TILE_K channels at a time. A subgroup tile is SUBGROUP_M
// filters at SUBGROUP_N places.
// Split-K: if there are too few tiles to fill the device, `split_k` workgroups share the `k_tiles`, and a reduction adds
// their partial sums afterwards.
#include "conv/halo.glsl"

constant uint k_tiles, split_k, tiles_per_split, padded_m;
input reused float a[batches][k_tiles][padded_m * KERNEL_H * KERNEL_W * TILE_K];  // from halo_filters.comp
output float blocks[split_k][batches][M][images][block_rows][block_columns][4];
output float pixels[split_k][batches][M][images][out_height][out_width];
output float vectors[split_k][images][out_height][out_width][batches][M];  // instead of those, if CHANNELS_LAST
#pragma fusion sums_columns(result = vectors, parts = row_parts)

const uint FRAGMENTS_M = SUBGROUP_M / MMA_M, FRAGMENTS_N = SUBGROUP_N / MMA_N;  // of one subgroup

// Memory holds packs of eight halves. At the end the sums pass through the same memory.
const uint PACKS = TILE_K / 8, PITCH_A = PARTS * TAPS * PACKS | 1, PITCH_B = PARTS * PACKS | 1;
const uint START_B = TILE_M * PITCH_A, COUNT_A = TILE_M * TAPS * PACKS, LOADS_A = (COUNT_A + THREADS - 1) / THREADS;
const uint LINES = TILE_M / FRAGMENTS_M, PITCH_SUMS = PLACES / 4 + 2, PITCH_STRIP = SUBGROUP_M / 4 + 1;
const uint SUMS = CHANNELS_LAST != 0 ? SUBGROUPS * MMA_N * PITCH_STRIP : LINES * PITCH_SUMS;
shared uvec4 tiles[max(START_B + STAGED * PITCH_B, SUMS)];

MatrixSum accumulators[FRAGMENTS_M][FRAGMENTS_N];

uint first_filter() { return workgroup.x % ceil_div(M, TILE_M) * TILE_M; }
uint image_tile() { return workgroup.x / ceil_div(M, TILE_M); }
uvec2 subgroup_position() { return uvec2(gl_SubgroupID / (PLACES / SUBGROUP_N), gl_SubgroupID % (PLACES / SUBGROUP_N)); }

#include "conv/halo_staging.glsl"
STAGING(stage_inputs, load4_x, load8_x, channels, input_at, X_LAST, STAGED, PACKS, START_B, PITCH_B)

void load_tiles(uint k_tile) {
  Pack packs[LOADS_A];
  [[unroll]] for (uint l = 0; l < LOADS_A; l++) {
    uint first = first_filter() * TAPS * TILE_K + 8 * min(thread + l * THREADS, COUNT_A - 1);
#if IN_PARTS
    packs[l] = as_pack(load4_a(workgroup.z, k_tile, first), load4_a(workgroup.z, k_tile, first + 4));
#else
    packs[l] = load8_a(workgroup.z, k_tile, first);
#endif
  }
  stage_inputs(image_tile(), k_tile * TILE_K);
  [[unroll]] for (uint l = 0; l < LOADS_A; l++) {
    uint n = thread + l * THREADS;
    if (n < COUNT_A) store_pack(n + n / (TAPS * PACKS) * (PITCH_A - TAPS * PACKS), TAPS * PACKS, packs[l]);
  }
}

void multiply() {
  [[dont_unroll]] for (uint dy = 0; dy < KERNEL_H; dy++) {
    uint a = subgroup_position().x * SUBGROUP_M * PITCH_A + dy * KERNEL_W * PACKS;
    uint b = START_B + (subgroup_position().y * SUBGROUP_N + offset_of(dy, 0)) * PITCH_B;
    UNROLLED for (uint k = 0; k < KERNEL_W * TILE_K; k += MMA_K) {
      MatrixA filters[FRAGMENTS_M][PARTS];
      [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++) FOR_EACH_PART
        coopMatLoad(filters[i][part], tiles, a + i * MMA_M * PITCH_A + part * TAPS * PACKS + k / 8, PITCH_A, ROW_MAJOR);
      [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
        MatrixB values[PARTS];
        uint place = j * MMA_N + offset_of(0, k / TILE_K) - offset_of(0, 0);
        FOR_EACH_PART
          coopMatLoad(values[part], tiles, b + place * PITCH_B + part * PACKS + k % TILE_K / 8, PITCH_B, COLUMN_MAJOR);
        [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++) MULTIPLY_ADD(filters[i], values, accumulators[i][j]);
      }
    }
  }
}

#include "prefetching.glsl"
#if CHANNELS_LAST
#include "conv/halo_vectors.glsl"
#else
#include "conv/halo_planes.glsl"
#endif

void main() {
  uint split = split_k > 1 ? workgroup.y : 0;
  float prefetched = prefetch_epilogue();
  [[unroll]] for (uint s = 0; s < FRAGMENTS_M * FRAGMENTS_N; s++)
    accumulators[s / FRAGMENTS_N][s % FRAGMENTS_N] = MatrixSum(0.0);
  [[dont_unroll]] for (uint t = split * tiles_per_split; t < min(k_tiles, (split + 1) * tiles_per_split); t++) {
    load_tiles(t);
    barrier();
    multiply();
    barrier();
  }
  keep_loads(prefetched);
  store_results();
}

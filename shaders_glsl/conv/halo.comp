// output[filter, place] = sum over taps of weight[filter, tap, :] . tile[place + the tap's offset, :]
//
// A workgroup makes TILE_M filters for one tile of halo.glsl, TILE_K channels at a time. A subgroup tile is SUBGROUP_M
// filters at SUBGROUP_N places. Outputs of even sizes go to `blocks`, 2 x 2 at a time, and others to `pixels`.
// Split-K: if there are too few tiles to fill the device, `split_k` workgroups share the `k_tiles`, and a reduction adds
// their partial sums afterwards.
#include "conv/halo.glsl"

constant uint k_tiles, split_k, tiles_per_split, padded_m;
input reused float a[batches][k_tiles][padded_m * KERNEL_H * KERNEL_W * TILE_K];  // from halo_filters.comp
output float blocks[split_k][batches][M][images][block_rows][block_columns][4];
output float pixels[split_k][batches][M][images][out_height][out_width];

const uint FRAGMENTS_M = SUBGROUP_M / MMA_M, FRAGMENTS_N = SUBGROUP_N / MMA_N;  // of one subgroup

// Memory holds packs of eight halves.
const uint PACKS = TILE_K / 8, PITCH_A = TAPS * PACKS | 1, PITCH_B = PACKS | 1, START_B = TILE_M * PITCH_A;
const uint COUNT_A = TILE_M * TAPS * PACKS, LOADS_A = (COUNT_A + THREADS - 1) / THREADS;
// At the end the sums pass through the same memory, MMA_M filters of each subgroup at a time.
const uint LINES = TILE_M / FRAGMENTS_M, PITCH_SUMS = PLACES / 4 + 2;
shared uvec4 tiles[max(START_B + STAGED * PITCH_B, LINES * PITCH_SUMS)];

MatrixSum accumulators[FRAGMENTS_M][FRAGMENTS_N];

uint first_filter() { return workgroup.x % ceil_div(M, TILE_M) * TILE_M; }
uint image_tile() { return workgroup.x / ceil_div(M, TILE_M); }
uvec2 subgroup_position() { return uvec2(gl_SubgroupID / (PLACES / SUBGROUP_N), gl_SubgroupID % (PLACES / SUBGROUP_N)); }

STAGING(stage_inputs, load_x, channels, width, input_at, STAGED, PACKS, START_B, PITCH_B)

void load_tiles(uint k_tile) {
  uvec4 packs[LOADS_A];
  [[unroll]] for (uint l = 0; l < LOADS_A; l++)
    packs[l] = load8_a(workgroup.z, k_tile, first_filter() * TAPS * TILE_K + 8 * min(thread + l * THREADS, COUNT_A - 1));
  stage_inputs(image_tile(), k_tile * TILE_K);
  [[unroll]] for (uint l = 0; l < LOADS_A; l++) {
    uint n = thread + l * THREADS;
    if (n < COUNT_A) tiles[n + n / (TAPS * PACKS) * (PITCH_A - TAPS * PACKS)] = packs[l];
  }
}

void multiply() {
  [[dont_unroll]] for (uint dy = 0; dy < KERNEL_H; dy++) {
    uint a = subgroup_position().x * SUBGROUP_M * PITCH_A + dy * KERNEL_W * PACKS;
    uint b = START_B + (subgroup_position().y * SUBGROUP_N + offset_of(dy, 0)) * PITCH_B;
    UNROLLED for (uint k = 0; k < KERNEL_W * TILE_K; k += MMA_K) {
      MatrixA filters[FRAGMENTS_M];
      [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++)
        coopMatLoad(filters[i], tiles, a + i * MMA_M * PITCH_A + k / 8, PITCH_A, ROW_MAJOR);
      [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
        MatrixB values;
        uint place = j * MMA_N + offset_of(0, k / TILE_K) - offset_of(0, 0);
        coopMatLoad(values, tiles, b + place * PITCH_B + k % TILE_K / 8, PITCH_B, COLUMN_MAJOR);
        [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++)
          accumulators[i][j] = coopMatMulAdd(filters[i], values, accumulators[i][j]);
      }
    }
  }
}

float sum_at(uint line, uint place) { return uintBitsToFloat(tiles[line * PITCH_SUMS + place / 4][place % 4]); }

// Stores the i-th filters of every subgroup. A thread keeps its block or pixel, and goes through the filters.
void store_results(uint i) {
  const uint SIDE = has_blocks ? 2 : 1, ITEMS = PLACES / (SIDE * SIDE), SIDE_BY_SIDE = min(ITEMS, THREADS);
  [[dont_unroll]] for (uint done = 0; done < ITEMS; done += SIDE_BY_SIDE) {
    uint item = done + thread % SIDE_BY_SIDE;
    uint dy = item / (tile_w / SIDE) * SIDE, dx = item % (tile_w / SIDE) * SIDE;
    uint place = dy * pitch + dx;
    Pixel pixel = output_at(image_tile(), dy, dx);
    if (!pixel.in_bounds) continue;
    [[dont_unroll]] for (uint first = 0; first < LINES; first += THREADS / SIDE_BY_SIDE) {
      uint line = first + thread / SIDE_BY_SIDE;
      uint row = first_filter() + line / MMA_M * SUBGROUP_M + i * MMA_M + line % MMA_M;
      if (M % TILE_M != 0 && row >= M) continue;
      if (has_blocks) {
        vec4 block = vec4(sum_at(line, place), sum_at(line, place + 1),
                          sum_at(line, place + pitch), sum_at(line, place + pitch + 1));
        store4_blocks(workgroup.y, workgroup.z, row, pixel.image, pixel.y / 2, pixel.x / 2, 0, block);
      } else {
        store_pixels(workgroup.y, workgroup.z, row, pixel.image, pixel.y, pixel.x, sum_at(line, place));
      }
    }
  }
}

void main() {
  uint split = split_k > 1 ? workgroup.y : 0;
  [[unroll]] for (uint s = 0; s < FRAGMENTS_M * FRAGMENTS_N; s++)
    accumulators[s / FRAGMENTS_N][s % FRAGMENTS_N] = MatrixSum(0.0);
  [[dont_unroll]] for (uint t = split * tiles_per_split; t < min(k_tiles, (split + 1) * tiles_per_split); t++) {
    load_tiles(t);
    barrier();
    multiply();
    barrier();
  }

  // One copy of the epilogue serves all rounds. The sums are indexed only by constants, or they would leave registers.
  [[dont_unroll]] for (uint round = 0; round < FRAGMENTS_M; round++) {
    uint start = subgroup_position().x * MMA_M * PITCH_SUMS + subgroup_position().y * SUBGROUP_N / 4;
    if (round > 0) barrier();
    [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++)
      if (i == round)
        [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++)
          coopMatStore(accumulators[i][j], tiles, start + j * MMA_N / 4, PITCH_SUMS, ROW_MAJOR);
    barrier();
    store_results(round);
  }
}

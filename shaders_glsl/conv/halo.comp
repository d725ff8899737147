// output[filter, place] = sum over spots of weight[filter, spot, :] . tile[place + the spot's offset, :]
//
// A workgroup makes TILE_M filters for one tile of halo.glsl, TILE_K channels at a time. Each subgroup owns SUBGROUP_M
// filters at SUBGROUP_N places. Outputs of even sizes go to `blocks`, 2 x 2 at a time, and others to `pixels`.
// If there are too few tiles to fill the device, the `steps` are cut into `splits` that are added afterwards.
#include "conv/halo.glsl"

constant uint steps, splits, span, padded_rows;
input reused float a[batches][steps][padded_rows * KERNEL_H * KERNEL_W * TILE_K];  // from halo_filters.comp
output float blocks[splits][batches][rows][images][block_rows][block_columns][4];
output float pixels[splits][batches][rows][images][out_height][out_width];

const uint DOWN = SUBGROUP_M / MMA_M, ACROSS = SUBGROUP_N / MMA_N;  // the matrices of one subgroup

// Memory holds packs of eight halves.
const uint PACKS = TILE_K / 8, PITCH_A = SPOTS * PACKS | 1, PITCH_B = PACKS | 1, START_B = TILE_M * PITCH_A;
const uint COUNT_A = TILE_M * SPOTS * PACKS, LOADS_A = (COUNT_A + THREADS - 1) / THREADS;
// At the end the sums pass through the same memory, MMA_M filters of each subgroup at a time.
const uint LINES = TILE_M / DOWN, PITCH_SUMS = PLACES / 4 + 2;
shared uvec4 tiles[max(START_B + STAGED * PITCH_B, LINES * PITCH_SUMS)];

MatrixSum sums[DOWN][ACROSS];

#define first_row (workgroup.x % ceil_div(rows, TILE_M) * TILE_M)
#define own_tile (workgroup.x / ceil_div(rows, TILE_M))
#define own uvec2(gl_SubgroupID / (PLACES / SUBGROUP_N), gl_SubgroupID % (PLACES / SUBGROUP_N))

STAGING(stage_inputs, load_x, channels, width, input_at, STAGED, PACKS, START_B, PITCH_B)

void stage(uint step) {
  uvec4 packs[LOADS_A];
  [[unroll]] for (uint l = 0; l < LOADS_A; l++)
    packs[l] = load8_a(workgroup.z, step, first_row * SPOTS * TILE_K + 8 * min(thread + l * THREADS, COUNT_A - 1));
  stage_inputs(own_tile, step * TILE_K);
  [[unroll]] for (uint l = 0; l < LOADS_A; l++) {
    uint n = thread + l * THREADS;
    if (n < COUNT_A) tiles[n + n / (SPOTS * PACKS) * (PITCH_A - SPOTS * PACKS)] = packs[l];
  }
}

void multiply() {
  [[dont_unroll]] for (uint down = 0; down < KERNEL_H; down++) {
    uint a = own.x * SUBGROUP_M * PITCH_A + down * KERNEL_W * PACKS;
    uint b = START_B + (own.y * SUBGROUP_N + offset_of(down, 0)) * PITCH_B;
    UNROLLED for (uint k = 0; k < KERNEL_W * TILE_K; k += MMA_K) {
      MatrixA filters[DOWN];
      [[unroll]] for (uint i = 0; i < DOWN; i++) coopMatLoad(filters[i], tiles, a + i * MMA_M * PITCH_A + k / 8, PITCH_A, ROW_MAJOR);
      [[unroll]] for (uint j = 0; j < ACROSS; j++) {
        MatrixB values;
        uint place = j * MMA_N + offset_of(0, k / TILE_K) - offset_of(0, 0);
        coopMatLoad(values, tiles, b + place * PITCH_B + k % TILE_K / 8, PITCH_B, COLUMN_MAJOR);
        [[unroll]] for (uint i = 0; i < DOWN; i++) sums[i][j] = coopMatMulAdd(filters[i], values, sums[i][j]);
      }
    }
  }
}

float sum_at(uint line, uint place) { return uintBitsToFloat(tiles[line * PITCH_SUMS + place / 4][place % 4]); }

// Stores the i-th filters of every subgroup. A thread keeps its block or pixel, and goes through the filters.
void write_lines(uint i) {
  const uint SIDE = has_blocks ? 2 : 1, ITEMS = PLACES / (SIDE * SIDE), SIDE_BY_SIDE = min(ITEMS, THREADS);
  [[dont_unroll]] for (uint done = 0; done < ITEMS; done += SIDE_BY_SIDE) {
    uint item = done + thread % SIDE_BY_SIDE, down = item / (tile_w / SIDE) * SIDE, across = item % (tile_w / SIDE) * SIDE;
    uint place = down * pitch + across;
    Pixel pixel = output_at(own_tile, down, across);
    if (!pixel.exists) continue;
    [[dont_unroll]] for (uint first = 0; first < LINES; first += THREADS / SIDE_BY_SIDE) {
      uint line = first + thread / SIDE_BY_SIDE, row = first_row + line / MMA_M * SUBGROUP_M + i * MMA_M + line % MMA_M;
      if (rows % TILE_M != 0 && row >= rows) continue;
      if (has_blocks) {
        vec4 block = vec4(sum_at(line, place), sum_at(line, place + 1), sum_at(line, place + pitch), sum_at(line, place + pitch + 1));
        store4_blocks(workgroup.y, workgroup.z, row, pixel.image, pixel.y / 2, pixel.x / 2, 0, block);
      } else {
        store_pixels(workgroup.y, workgroup.z, row, pixel.image, pixel.y, pixel.x, sum_at(line, place));
      }
    }
  }
}

void main() {
  uint split = splits > 1 ? workgroup.y : 0;
  [[unroll]] for (uint s = 0; s < DOWN * ACROSS; s++) sums[s / ACROSS][s % ACROSS] = MatrixSum(0.0);
  [[dont_unroll]] for (uint step = split * span; step < min(steps, (split + 1) * span); step++) {
    stage(step);
    barrier();
    multiply();
    barrier();
  }

  // One copy of the epilogue serves all rounds. The sums are indexed only by constants, or they would leave registers.
  [[dont_unroll]] for (uint round = 0; round < DOWN; round++) {
    uint start = own.x * MMA_M * PITCH_SUMS + own.y * SUBGROUP_N / 4;
    if (round > 0) barrier();
    [[unroll]] for (uint i = 0; i < DOWN; i++)
      if (i == round)
        [[unroll]] for (uint j = 0; j < ACROSS; j++) coopMatStore(sums[i][j], tiles, start + j * MMA_N / 4, PITCH_SUMS, ROW_MAJOR);
    barrier();
    write_lines(round);
  }
}

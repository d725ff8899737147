// output[filter, place] = sum over spots of weight[filter, spot, :] . tile[place + offset_of(spot), :]
//
// A workgroup makes TILE_M filters for one tile of halo.glsl, TILE_K channels at a time. Each subgroup owns EACH_M
// filters at EACH_N places. Outputs of even sizes go to `blocks`, 2 x 2 at a time, and others to `pixels`.
#include "conv/halo.glsl"

input reused float a[batches][rows][KERNEL_H * KERNEL_W][channels];
output float blocks[batches][rows][images][block_rows][block_columns][4];
output float pixels[batches][rows][images][out_height][out_width];

const uint DOWN = EACH_M / MMA_M, ACROSS = EACH_N / MMA_N;  // the matrices of one subgroup

// Memory holds packs of eight halves. An odd number of packs a line spreads the lines over the banks.
const uint PACKS = TILE_K / 8, PITCH_A = SPOTS * PACKS | 1, PITCH_B = PACKS | 1, START_B = TILE_M * PITCH_A;
const uint COUNT_A = TILE_M * SPOTS * PACKS, LOADS_A = (COUNT_A + THREADS - 1) / THREADS;
const uint COUNT_B = STAGED * PACKS, LOADS_B = (COUNT_B + THREADS - 1) / THREADS;
// At the end the sums pass through the same memory, MMA_M filters of each subgroup at a time.
const uint LINES = TILE_M / DOWN, PITCH_SUMS = PLACES / 4 + 2;
shared uvec4 tiles[max(START_B + STAGED * PITCH_B, LINES * PITCH_SUMS)];

MatrixSum sums[DOWN][ACROSS];
uvec4 next_a[LOADS_A], next_b[LOADS_B];

#define first_row (workgroup.x % ceil_div(rows, TILE_M) * TILE_M)
#define tile (workgroup.x / ceil_div(rows, TILE_M))
#define own uvec2(gl_SubgroupID / (PLACES / EACH_N), gl_SubgroupID % (PLACES / EACH_N))

void prefetch(uint k) {
  [[unroll]] for (uint l = 0; l < LOADS_B; l++) {
    uint n = turn(l, COUNT_B);
    next_b[l] = inputs(input_at(tile, n % STAGED), k + n / STAGED * 8);
  }
  [[unroll]] for (uint l = 0; l < LOADS_A; l++) {
    uint n = turn(l, COUNT_A), row = min(first_row + n / (SPOTS * PACKS), rows - 1), channel = k + n % PACKS * 8;
    bool within = channels % TILE_K == 0 || channel < channels;
    next_a[l] = mix(uvec4(0), load8_a(workgroup.z, row, n / PACKS % SPOTS, within ? channel : 0), bvec4(within));
  }
}

void share() {
  [[unroll]] for (uint l = 0; l < LOADS_B; l++) {
    uint n = turn(l, COUNT_B);
    if (has_turn(l, COUNT_B)) tiles[START_B + n % STAGED * PITCH_B + n / STAGED] = next_b[l];
  }
  [[unroll]] for (uint l = 0; l < LOADS_A; l++) {
    uint n = turn(l, COUNT_A);
    if (has_turn(l, COUNT_A)) tiles[n / (SPOTS * PACKS) * PITCH_A + n % (SPOTS * PACKS)] = next_a[l];
  }
  barrier();
}

void multiply() {
  uint a = own.x * EACH_M * PITCH_A, b = START_B + own.y * EACH_N * PITCH_B;
  UNROLLED for (uint step = 0; step < SPOTS * TILE_K; step += MMA_K) {
    MatrixA filters[DOWN];
    [[unroll]] for (uint i = 0; i < DOWN; i++) coopMatLoad(filters[i], tiles, a + i * MMA_M * PITCH_A + step / 8, PITCH_A, ROW_MAJOR);
    [[unroll]] for (uint j = 0; j < ACROSS; j++) {
      MatrixB values;
      uint place = j * MMA_N + offset_of(step / TILE_K);
      coopMatLoad(values, tiles, b + place * PITCH_B + step % TILE_K / 8, PITCH_B, COLUMN_MAJOR);
      [[unroll]] for (uint i = 0; i < DOWN; i++) sums[i][j] = coopMatMulAdd(filters[i], values, sums[i][j]);
    }
  }
  barrier();
}

float sum_at(uint line, uint place) { return uintBitsToFloat(tiles[line * PITCH_SUMS + place / 4][place % 4]); }

// Stores the i-th filters of every subgroup. A thread keeps its block or pixel, and goes through the filters.
void write_lines(uint i) {
  const uint SIDE = has_blocks ? 2 : 1, ITEMS = PLACES / (SIDE * SIDE), SIDE_BY_SIDE = min(ITEMS, THREADS);
  UNROLLED for (uint done = 0; done < ITEMS; done += SIDE_BY_SIDE) {
    uint item = done + thread % SIDE_BY_SIDE, down = item / (tile_w / SIDE) * SIDE, across = item % (tile_w / SIDE) * SIDE;
    uint place = down * pitch + across;
    Pixel pixel = output_at(tile, down, across);
    if (!pixel.exists) continue;
#if ROLLED
    [[dont_unroll]]
#else
    UNROLLED
#endif
    for (uint first = 0; first < LINES; first += THREADS / SIDE_BY_SIDE) {
      uint line = first + thread / SIDE_BY_SIDE, row = first_row + line / MMA_M * EACH_M + i * MMA_M + line % MMA_M;
      if (rows % TILE_M != 0 && row >= rows) continue;
      if (has_blocks) {
        vec4 block = vec4(sum_at(line, place), sum_at(line, place + 1), sum_at(line, place + pitch), sum_at(line, place + pitch + 1));
        store4_blocks(workgroup.z, row, pixel.image, pixel.y / 2, pixel.x / 2, 0, block);
      } else {
        store_pixels(workgroup.z, row, pixel.image, pixel.y, pixel.x, sum_at(line, place));
      }
    }
  }
}

void main() {
  [[unroll]] for (uint s = 0; s < DOWN * ACROSS; s++) sums[s / ACROSS][s % ACROSS] = MatrixSum(0.0);
  prefetch(0);
  share();
  [[dont_unroll]] for (uint k = TILE_K; k < channels; k += TILE_K) {
    prefetch(k);
    multiply();
    share();
  }
  multiply();

  // One copy of the epilogue serves all rounds. The sums are indexed only by constants, or they would leave registers.
  [[dont_unroll]] for (uint round = 0; round < DOWN; round++) {
    uint start = own.x * MMA_M * PITCH_SUMS + own.y * EACH_N / 4;
    if (round > 0) barrier();
    [[unroll]] for (uint i = 0; i < DOWN; i++)
      if (i == round)
        [[unroll]] for (uint j = 0; j < ACROSS; j++) coopMatStore(sums[i][j], tiles, start + j * MMA_N / 4, PITCH_SUMS, ROW_MAJOR);
    barrier();
    write_lines(round);
  }
}

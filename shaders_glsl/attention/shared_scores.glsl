// The half-precision arithmetic of flash.glsl, on cooperative matrices (tensor cores) of any shape and element layout.
//
// It never asks which lane holds which element. The scores go through shared memory to the threads that take the
// softmax, and the weights come back the same way as the second matmul's left operand.
//
// SPLIT subgroups own a band of MMA_M rows. Each computes SUBGROUP_N columns of the band's scores, and accumulates every
// SPLIT-th fragment of its channels. So a narrow subgroup or a wide head costs a thread no more registers.
const uint SPLIT = TILE_N / SUBGROUP_N, FRAGMENTS_N = SUBGROUP_N / MMA_N;
const uint FRAGMENTS_DIM = (PADDED_DIM / MMA_N + SPLIT - 1) / SPLIT;  // of one subgroup
// For the softmax, ROW_LANES neighbouring threads share a row, and each takes a run of it.
const uint ROW_LANES = THREADS / TILE_M, THREAD_M = 1, THREAD_N = TILE_N / ROW_LANES;
const uint ROWS_TOGETHER = TILE_M, SCORE_PITCH = TILE_N / 4 + 1;

float scores[1 + BACKWARD][THREAD_M][THREAD_N];
MatrixSum accumulators[1 + BACKWARD][FRAGMENTS_DIM];
shared uvec4 score_lines[TILE_M * SCORE_PITCH];  // floats on the way to the softmax, and halves on the way back
shared float row_factors[TILE_M];

#define FOR_EACH_N [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++)
#define FOR_EACH_DIM [[unroll]] for (uint d = 0; d < FRAGMENTS_DIM; d++)

uint band_row() { return gl_SubgroupID / SPLIT * MMA_M; }
uint fragment_column(uint j) { return gl_SubgroupID % SPLIT * SUBGROUP_N + j * MMA_N; }
uint fragment_channel(uint d) { return (d * SPLIT + gl_SubgroupID % SPLIT) * MMA_N; }  // the last may be past the end

void band_barrier() {
  if (SPLIT > 1) barrier();
  else subgroupBarrier();
}

uint subgroup_row() { return 0; }
uint thread_row(uint r) { return thread / ROW_LANES; }
uint thread_column(uint c) { return thread % ROW_LANES * THREAD_N + c; }

float row_max(float value) {
  [[unroll]] for (uint gap = 1; gap < ROW_LANES; gap *= 2) value = max(value, subgroupShuffleXor(value, gap));
  return value;
}
float row_sum(float value) {
  [[unroll]] for (uint gap = 1; gap < ROW_LANES; gap *= 2) value += subgroupShuffleXor(value, gap);
  return value;
}

void load_owned_fragments() {}

void clear_accumulators() {
  [[unroll]] for (uint sum = 0; sum <= BACKWARD; sum++) FOR_EACH_DIM accumulators[sum][d] = MatrixSum(0.0);
}

void rescale_accumulators(float factors[THREAD_M]) {
  if (thread_column(0) == 0) row_factors[thread_row(0)] = factors[0];
  band_barrier();
  MatrixSum by_row;
  coopMatLoad(by_row, row_factors, band_row(), 0, COLUMN_MAJOR);  // a stride of 0 repeats the column
  FOR_EACH_DIM accumulators[0][d] = accumulators[0][d] * by_row;
}

void compute_scores(uint side, uint at) {
  MatrixSum fragments[FRAGMENTS_N];
  FOR_EACH_N fragments[j] = MatrixSum(0.0);
  UNROLLED for (uint k = 0; k < PADDED_DIM; k += MMA_K) {
    MatrixA left;
    MatrixB right;
    coopMatLoad(left, tiles, (side * TILE_M + band_row()) * PITCH + k / 8, PITCH, ROW_MAJOR);
    FOR_EACH_N {
      coopMatLoad(right, tiles, at + fragment_column(j) * PITCH + k / 8, PITCH, COLUMN_MAJOR);
      fragments[j] = coopMatMulAdd(left, right, fragments[j]);
    }
  }
  band_barrier();
  FOR_EACH_N coopMatStore(fragments[j], score_lines, band_row() * SCORE_PITCH + fragment_column(j) / 4, SCORE_PITCH, ROW_MAJOR);
  band_barrier();
  [[unroll]] for (uint c = 0; c < THREAD_N; c += 4) {
    vec4 four = uintBitsToFloat(score_lines[thread_row(0) * SCORE_PITCH + thread_column(c) / 4]);
    [[unroll]] for (uint e = 0; e < 4; e++) scores[side][0][c + e] = four[e];
  }
}

uvec2 four_weights(uint side, uint c) {
  return nearest_halves(vec4(scores[side][0][c], scores[side][0][c + 1], scores[side][0][c + 2], scores[side][0][c + 3]));
}

void accumulate(uint sum, uint side, uint at) {
  band_barrier();
  [[unroll]] for (uint c = 0; c < THREAD_N; c += 8)
    score_lines[thread_row(0) * SCORE_PITCH + thread_column(c) / 8] = uvec4(four_weights(side, c), four_weights(side, c + 4));
  band_barrier();
  UNROLLED for (uint k = 0; k < TILE_N; k += MMA_K) {
    MatrixA left;
    MatrixB right;
    coopMatLoad(left, score_lines, band_row() * SCORE_PITCH + k / 8, SCORE_PITCH, ROW_MAJOR);
    FOR_EACH_DIM {
      coopMatLoad(right, tiles, at + k * PITCH + min(fragment_channel(d), PADDED_DIM - MMA_N) / 8, PITCH, ROW_MAJOR);
      accumulators[sum][d] = coopMatMulAdd(left, right, accumulators[sum][d]);
    }
  }
}

void store_accumulators(uint sum, uint part) {
  if (in_part(band_row(), part)) FOR_EACH_DIM if (fragment_channel(d) < PADDED_DIM)
    coopMatStore(accumulators[sum][d], tiles, result_line(band_row()) + fragment_channel(d) / 4, RESULT_PITCH, ROW_MAJOR);
}

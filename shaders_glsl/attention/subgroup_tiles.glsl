// The half-precision arithmetic of flash.glsl, on cooperative matrices (tensor cores) that are square and regularly laid
// out; shared_scores.glsl takes any others. Each subgroup owns a subgroup tile of SUBGROUP_M whole rows of the scores.
//
// Which lane holds which element of a matrix is up to the driver, so layout.comp has asked it. With the answer the
// softmax works on the scores where they are, and they go on to the second matmul without touching shared memory.
// It comes as lists of hexadecimal digits, lowest first:
//   LANE_ROWS, LANE_COLUMNS   what each bit of a lane's number adds to the row and to the column
//   HELD_ROWS, HELD_COLUMNS   what is added to those for each of the ROWS_HELD x COLUMNS_HELD elements of a lane
//   ELEMENTS                  the index of each of these elements, row by row
#define DIGIT(list, i) (uint(list) >> 4 * (i) & 15u)

const uint LANE_BITS = uint(round(log2(float(SUBGROUP_SIZE))));
const uint SIDE = MMA_M;  // the matrices are square
const uint ROWS_TOGETHER = SUBGROUP_M;
const uint FRAGMENTS_M = SUBGROUP_M / SIDE, FRAGMENTS_N = TILE_N / SIDE, FRAGMENTS_DIM = PADDED_DIM / SIDE;
const uint THREAD_M = FRAGMENTS_M * ROWS_HELD, THREAD_N = FRAGMENTS_N * COLUMNS_HELD;
const uint HELD = ROWS_HELD * COLUMNS_HELD;

float scores[1 + BACKWARD][THREAD_M][THREAD_N];
MatrixA owned[1 + BACKWARD][FRAGMENTS_M][FRAGMENTS_DIM];
MatrixSum accumulators[1 + BACKWARD][FRAGMENTS_M][FRAGMENTS_DIM];

uint lane_offset(uint steps) {
  uint offset = 0;
  [[unroll]] for (uint bit = 0; bit < LANE_BITS; bit++)
    offset += (gl_SubgroupInvocationID >> bit & 1) * DIGIT(steps, bit);
  return offset;
}

uint subgroup_row() { return gl_SubgroupID % (SLICE_THREADS / SUBGROUP_SIZE) * SUBGROUP_M; }
uint thread_row(uint r) {
  return subgroup_row() + lane_offset(LANE_ROWS) + r / ROWS_HELD * SIDE + DIGIT(HELD_ROWS, r % ROWS_HELD);
}
uint thread_column(uint c) {
  return lane_offset(LANE_COLUMNS) + c / COLUMNS_HELD * SIDE + DIGIT(HELD_COLUMNS, c % COLUMNS_HELD);
}

#define EACH_LANE_OF_ROW [[unroll]] for (uint bit = 0; bit < LANE_BITS; bit++) if (DIGIT(LANE_COLUMNS, bit) != 0)
float row_max(float value) {
  EACH_LANE_OF_ROW value = max(value, subgroupShuffleXor(value, 1 << bit));
  return value;
}
float row_sum(float value) {
  EACH_LANE_OF_ROW value += subgroupShuffleXor(value, 1 << bit);
  return value;
}

// The score that is the n-th element held of the matrix in row i and column j.
#define SCORE(side, i, j, n) scores[side][(i) * ROWS_HELD + (n) / COLUMNS_HELD][(j) * COLUMNS_HELD + (n) % COLUMNS_HELD]
#define FOR_EACH_M [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++)
#define FOR_EACH_DIM [[unroll]] for (uint d = 0; d < FRAGMENTS_DIM; d++)
#define FOR_EACH_HELD [[unroll]] for (uint n = 0; n < HELD; n++)

void load_owned_fragments() {
  [[unroll]] for (uint side = 0; side <= BACKWARD; side++) FOR_EACH_M FOR_EACH_DIM
    coopMatLoad(owned[side][i][d], tiles,
                (side * TILE_M + subgroup_row() + i * SIDE) * PITCH + d * SIDE / 8, PITCH, ROW_MAJOR);
  if (STAGES > 1) barrier();  // the first streamed tile takes their place
}

void clear_accumulators() {
  [[unroll]] for (uint sum = 0; sum <= BACKWARD; sum++) FOR_EACH_M FOR_EACH_DIM
    accumulators[sum][i][d] = MatrixSum(0.0);
}

void rescale_accumulators(float factors[THREAD_M]) {
  FOR_EACH_M {
    MatrixSum by_row = MatrixSum(0.0);
    FOR_EACH_HELD by_row[DIGIT(ELEMENTS, n)] = factors[i * ROWS_HELD + n / COLUMNS_HELD];
    FOR_EACH_DIM accumulators[0][i][d] = accumulators[0][i][d] * by_row;
  }
}

void compute_scores(uint side, uint at) {
  [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
    MatrixSum fragments[FRAGMENTS_M];
    FOR_EACH_M fragments[i] = MatrixSum(0.0);
    FOR_EACH_DIM {
      MatrixB right;
      coopMatLoad(right, tiles, at + j * SIDE * PITCH + d * SIDE / 8, PITCH, COLUMN_MAJOR);
      FOR_EACH_M fragments[i] = coopMatMulAdd(owned[side][i][d], right, fragments[i]);
    }
    FOR_EACH_M FOR_EACH_HELD SCORE(side, i, j, n) = fragments[i][DIGIT(ELEMENTS, n)];
  }
}

void accumulate(uint sum, uint side, uint at) {
  [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
    MatrixA left[FRAGMENTS_M];
    FOR_EACH_M left[i] = MatrixA(0.0);
    FOR_EACH_M FOR_EACH_HELD left[i][DIGIT(ELEMENTS, n)] = nearest_half(SCORE(side, i, j, n));
    FOR_EACH_DIM {
      MatrixB right;
      coopMatLoad(right, tiles, at + j * SIDE * PITCH + d * SIDE / 8, PITCH, ROW_MAJOR);
      FOR_EACH_M accumulators[sum][i][d] = coopMatMulAdd(left[i], right, accumulators[sum][i][d]);
    }
  }
}

void store_accumulators(uint sum, uint part) {
  if (in_part(subgroup_row(), part)) FOR_EACH_M FOR_EACH_DIM
    coopMatStore(accumulators[sum][i][d], tiles,
                 result_line(subgroup_row() + i * SIDE) + d * SIDE / 4, RESULT_PITCH, ROW_MAJOR);
}

// The float32 arithmetic of flash.glsl. Each thread holds a thread tile of THREAD_M x THREAD_N scores. The TEAM threads
// of a row take every TEAM-th column of the scores, and every TEAM-th vec4 of the accumulators.
#include "team.glsl"

const uint THREADS_M = SLICE_THREADS / TEAM, VECTORS = PACKS / TEAM;
const uint ROWS_TOGETHER = TILE_M, WEIGHT_PITCH = TILE_N / 4 + 1;

float scores[1 + BACKWARD][THREAD_M][THREAD_N];
vec4 accumulators[1 + BACKWARD][THREAD_M][VECTORS];
shared vec4 weights[SLICES * TILE_M * WEIGHT_PITCH];  // where the threads of a row trade their scores

#define PACK_OF(four, eight) four
uvec4 as_pack(vec4 values) { return floatBitsToUint(values); }
vec4 vector_of(uvec4 pack, uint i) { return uintBitsToFloat(pack); }
void set_vector(inout uvec4 pack, uint i, vec4 values) { pack = floatBitsToUint(values); }

uint subgroup_row() { return 0; }

#if TEAM >= 4 && SUBGROUP_SIZE > TEAM
// NVIDIA reads shared memory twice as fast if a lane wants the same pack as the lane one or two along. So two bits of
// a thread's number change places: then the first of those lanes has the same rows, and the second the same columns.
uint swizzled(uint n) { return n ^ ((n / 2 ^ n / TEAM) & 1) * (2 + TEAM); }
#define ACROSS_ROW(combine) \
  [[unroll]] for (uint gap = 1; gap < TEAM; gap *= 2) value = combine(value, subgroupShuffleXor(value, swizzled(gap)));
float row_max(float value) { ACROSS_ROW(max) return value; }
float row_sum(float value) { ACROSS_ROW(PLUS) return value; }
#else
uint swizzled(uint n) { return n; }
float row_max(float value) { return team_max(value); }
float row_sum(float value) { return team_sum(value); }
#endif
uint row_lane() { return swizzled(slice_thread()) % TEAM; }

// Very wide heads leave room for fewer rows than THREADS_M. The spare threads repeat the work of others.
uint thread_row(uint r) {
  uint first = swizzled(slice_thread()) / TEAM;
  return THREADS_M > TILE_M ? first % TILE_M : first + r * THREADS_M;
}
uint slice_row(uint r) { return slice_index() * TILE_M + thread_row(r); }
uint thread_column(uint c) { return row_lane() + c * TEAM; }

void row_barrier() {
#if SUBGROUP_SIZE >= TEAM
  if (TEAM > 1) subgroupBarrier();
#else
  if (TEAM > 1) barrier();
#endif
}

void clear_accumulators() {
  [[unroll]] for (uint sum = 0; sum <= BACKWARD; sum++)
    [[unroll]] for (uint n = 0; n < THREAD_M * VECTORS; n++) accumulators[sum][n / VECTORS][n % VECTORS] = vec4(0);
}

void rescale_accumulators(float factors[THREAD_M]) {
  [[unroll]] for (uint n = 0; n < THREAD_M * VECTORS; n++)
    accumulators[0][n / VECTORS][n % VECTORS] *= factors[n / VECTORS];
}

#if OWNED_IN_REGISTERS
#include "attention/owned_registers.glsl"
#else
void load_owned_fragments() {}

void compute_scores(uint side, uint at) {
  [[unroll]] for (uint n = 0; n < THREAD_M * THREAD_N; n++) scores[side][n / THREAD_N][n % THREAD_N] = 0;
  UNROLLED for (uint pack = 0; pack < PACKS; pack++) {
    vec4 left[THREAD_M];
    [[unroll]] for (uint r = 0; r < THREAD_M; r++)
      left[r] = uintBitsToFloat(tiles[(side * TILE_M + thread_row(r)) * PITCH + pack]);
    [[unroll]] for (uint c = 0; c < THREAD_N; c++) {
      vec4 right = uintBitsToFloat(tiles[at + thread_column(c) * PITCH + pack]);
      [[unroll]] for (uint r = 0; r < THREAD_M; r++)
        [[unroll]] for (uint e = 0; e < 4; e++) scores[side][r][c] = fma(left[r][e], right[e], scores[side][r][c]);
    }
  }
}
#endif

void accumulate(uint sum, uint side, uint at) {
  row_barrier();
  [[unroll]] for (uint r = 0; r < THREAD_M; r++)
    [[unroll]] for (uint c = 0; c < THREAD_N; c++)
      weights[slice_row(r) * WEIGHT_PITCH + thread_column(c) / 4][thread_column(c) % 4] = scores[side][r][c];
  row_barrier();
#if IS_SOFTWARE || FEW_REGISTERS
  [[dont_unroll]] for (uint column = 0; column < TILE_N; column++) {
    float left[THREAD_M];
    [[unroll]] for (uint r = 0; r < THREAD_M; r++)
      left[r] = weights[slice_row(r) * WEIGHT_PITCH + column / 4][column % 4];
    [[unroll]] for (uint j = 0; j < VECTORS; j++) {
      vec4 right = uintBitsToFloat(tiles[at + column * PITCH + row_lane() + j * TEAM]);
      [[unroll]] for (uint r = 0; r < THREAD_M; r++)
        accumulators[sum][r][j] = fma(vec4(left[r]), right, accumulators[sum][r][j]);
    }
  }
#else
  [[unroll]] for (uint column = 0; column < TILE_N; column += 4) {
    vec4 left[THREAD_M];
    [[unroll]] for (uint r = 0; r < THREAD_M; r++) left[r] = weights[slice_row(r) * WEIGHT_PITCH + column / 4];
    [[unroll]] for (uint e = 0; e < 4; e++)
      [[unroll]] for (uint j = 0; j < VECTORS; j++) {
        vec4 right = uintBitsToFloat(tiles[at + (column + e) * PITCH + row_lane() + j * TEAM]);
        [[unroll]] for (uint r = 0; r < THREAD_M; r++)
          accumulators[sum][r][j] = fma(vec4(left[r][e]), right, accumulators[sum][r][j]);
      }
  }
#endif
}

void store_accumulators(uint sum, uint part) {
  [[unroll]] for (uint r = 0; r < THREAD_M; r++) if (in_part(thread_row(r), part))
    [[unroll]] for (uint j = 0; j < VECTORS; j++)
      tiles[result_line(thread_row(r)) + row_lane() + j * TEAM] = floatBitsToUint(accumulators[sum][r][j]);
}

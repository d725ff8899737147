// The float32 arithmetic of tiles.glsl. A team of TEAM threads shares OWN rows. Each member takes every
// TEAM-th column of the scores, and every TEAM-th four channels of the sums.
#include "team.glsl"

const uint DOWN = SLICE_THREADS / TEAM, OWN = max(ROWS / DOWN, 1), SEEN = COLUMNS / TEAM, QUADS = PACKS / TEAM;
const uint ROWS_TOGETHER = ROWS, WEIGHT_PITCH = COLUMNS / 4 + 1;

float scores[1 + BACKWARD][OWN][SEEN];
vec4 sums[1 + BACKWARD][OWN][QUADS];
shared vec4 weights[SLICES * ROWS * WEIGHT_PITCH];  // where a team trades its scores

#define PACK_OF(four, eight) four
uvec4 as_pack(vec4 values) { return floatBitsToUint(values); }
vec4 quad_of(uvec4 pack, uint i) { return uintBitsToFloat(pack); }
void set_quad(inout uvec4 pack, uint i, vec4 values) { pack = floatBitsToUint(values); }

uint first_row() { return 0; }

#if TEAM >= 4 && SUBGROUP_SIZE > TEAM
// NVIDIA reads shared memory twice as fast if a lane wants the same pack as the lane one or two along. So two bits of
// a thread's number change places: then the first of those lanes has the same rows, and the second the same columns.
uint swapped(uint n) { return n ^ ((n / 2 ^ n / TEAM) & 1) * (2 + TEAM); }
#define ACROSS_TEAM(combine) \
  [[unroll]] for (uint gap = 1; gap < TEAM; gap *= 2) value = combine(value, subgroupShuffleXor(value, swapped(gap)));
float row_max(float value) { ACROSS_TEAM(max) return value; }
float row_sum(float value) { ACROSS_TEAM(PLUS) return value; }
#else
uint swapped(uint n) { return n; }
float row_max(float value) { return team_max(value); }
float row_sum(float value) { return team_sum(value); }
#endif
uint row_lane() { return swapped(seat) % TEAM; }

// Very wide heads leave room for fewer rows than there are teams. The spare teams repeat the work of others.
uint own_row(uint r) { return DOWN > ROWS ? swapped(seat) / TEAM % ROWS : swapped(seat) / TEAM + r * DOWN; }
uint slice_row(uint r) { return slice * ROWS + own_row(r); }
uint seen_column(uint c) { return row_lane() + c * TEAM; }

void team_barrier() {
#if SUBGROUP_SIZE >= TEAM
  if (TEAM > 1) subgroupBarrier();
#else
  if (TEAM > 1) barrier();
#endif
}

void take_own() {}

void clear_sums() {
  [[unroll]] for (uint sum = 0; sum <= BACKWARD; sum++)
    [[unroll]] for (uint n = 0; n < OWN * QUADS; n++) sums[sum][n / QUADS][n % QUADS] = vec4(0);
}

void scale_sums(float factors[OWN]) {
  [[unroll]] for (uint n = 0; n < OWN * QUADS; n++) sums[0][n / QUADS][n % QUADS] *= factors[n / QUADS];
}

void multiply(uint side, uint at) {
  [[unroll]] for (uint n = 0; n < OWN * SEEN; n++) scores[side][n / SEEN][n % SEEN] = 0;
  UNROLLED for (uint pack = 0; pack < PACKS; pack++) {
    vec4 left[OWN];
    [[unroll]] for (uint r = 0; r < OWN; r++) left[r] = uintBitsToFloat(tiles[(side * ROWS + own_row(r)) * PITCH + pack]);
    [[unroll]] for (uint c = 0; c < SEEN; c++) {
      vec4 right = uintBitsToFloat(tiles[at + seen_column(c) * PITCH + pack]);
      [[unroll]] for (uint r = 0; r < OWN; r++)
        [[unroll]] for (uint e = 0; e < 4; e++) scores[side][r][c] = fma(left[r][e], right[e], scores[side][r][c]);
    }
  }
}

void accumulate(uint sum, uint side, uint at) {
  team_barrier();
  [[unroll]] for (uint r = 0; r < OWN; r++)
    [[unroll]] for (uint c = 0; c < SEEN; c++)
      weights[slice_row(r) * WEIGHT_PITCH + seen_column(c) / 4][seen_column(c) % 4] = scores[side][r][c];
  team_barrier();
#if IS_SOFTWARE
  [[dont_unroll]] for (uint column = 0; column < COLUMNS; column++) {
    float left[OWN];
    [[unroll]] for (uint r = 0; r < OWN; r++) left[r] = weights[slice_row(r) * WEIGHT_PITCH + column / 4][column % 4];
    [[unroll]] for (uint j = 0; j < QUADS; j++) {
      vec4 right = uintBitsToFloat(tiles[at + column * PITCH + row_lane() + j * TEAM]);
      [[unroll]] for (uint r = 0; r < OWN; r++) sums[sum][r][j] = fma(vec4(left[r]), right, sums[sum][r][j]);
    }
  }
#else
  [[unroll]] for (uint column = 0; column < COLUMNS; column += 4) {
    vec4 left[OWN];
    [[unroll]] for (uint r = 0; r < OWN; r++) left[r] = weights[slice_row(r) * WEIGHT_PITCH + column / 4];
    [[unroll]] for (uint e = 0; e < 4; e++)
      [[unroll]] for (uint j = 0; j < QUADS; j++) {
        vec4 right = uintBitsToFloat(tiles[at + (column + e) * PITCH + row_lane() + j * TEAM]);
        [[unroll]] for (uint r = 0; r < OWN; r++) sums[sum][r][j] = fma(vec4(left[r][e]), right, sums[sum][r][j]);
      }
  }
#endif
}

void spill(uint sum, uint part) {
  [[unroll]] for (uint r = 0; r < OWN; r++) if (in_part(own_row(r), part))
    [[unroll]] for (uint j = 0; j < QUADS; j++)
      tiles[result_line(own_row(r)) + row_lane() + j * TEAM] = floatBitsToUint(sums[sum][r][j]);
}

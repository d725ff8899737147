// The half-precision arithmetic of core.glsl, on cooperative matrices. Each subgroup owns EACH_M x EACH_N of the tile.
#include "matrix_types.glsl"

const uint DOWN = EACH_M / MMA_M, ACROSS = EACH_N / MMA_N;  // the matrices of one subgroup

// Tiles keep their operand's layout, in packs of eight halves. One spare pack a line spreads them over the banks.
const uint PACKS_A = (A_ALONG_K != 0 ? TILE_K : TILE_M) / 8, LINES_A = A_ALONG_K != 0 ? TILE_M : TILE_K;
const uint PACKS_B = (B_ALONG_K != 0 ? TILE_K : TILE_N) / 8, LINES_B = B_ALONG_K != 0 ? TILE_N : TILE_K;
const uint PITCH_A = PACKS_A + 1, PITCH_B = PACKS_B + 1, STAGE = LINES_A * PITCH_A + LINES_B * PITCH_B;
const uint LOADS_A = (LINES_A * PACKS_A + THREADS - 1) / THREADS, LOADS_B = (LINES_B * PACKS_B + THREADS - 1) / THREADS;
// At the end each subgroup passes its sums through the same memory, a strip of MMA_M rows at a time.
const uint PITCH_SUMS = EACH_N / 4 + 2, STRIP = MMA_M * PITCH_SUMS;
shared uvec4 tiles[max(STAGES * STAGE, THREADS / SUBGROUP_SIZE * STRIP)];

MatrixA operands_a[DOWN];
MatrixB operands_b[ACROSS];
MatrixSum sums[DOWN][ACROSS];
uvec4 next_a[LOADS_A], next_b[LOADS_B];

// A shader whose operands already lie in packs defines PACKED_FETCH and these, to skip the round trip through floats.
uvec4 fetch8_a(uint batch, uint outer, uint inner);
uvec4 fetch8_b(uint batch, uint outer, uint inner);

uvec4 pack_a(uint row, uint k) {
#ifdef PACKED_FETCH
  if (!within_depth(k)) return uvec4(0);
  if (A_ALONG_K != 0) return fetch8_a(workgroup.z, existing(row, rows, TILE_M, 1), k);
  return fetch8_a(workgroup.z, k, existing(row, rows, TILE_M, 8));
#else
  vec4 second = A_ALONG_K != 0 ? tile_element_a(row, k + 4) : tile_element_a(row + 4, k);
  return uvec4(pack4_half(tile_element_a(row, k)), pack4_half(second));
#endif
}

uvec4 pack_b(uint column, uint k) {
#ifdef PACKED_FETCH
  if (is_ones(column) || !within_depth(k)) return pack4_half(vec4(is_ones(column))).xxxx;
  if (B_ALONG_K != 0) return fetch8_b(workgroup.z, existing(column, columns, TILE_N, 1), k);
  return fetch8_b(workgroup.z, k, existing(column, columns, TILE_N, 8));
#else
  vec4 second = B_ALONG_K != 0 ? tile_element_b(column, k + 4) : tile_element_b(column + 4, k);
  return uvec4(pack4_half(tile_element_b(column, k)), pack4_half(second));
#endif
}

uvec2 subgroup_corner() { return uvec2(gl_SubgroupID / (TILE_N / EACH_N) * EACH_M, gl_SubgroupID % (TILE_N / EACH_N) * EACH_N); }

void clear_sums() {
  [[unroll]] for (uint i = 0; i < DOWN; i++)
    [[unroll]] for (uint j = 0; j < ACROSS; j++) sums[i][j] = MatrixSum(0.0);
}

// Eight threads write shared memory together. Where that makes two lines, those four apart fall in different banks.
uvec2 copied_pack(uint n, uint packs) {
  uvec2 at = copied(n, packs);
  if (packs == 4) at.x = at.x % 2 * 4 + at.x / 2 % 4 + at.x / 8 * 8;
  return at;
}

void prefetch(uvec2 corner, uint k) {
  [[unroll]] for (uint n = 0; n < LOADS_A; n++) {
    uvec2 at = copied_pack(n, PACKS_A) * uvec2(1, 8);
    at = A_ALONG_K != 0 ? at : at.yx;
    next_a[n] = has_turn(n, LINES_A * PACKS_A) ? pack_a(corner.x + at.x, k + at.y) : uvec4(0);
  }
  [[unroll]] for (uint n = 0; n < LOADS_B; n++) {
    uvec2 at = copied_pack(n, PACKS_B) * uvec2(1, 8);
    at = B_ALONG_K != 0 ? at : at.yx;
    next_b[n] = has_turn(n, LINES_B * PACKS_B) ? pack_b(corner.y + at.x, k + at.y) : uvec4(0);
  }
}

void share(uint stage) {
  uint a = stage * STAGE, b = a + LINES_A * PITCH_A;
  [[unroll]] for (uint n = 0; n < LOADS_A; n++)
    if (has_turn(n, LINES_A * PACKS_A)) tiles[a + copied_pack(n, PACKS_A).x * PITCH_A + copied_pack(n, PACKS_A).y] = next_a[n];
  [[unroll]] for (uint n = 0; n < LOADS_B; n++)
    if (has_turn(n, LINES_B * PACKS_B)) tiles[b + copied_pack(n, PACKS_B).x * PITCH_B + copied_pack(n, PACKS_B).y] = next_b[n];
}

void multiply_operands() {
  [[unroll]] for (uint i = 0; i < DOWN; i++)
    [[unroll]] for (uint j = 0; j < ACROSS; j++) sums[i][j] = coopMatMulAdd(operands_a[i], operands_b[j], sums[i][j]);
}

void multiply(uint stage) {
  uint a = stage * STAGE, b = a + LINES_A * PITCH_A;
  uvec2 own = subgroup_corner();
  UNROLLED for (uint k = 0; k < TILE_K; k += MMA_K) {
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
      uint row = own.x + i * MMA_M;
      if (A_ALONG_K != 0) coopMatLoad(operands_a[i], tiles, a + row * PITCH_A + k / 8, PITCH_A, ROW_MAJOR);
      else coopMatLoad(operands_a[i], tiles, a + k * PITCH_A + row / 8, PITCH_A, COLUMN_MAJOR);
    }
    [[unroll]] for (uint j = 0; j < ACROSS; j++) {
      uint column = own.y + j * MMA_N;
      if (B_ALONG_K != 0) coopMatLoad(operands_b[j], tiles, b + column * PITCH_B + k / 8, PITCH_B, COLUMN_MAJOR);
      else coopMatLoad(operands_b[j], tiles, b + k * PITCH_B + column / 8, PITCH_B, ROW_MAJOR);
    }
    if (OVERLAPPED == 0 || k + MMA_K < TILE_K) multiply_operands();
  }
}

// Hands on this lane's n-th four sums of a strip. Where no edge is near, nothing stands between one of these and the
// next, so the loads of a fused formula are in flight together.
void finish_quad(uint strip, uvec2 corner, uint n, bool is_inside) {
  n = n * SUBGROUP_SIZE + gl_SubgroupInvocationID;
  uvec2 at = uvec2(n / (EACH_N / 4), n % (EACH_N / 4));
  vec4 quad = uintBitsToFloat(tiles[strip + at.x * PITCH_SUMS + at.y]);
  if (is_inside) emit(workgroup.z, workgroup.y, corner.x + at.x, corner.y + 4 * at.y, quad);
  else finish(corner.x + at.x, corner.y + 4 * at.y, quad);
}

// Which lane holds which element of a cooperative matrix is the driver's secret. Shared memory sorts them out.
// Fusion can make `finish` long, so this stays a loop. Registers cannot be indexed, so a branch picks the strip.
void write_sums(uvec2 corner) {
  uint strip = gl_SubgroupID * STRIP;
  corner += subgroup_corner();
  if (OVERLAPPED == 0) barrier();
  [[dont_unroll]] for (uint i = 0; i < DOWN; i++, corner.x += MMA_M) {
    [[unroll]] for (uint each = 0; each < DOWN; each++)
      [[dont_flatten]] if (each == i)
        [[unroll]] for (uint j = 0; j < ACROSS; j++)
          coopMatStore(sums[each][j], tiles, strip + j * MMA_N / 4, PITCH_SUMS, ROW_MAJOR);
    subgroupBarrier();
    const uint QUADS = MMA_M * EACH_N / 4 / SUBGROUP_SIZE;
    if (WHOLE_TILES != 0 || (OVERLAPPED != 0 && corner.x + MMA_M <= rows && corner.y + EACH_N <= columns))
      TILE_LOOP for (uint n = 0; n < QUADS; n++) finish_quad(strip, corner, n, true);
    else
      [[dont_unroll]] for (uint n = 0; n < QUADS; n++) finish_quad(strip, corner, n, false);
    subgroupBarrier();
  }
}

// The half-precision arithmetic of gemm.glsl, on cooperative matrices (tensor cores). Each subgroup accumulates a
// subgroup tile of SUBGROUP_M x SUBGROUP_N, in fragments of MMA_M x MMA_N.
#include "matrix_types.glsl"

const uint FRAGMENTS_M = SUBGROUP_M / MMA_M, FRAGMENTS_N = SUBGROUP_N / MMA_N, PARTS = IN_PARTS + 1;
const uint SUBGROUPS = THREADS / SUBGROUP_SIZE, SUBGROUPS_N = TILE_N / SUBGROUP_N;

// In shared memory a tile keeps its operand's layout, in packs of eight halves. Each line is padded by one pack, which
// avoids bank conflicts.
const uint PACKS_A = (A_K_MAJOR != 0 ? TILE_K : TILE_M) / 8, LINES_A = A_K_MAJOR != 0 ? TILE_M : TILE_K;
const uint PACKS_B = (B_K_MAJOR != 0 ? TILE_K : TILE_N) / 8, LINES_B = B_K_MAJOR != 0 ? TILE_N : TILE_K;
const uint PITCH_A = PACKS_A + 1, PITCH_B = PACKS_B + 1;
const uint PART_SIZE = LINES_A * PITCH_A + LINES_B * PITCH_B, STAGE_SIZE = PARTS * PART_SIZE;
const uint LOADS_A = (LINES_A * PACKS_A + THREADS - 1) / THREADS, LOADS_B = (LINES_B * PACKS_B + THREADS - 1) / THREADS;
// For the epilogue each subgroup passes its sums through the same memory, a strip of MMA_M rows at a time.
const uint PITCH_C = SUBGROUP_N / 4 + 2, STRIP = MMA_M * PITCH_C;
shared uvec4 tiles[max(STAGES * STAGE_SIZE, SUBGROUPS * STRIP)];

MatrixA fragments_a[PARTS][FRAGMENTS_M];
MatrixB fragments_b[PARTS][FRAGMENTS_N];
MatrixSum accumulators[FRAGMENTS_M][FRAGMENTS_N];

#include "packs.glsl"
#if IN_PARTS
#undef PACKED_FETCH
#endif
Pack next_a[LOADS_A], next_b[LOADS_B];

// A shader whose operands already lie in packs defines PACKED_FETCH and these, to skip the round trip through floats.
uvec4 fetch8_a(uint batch, uint outer, uint inner);
uvec4 fetch8_b(uint batch, uint outer, uint inner);

Pack global_pack_a(uint m, uint k, bool check_k) {
#ifdef PACKED_FETCH
  if (!k_in_bounds(k, check_k)) return uvec4(0);
  if (A_K_MAJOR != 0) return fetch8_a(workgroup.z, clamped(m, M, TILE_M, 1), k);
  return fetch8_a(workgroup.z, k, clamped(m, M, TILE_M, 8));
#else
  vec4 second = A_K_MAJOR != 0 ? global_a(m, k + 4, check_k) : global_a(m + 4, k, check_k);
  return as_pack(global_a(m, k, check_k), second);
#endif
}

Pack global_pack_b(uint n, uint k, bool check_k) {
#ifdef PACKED_FETCH
  if (!k_in_bounds(k, check_k)) return uvec4(0);
  if (B_K_MAJOR != 0) return fetch8_b(workgroup.z, clamped(n, N, TILE_N, 1), k);
  return fetch8_b(workgroup.z, k, clamped(n, N, TILE_N, 8));
#else
  vec4 second = B_K_MAJOR != 0 ? global_b(n, k + 4, check_k) : global_b(n + 4, k, check_k);
  return as_pack(global_b(n, k, check_k), second);
#endif
}

uvec2 subgroup_corner() {
  return uvec2(gl_SubgroupID / SUBGROUPS_N * SUBGROUP_M, gl_SubgroupID % SUBGROUPS_N * SUBGROUP_N);
}

// Eight threads write shared memory together. Where that makes two lines, those four apart fall in different banks.
uvec2 pack_position(uint i, uint packs) {
  uvec2 at = copy_position(i, packs);
  if (packs == 4) at.x = at.x % 2 * 4 + at.x / 2 % 4 + at.x / 8 * 8;
  return at;
}

void load_global(uvec2 corner, uint k, bool check_k) {
  [[unroll]] for (uint i = 0; i < LOADS_A; i++) {
    uvec2 at = pack_position(i, PACKS_A) * uvec2(1, 8);
    at = A_K_MAJOR != 0 ? at : at.yx;
    next_a[i] = copy_in_bounds(i, LINES_A * PACKS_A) ? global_pack_a(corner.x + at.x, k + at.y, check_k) : Pack(0);
  }
  [[unroll]] for (uint i = 0; i < LOADS_B; i++) {
    uvec2 at = pack_position(i, PACKS_B) * uvec2(1, 8);
    at = B_K_MAJOR != 0 ? at : at.yx;
    next_b[i] = copy_in_bounds(i, LINES_B * PACKS_B) ? global_pack_b(corner.y + at.x, k + at.y, check_k) : Pack(0);
  }
}

void store_shared(uint stage) {
  uint a = stage * STAGE_SIZE, b = a + LINES_A * PITCH_A;
  [[unroll]] for (uint i = 0; i < LOADS_A; i++) {
    uvec2 at = pack_position(i, PACKS_A);
    if (copy_in_bounds(i, LINES_A * PACKS_A)) store_pack(a + at.x * PITCH_A + at.y, PART_SIZE, next_a[i]);
  }
  [[unroll]] for (uint i = 0; i < LOADS_B; i++) {
    uvec2 at = pack_position(i, PACKS_B);
    if (copy_in_bounds(i, LINES_B * PACKS_B)) store_pack(b + at.x * PITCH_B + at.y, PART_SIZE, next_b[i]);
  }
}

void multiply_parts(uint a, uint b) {
  [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++)
    [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++)
      accumulators[i][j] = coopMatMulAdd(fragments_a[a][i], fragments_b[b][j], accumulators[i][j]);
}

void multiply_fragments() {
  multiply_parts(0, 0);
#if IN_PARTS
  multiply_parts(0, 1);
  multiply_parts(1, 0);
#endif
}

void load_fragment_a(out MatrixA fragment, uint part, uint stage, uint m, uint k) {
  uint a = stage * STAGE_SIZE + part * PART_SIZE;
  if (A_K_MAJOR != 0) coopMatLoad(fragment, tiles, a + m * PITCH_A + k / 8, PITCH_A, ROW_MAJOR);
  else coopMatLoad(fragment, tiles, a + k * PITCH_A + m / 8, PITCH_A, COLUMN_MAJOR);
}

#include "matmul/row_sums.glsl"
#include "column_sums.glsl"

void clear_accumulators() {
  [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++)
    [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) accumulators[i][j] = MatrixSum(0.0);
  clear_row_sums();
}

void load_fragments(uint part, uint stage, uint k) {
  uint b = stage * STAGE_SIZE + part * PART_SIZE + LINES_A * PITCH_A;
  uvec2 own = subgroup_corner();
  [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++)
    load_fragment_a(fragments_a[part][i], part, stage, own.x + i * MMA_M, k);
  [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
    uint n = own.y + j * MMA_N;
    if (B_K_MAJOR != 0) coopMatLoad(fragments_b[part][j], tiles, b + n * PITCH_B + k / 8, PITCH_B, COLUMN_MAJOR);
    else coopMatLoad(fragments_b[part][j], tiles, b + k * PITCH_B + n / 8, PITCH_B, ROW_MAJOR);
  }
}

void multiply(uint stage) {
  UNROLLED for (uint k = 0; k < TILE_K; k += MMA_K) {
    [[unroll]] for (uint part = 0; part < PARTS; part++) load_fragments(part, stage, k);
    if (PIPELINED == 0 || k + MMA_K < TILE_K) multiply_fragments();
  }
}

// Hands this lane's i-th vec4 of a strip to the epilogue. Away from the edges, no bounds check stands between one of
// these and the next, so the loads of a fused formula are in flight together.
void emit_vector(uint strip, uvec2 corner, uint i, bool is_inside) {
  i = i * SUBGROUP_SIZE + gl_SubgroupInvocationID;
  uvec2 at = uvec2(i / (SUBGROUP_N / 4), i % (SUBGROUP_N / 4));
  vec4 sums = uintBitsToFloat(tiles[strip + at.x * PITCH_C + at.y]);
  if (is_inside) emit(workgroup.z, workgroup.y, corner.x + at.x, corner.y + 4 * at.y, sums);
  else emit_in_bounds(corner.x + at.x, corner.y + 4 * at.y, sums);
}

// Which lane holds which element of a cooperative matrix is the driver's secret. Shared memory sorts them out.
// Fusion can make the epilogue long, so this stays a loop. Registers cannot be indexed, so a branch picks the strip.
void store_results(uvec2 corner) {
  uint strip = gl_SubgroupID * STRIP, tile_row = corner.x / TILE_M;
  if (PIPELINED == 0) barrier();
  store_row_sums_of_tile(corner, strip);
  corner += subgroup_corner();
  [[dont_unroll]] for (uint i = 0; i < FRAGMENTS_M; i++, corner.x += MMA_M) {
    [[unroll]] for (uint each = 0; each < FRAGMENTS_M; each++)
      [[dont_flatten]] if (each == i)
        [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++)
          coopMatStore(accumulators[each][j], tiles, strip + j * MMA_N / 4, PITCH_C, ROW_MAJOR);
    subgroupBarrier();
    const uint VECTORS = MMA_M * SUBGROUP_N / 4 / SUBGROUP_SIZE;
    if (WHOLE_TILES != 0 || (PIPELINED != 0 && corner.x + MMA_M <= M && corner.y + SUBGROUP_N <= N))
      TILE_LOOP for (uint v = 0; v < VECTORS; v++) emit_vector(strip, corner, v, true);
    else
      [[dont_unroll]] for (uint v = 0; v < VECTORS; v++) emit_vector(strip, corner, v, false);
    subgroupBarrier();
  }
#ifdef COLUMN_SUMS
  store_column_sums(tile_row, corner.y, SUBGROUP_N / 4, SUBGROUPS_N, TILE_M / SUBGROUP_M);
#endif
}

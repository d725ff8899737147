// ROW_SUMS for subgroup_tiles.glsl: the first column of workgroups also multiplies its tile of A by a matrix of ones.
// The subgroups share out the rows, so most need only one more accumulator.
#if ROW_SUMS
const uint SUM_FRAGMENTS = (TILE_M / MMA_M + SUBGROUPS - 1) / SUBGROUPS;
MatrixSum row_accumulators[SUM_FRAGMENTS];

uint first_summed_row(uint i) { return (i * SUBGROUPS + gl_SubgroupID) * MMA_M; }
bool has_rows_to_sum(uvec2 corner, uint i) { return corner.y == 0 && first_summed_row(i) < TILE_M; }

void clear_row_sums() {
  [[unroll]] for (uint i = 0; i < SUM_FRAGMENTS; i++) row_accumulators[i] = MatrixSum(0.0);
}

void sum_rows(uvec2 corner, uint stage) {
  [[unroll]] for (uint i = 0; i < SUM_FRAGMENTS; i++) {
    if (!has_rows_to_sum(corner, i)) continue;
    UNROLLED for (uint n = 0; n < PARTS * TILE_K; n += MMA_K) {
      MatrixA rows;
      load_fragment_a(rows, n / TILE_K, stage, first_summed_row(i), n % TILE_K);
      row_accumulators[i] = coopMatMulAdd(rows, MatrixB(1.0), row_accumulators[i]);
    }
  }
}

// Every column of an accumulator holds the sums. The first is read back from the subgroup's strip.
void store_row_sums_of_tile(uvec2 corner, uint strip) {
  [[unroll]] for (uint i = 0; i < SUM_FRAGMENTS; i++) {
    if (!has_rows_to_sum(corner, i)) continue;
    coopMatStore(row_accumulators[i], tiles, strip, PITCH_C, ROW_MAJOR);
    subgroupBarrier();
    for (uint row = gl_SubgroupInvocationID; row < MMA_M; row += SUBGROUP_SIZE) {
      uint m = corner.x + first_summed_row(i) + row;
      if (m < M) emit_row_sum(workgroup.z, workgroup.y, m, uintBitsToFloat(tiles[strip + row * PITCH_C].x));
    }
    subgroupBarrier();
  }
}
#else
void clear_row_sums() {}
void sum_rows(uvec2 corner, uint stage) {}
void store_row_sums_of_tile(uvec2 corner, uint strip) {}
#endif

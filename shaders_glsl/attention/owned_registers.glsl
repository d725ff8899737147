// The scores of thread_tiles.glsl for wide heads. Those leave room for so few tokens that a thread tile would read
// shared memory nearly as often as it multiplies.
//
// So each thread keeps, of its rows of the owned operands, the channels that its accumulators have. It multiplies them
// by every column, and the threads of a row then add up each other's partial sums.
vec4 owned[1 + BACKWARD][THREAD_M][VECTORS];

void load_owned_fragments() {
  [[unroll]] for (uint side = 0; side <= BACKWARD; side++)
    [[unroll]] for (uint r = 0; r < THREAD_M; r++)
      [[unroll]] for (uint j = 0; j < VECTORS; j++)
        owned[side][r][j] = uintBitsToFloat(tiles[(side * TILE_M + thread_row(r)) * PITCH + row_lane() + j * TEAM]);
  if (STAGES > 1) barrier();  // the first streamed tile takes their place
}

// Reduce-scatter: lane i gets the sum of partial[i] over its row's lanes. In each round a lane keeps the half that
// holds its own column, and hands over the other.
float sum_of_own_column(float partial[TEAM]) {
  [[unroll]] for (uint gap = TEAM / 2; gap > 0; gap /= 2)
    [[unroll]] for (uint i = 0; i < TEAM / 2; i++) if (i < gap) {
      bool is_upper = (row_lane() & gap) != 0;
      float low = partial[i], high = partial[i + gap];
      partial[i] = (is_upper ? high : low) + subgroupShuffleXor(is_upper ? low : high, swizzled(gap));
    }
  return partial[0];
}

void compute_scores(uint side, uint at) {
  [[unroll]] for (uint c = 0; c < THREAD_N; c++) {
    float partial[THREAD_M][TEAM];
    [[unroll]] for (uint i = 0; i < TEAM; i++) {
      [[unroll]] for (uint r = 0; r < THREAD_M; r++) partial[r][i] = 0;
      [[unroll]] for (uint j = 0; j < VECTORS; j++) {
        vec4 right = uintBitsToFloat(tiles[at + (c * TEAM + i) * PITCH + row_lane() + j * TEAM]);
        [[unroll]] for (uint r = 0; r < THREAD_M; r++)
          [[unroll]] for (uint e = 0; e < 4; e++) partial[r][i] = fma(owned[side][r][j][e], right[e], partial[r][i]);
      }
    }
    [[unroll]] for (uint r = 0; r < THREAD_M; r++) scores[side][r][c] = sum_of_own_column(partial[r]);
  }
}

// The float32 arithmetic of gemm.glsl. Each thread accumulates a thread tile of THREAD_M x THREAD_N in registers, so a
// value read from shared memory is used several times. A small tile needs few threads for that. Then comes sliced-K:
// SLICES sets of threads share out each K tile, and add their sums at the end.
const uint THREADS_M = TILE_M / THREAD_M, THREADS_N = TILE_N / THREAD_N;  // of one slice
const uint VECTORS_M = THREAD_M / 4, VECTORS_N = THREAD_N / 4, ACCUMULATORS = THREAD_M * VECTORS_N;

// In shared memory a tile keeps its operand's layout, so that a subgroup copies whole cache lines. K-major lines are
// padded by one vec4, which avoids bank conflicts.
#define LINE(size, k_major) ((k_major) ? TILE_K / 4 : (size) / 4)
#define PITCH(size, k_major) (LINE(size, k_major) + ((k_major) ? 1 : 0))
const bool A_ALONG_K = A_K_MAJOR != 0, B_ALONG_K = B_K_MAJOR != 0;
const uint SIZE_A = PITCH(TILE_M, A_ALONG_K) * (A_ALONG_K ? TILE_M : TILE_K);
const uint STAGE_SIZE = SIZE_A + PITCH(TILE_N, B_ALONG_K) * (B_ALONG_K ? TILE_N : TILE_K);
const uint LOADS_A = (TILE_M * TILE_K / 4 + THREADS - 1) / THREADS, LOADS_B = (TILE_N * TILE_K / 4 + THREADS - 1) / THREADS;
// The accumulators that a thread hands to the epilogue at a time.
const uint ROUND = SLICES == 1 ? (ROLLED != 0 ? 2 : 4) : ACCUMULATORS >= 8 && STAGES * STAGE_SIZE >= 8 * THREADS ? 8 : 4;
shared vec4 tiles[max(STAGES * STAGE_SIZE, SLICES > 1 ? THREADS * ROUND : 0)];

vec4 accumulators[ACCUMULATORS], next_a[LOADS_A], next_b[LOADS_B];

// The row and the k of the i-th vec4 that a thread loads. Every fourth row comes first, because each thread will want
// four in a run.
uvec2 load_position(uint i, uint size, bool k_major) {
  uvec2 at = copy_position(i, LINE(size, k_major));
  return k_major ? uvec2(at.x % (size / 4) * 4 + at.x / (size / 4), 4 * at.y) : uvec2(4 * at.y, at.x);
}

// The thread mapping: a thread's place in its slice. Four neighbours form a square and a subgroup a compact patch,
// because shared memory broadcasts one read to all the threads that want it.
uvec2 thread_position(uint index) {
  const uint WIDE = min(THREADS_N / 2, 4), HIGH = THREADS_M / 2;
  uint square = index / 4, across = square / (WIDE * HIGH) % (THREADS_N / 2 / WIDE) * WIDE + square % WIDE;
  return uvec2(square / WIDE % HIGH * 2 + index / 2 % 2, across * 2 + index % 2);
}

void clear_accumulators() {
  [[unroll]] for (uint s = 0; s < ACCUMULATORS; s++) accumulators[s] = vec4(0);
}

void load_global(uvec2 corner, uint k, bool check_k) {
  [[unroll]] for (uint i = 0; i < LOADS_A; i++) {
    uvec2 at = load_position(i, TILE_M, A_ALONG_K);
    next_a[i] = copy_in_bounds(i, TILE_M * TILE_K / 4) ? global_a(corner.x + at.x, k + at.y, check_k) : vec4(0);
  }
  [[unroll]] for (uint i = 0; i < LOADS_B; i++) {
    uvec2 at = load_position(i, TILE_N, B_ALONG_K);
    next_b[i] = copy_in_bounds(i, TILE_N * TILE_K / 4) ? global_b(corner.y + at.x, k + at.y, check_k) : vec4(0);
  }
}

void store_vector(uint start, uint size, bool k_major, uint i, vec4 values) {
  uvec2 at = copy_position(i, LINE(size, k_major));
  if (copy_in_bounds(i, size * TILE_K / 4)) tiles[start + at.x * PITCH(size, k_major) + at.y] = values;
}

// A thread that has loaded four rows at four values of k transposes them before it stores them. Whoever multiplies can
// then read one k at a time, which takes fewer registers.
bool transposes_on_store(uint size, bool k_major) { return k_major && size * TILE_K == 16 * THREADS; }

void store_shared(uint stage) {
  [[unroll]] for (uint i = 0; i < LOADS_A; i++) {
    vec4 values = next_a[i];
    if (transposes_on_store(TILE_M, A_ALONG_K)) [[unroll]] for (uint row = 0; row < 4; row++) values[row] = next_a[row][i];
    store_vector(stage * STAGE_SIZE, TILE_M, A_ALONG_K, i, values);
  }
  [[unroll]] for (uint i = 0; i < LOADS_B; i++) {
    vec4 values = next_b[i];
    if (transposes_on_store(TILE_N, B_ALONG_K)) [[unroll]] for (uint row = 0; row < 4; row++) values[row] = next_b[row][i];
    store_vector(stage * STAGE_SIZE + SIZE_A, TILE_N, B_ALONG_K, i, values);
  }
}

// A fragment of four rows at four values of k, as [k][row]. Transposing only renames registers.
mat4 load_fragment(uint start, uint size, bool k_major, uint row_vector, uint k_vector) {
  uint pitch = PITCH(size, k_major), gap = k_major ? size / 4 * pitch : pitch;
  uint first = start + (k_major ? row_vector * pitch + k_vector : 4 * k_vector * pitch + row_vector);
  mat4 lines = mat4(tiles[first], tiles[first + gap], tiles[first + 2 * gap], tiles[first + 3 * gap]);
  return k_major && !transposes_on_store(size, k_major) ? transpose(lines) : lines;
}

void sum_rows(uvec2 corner, uint stage) {}  // B's column of ones does that

// For each k, the outer product of a column of A and a row of B is added to the thread tile.
void multiply(uint stage) {
  uint slice = SLICES > 1 ? thread / (THREADS_M * THREADS_N) : 0, a_start = stage * STAGE_SIZE;
  uvec2 own = thread_position(thread);
  TILE_LOOP for (uint k_vector = 0; k_vector < TILE_K / 4; k_vector += SLICES) {
    mat4 a[VECTORS_M];
    [[unroll]] for (uint i = 0; i < VECTORS_M; i++)
      a[i] = load_fragment(a_start, TILE_M, A_ALONG_K, own.x + i * THREADS_M, k_vector + slice);
    [[unroll]] for (uint j = 0; j < VECTORS_N; j++) {
      mat4 b = load_fragment(a_start + SIZE_A, TILE_N, B_ALONG_K, own.y + j * THREADS_N, k_vector + slice);
      [[unroll]] for (uint k = 0; k < 4; k++)
        [[unroll]] for (uint i = 0; i < THREAD_M; i++)
          accumulators[i * VECTORS_N + j] = fma(vec4(a[i / 4][k][i % 4]), b[k], accumulators[i * VECTORS_N + j]);
    }
  }
}

// Hands the s-th accumulator of the thread with this index to the epilogue.
void emit_accumulator(uvec2 corner, uint index, uint s, vec4 sums) {
  uint i = s / VECTORS_N, j = s % VECTORS_N;
  uvec2 own = thread_position(index);
  emit_in_bounds(corner.x + (i / 4 * THREADS_M + own.x) * 4 + i % 4, corner.y + (j * THREADS_N + own.y) * 4, sums);
}

// Fusion can make the epilogue long, so this stays a loop. Registers cannot be indexed: the accumulators move up instead.
void store_results(uvec2 corner) {
  [[dont_unroll]] for (uint done = 0; done < ACCUMULATORS; done += ROUND) {
#if SLICES == 1
    [[unroll]] for (uint s = 0; s < ROUND; s++) emit_accumulator(corner, thread, done + s, accumulators[s]);
#else
    const uint SLICE_THREADS = THREADS_M * THREADS_N;
    barrier();
    [[unroll]] for (uint s = 0; s < ROUND; s++) tiles[s * THREADS + thread] = accumulators[s];
    barrier();
    TILE_LOOP for (uint i = thread; i < SLICE_THREADS * ROUND; i += THREADS) {
      uint s = i / SLICE_THREADS, index = i % SLICE_THREADS;
      vec4 total = vec4(0);
      [[unroll]] for (uint slice = 0; slice < SLICES; slice++) total += tiles[s * THREADS + slice * SLICE_THREADS + index];
      emit_accumulator(corner, index, done + s, total);
    }
#endif
    [[unroll]] for (uint s = ROUND; s < ACCUMULATORS; s++) accumulators[s - ROUND] = accumulators[s];
  }
}

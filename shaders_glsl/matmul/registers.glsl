// The float32 arithmetic of core.glsl. Each thread keeps EACH_M x EACH_N sums in registers, so a value read from
// shared memory is used several times. A small tile needs few threads for that; SLICES sets of them then share out
// the depth, and add their sums at the end.
const uint DOWN = TILE_M / EACH_M, ACROSS = TILE_N / EACH_N;  // the threads of one slice
const uint QUADS_M = EACH_M / 4, QUADS_N = EACH_N / 4, SUMS = EACH_M * QUADS_N;

// A tile keeps its operand's layout, so that a subgroup copies whole cache lines. Its lines are either steps of k, or
// rows (for B, columns); those end in a spare vec4, which spreads them over the banks.
#define LINE(size, along_k) ((along_k) ? TILE_K / 4 : (size) / 4)
#define PITCH(size, along_k) (LINE(size, along_k) + ((along_k) ? 1 : 0))
const bool A_ROWS = A_ALONG_K != 0, B_ROWS = B_ALONG_K != 0;
const uint SIZE_A = PITCH(TILE_M, A_ROWS) * (A_ROWS ? TILE_M : TILE_K);
const uint STAGE = SIZE_A + PITCH(TILE_N, B_ROWS) * (B_ROWS ? TILE_N : TILE_K);
const uint LOADS_A = (TILE_M * TILE_K / 4 + THREADS - 1) / THREADS, LOADS_B = (TILE_N * TILE_K / 4 + THREADS - 1) / THREADS;
// The sums that a thread hands in at a time.
const uint ROUND = SLICES == 1 ? (COMPACT != 0 ? 2 : 4) : SUMS >= 8 && STAGES * STAGE >= 8 * THREADS ? 8 : 4;
shared vec4 tiles[max(STAGES * STAGE, SLICES > 1 ? THREADS * ROUND : 0)];

vec4 sums[SUMS], next_a[LOADS_A], next_b[LOADS_B];

// The row and the k of a thread's n-th vec4. Every fourth row comes first, because each thread will want four in a run.
uvec2 place(uint n, uint size, bool along_k) {
  uvec2 at = copied(n, LINE(size, along_k));
  return along_k ? uvec2(at.x % (size / 4) * 4 + at.x / (size / 4), 4 * at.y) : uvec2(4 * at.y, at.x);
}

// A thread's place in its slice. Four neighbours form a square and a subgroup a compact patch, because threads that
// read the same value share one access.
uvec2 seat(uint index) {
  const uint WIDE = min(ACROSS / 2, 4), HIGH = DOWN / 2;
  uint square = index / 4, across = square / (WIDE * HIGH) % (ACROSS / 2 / WIDE) * WIDE + square % WIDE;
  return uvec2(square / WIDE % HIGH * 2 + index / 2 % 2, across * 2 + index % 2);
}

void clear_sums() {
  [[unroll]] for (uint s = 0; s < SUMS; s++) sums[s] = vec4(0);
}

void prefetch(uvec2 corner, uint k) {
  [[unroll]] for (uint n = 0; n < LOADS_A; n++) {
    uvec2 at = place(n, TILE_M, A_ROWS);
    next_a[n] = has_turn(n, TILE_M * TILE_K / 4) ? tile_element_a(corner.x + at.x, k + at.y) : vec4(0);
  }
  [[unroll]] for (uint n = 0; n < LOADS_B; n++) {
    uvec2 at = place(n, TILE_N, B_ROWS);
    next_b[n] = has_turn(n, TILE_N * TILE_K / 4) ? tile_element_b(corner.y + at.x, k + at.y) : vec4(0);
  }
}

void put(uint start, uint size, bool along_k, uint n, vec4 values) {
  uvec2 at = copied(n, LINE(size, along_k));
  if (has_turn(n, size * TILE_K / 4)) tiles[start + at.x * PITCH(size, along_k) + at.y] = values;
}

// A thread that has fetched four rows at four steps of k transposes them now. Whoever multiplies can then read one step
// at a time, which takes fewer registers.
bool turns_early(uint size, bool along_k) { return along_k && size * TILE_K == 16 * THREADS; }

void share(uint stage) {
  [[unroll]] for (uint n = 0; n < LOADS_A; n++) {
    vec4 values = next_a[n];
    if (turns_early(TILE_M, A_ROWS)) [[unroll]] for (uint row = 0; row < 4; row++) values[row] = next_a[row][n];
    put(stage * STAGE, TILE_M, A_ROWS, n, values);
  }
  [[unroll]] for (uint n = 0; n < LOADS_B; n++) {
    vec4 values = next_b[n];
    if (turns_early(TILE_N, B_ROWS)) [[unroll]] for (uint row = 0; row < 4; row++) values[row] = next_b[row][n];
    put(stage * STAGE + SIZE_A, TILE_N, B_ROWS, n, values);
  }
}

// Four rows at four steps of k, as [k][row]. Transposing only renames registers.
mat4 block(uint start, uint size, bool along_k, uint row_quad, uint k_quad) {
  uint pitch = PITCH(size, along_k), gap = along_k ? size / 4 * pitch : pitch;
  uint first = start + (along_k ? row_quad * pitch + k_quad : 4 * k_quad * pitch + row_quad);
  mat4 lines = mat4(tiles[first], tiles[first + gap], tiles[first + 2 * gap], tiles[first + 3 * gap]);
  return along_k && !turns_early(size, along_k) ? transpose(lines) : lines;
}

void multiply(uint stage) {
  uint slice = SLICES > 1 ? thread / (DOWN * ACROSS) : 0;
  uvec2 own = seat(thread);
  TILE_LOOP for (uint quad = 0; quad < TILE_K / 4; quad += SLICES) {
    mat4 left[QUADS_M];
    [[unroll]] for (uint i = 0; i < QUADS_M; i++) left[i] = block(stage * STAGE, TILE_M, A_ROWS, own.x + i * DOWN, quad + slice);
    [[unroll]] for (uint j = 0; j < QUADS_N; j++) {
      mat4 right = block(stage * STAGE + SIZE_A, TILE_N, B_ROWS, own.y + j * ACROSS, quad + slice);
      [[unroll]] for (uint k = 0; k < 4; k++)
        [[unroll]] for (uint i = 0; i < EACH_M; i++)
          sums[i * QUADS_N + j] = fma(vec4(left[i / 4][k][i % 4]), right[k], sums[i * QUADS_N + j]);
    }
  }
}

// Finishes the s-th sums of the thread with this index.
void finish_sums(uvec2 corner, uint index, uint s, vec4 values) {
  uint i = s / QUADS_N, j = s % QUADS_N;
  finish(corner.x + (i / 4 * DOWN + seat(index).x) * 4 + i % 4, corner.y + (j * ACROSS + seat(index).y) * 4, values);
}

// Fusion can make `finish` long, so this stays a loop. Registers cannot be indexed: the sums move up instead.
void write_sums(uvec2 corner) {
  [[dont_unroll]] for (uint done = 0; done < SUMS; done += ROUND) {
#if SLICES == 1
    [[unroll]] for (uint s = 0; s < ROUND; s++) finish_sums(corner, thread, done + s, sums[s]);
#else
    const uint SEATS = DOWN * ACROSS;
    barrier();
    [[unroll]] for (uint s = 0; s < ROUND; s++) tiles[s * THREADS + thread] = sums[s];
    barrier();
    TILE_LOOP for (uint n = thread; n < SEATS * ROUND; n += THREADS) {
      vec4 total = vec4(0);
      [[unroll]] for (uint slice = 0; slice < SLICES; slice++) total += tiles[n / SEATS * THREADS + slice * SEATS + n % SEATS];
      finish_sums(corner, n % SEATS, done + n / SEATS, total);
    }
#endif
    [[unroll]] for (uint s = ROUND; s < SUMS; s++) sums[s - ROUND] = sums[s];
  }
}

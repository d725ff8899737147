// The float32 arithmetic of core.glsl. Each thread keeps EACH_M x EACH_N sums in registers, so a value read from
// shared memory is used several times. A small tile needs few threads for that; SLICES sets of them then share out
// the depth, and add their sums at the end.
const uint DOWN = TILE_M / EACH_M, ACROSS = TILE_N / EACH_N;  // the threads of one slice
const uint QUADS_M = EACH_M / 4, QUADS_N = EACH_N / 4, SUMS = EACH_M * QUADS_N;

// In shared memory a tile is TILE_K lines of rows (or columns). One spare vec4 a line spreads them over the banks.
const uint PITCH_A = TILE_M / 4 + 1, PITCH_B = TILE_N / 4 + 1, STAGE = TILE_K * (PITCH_A + PITCH_B);
const uint LOADS_A = (TILE_M * TILE_K / 4 + THREADS - 1) / THREADS, LOADS_B = (TILE_N * TILE_K / 4 + THREADS - 1) / THREADS;
const uint ROUND = 4;  // sums that a thread hands in at once when slices are added
shared vec4 tiles[max(STAGES * STAGE, SLICES > 1 ? THREADS * ROUND : 0)];

vec4 sums[SUMS], next_a[LOADS_A], next_b[LOADS_B];

// Where in a tile of `size` rows the n-th vec4 lies: its row and its k. Neighbours read neighbouring memory.
uvec2 place(uint n, uint size, bool along_k) {
  return along_k ? uvec2(n / 2 % size, n / (2 * size) * 8 + n % 2 * 4) : uvec2(n % (size / 4) * 4, n / (size / 4));
}
bool in_tile(uint n, uint size) { return size * TILE_K / 4 % THREADS == 0 || n < size * TILE_K / 4; }

// A thread's place in its slice. A subgroup covers a compact patch, which needs the fewest distinct reads.
uvec2 seat(uint index) {
  const uint WIDE = min(ACROSS, 8);
  return uvec2(index / WIDE % DOWN, index / (WIDE * DOWN) % (ACROSS / WIDE) * WIDE + index % WIDE);
}

void clear_sums() {
  [[unroll]] for (uint s = 0; s < SUMS; s++) sums[s] = vec4(0);
}

void prefetch(uvec2 corner, uint k) {
  [[unroll]] for (uint l = 0; l < LOADS_A; l++) {
    uvec2 at = place(thread + l * THREADS, TILE_M, A_ALONG_K != 0);
    if (in_tile(thread + l * THREADS, TILE_M)) next_a[l] = tile_element_a(corner.x + at.x, k + at.y);
  }
  [[unroll]] for (uint l = 0; l < LOADS_B; l++) {
    uvec2 at = place(thread + l * THREADS, TILE_N, B_ALONG_K != 0);
    if (in_tile(thread + l * THREADS, TILE_N)) next_b[l] = tile_element_b(corner.y + at.x, k + at.y);
  }
}

void put(uint start, uint size, bool along_k, uint n, vec4 values) {
  if (!in_tile(n, size)) return;
  uvec2 at = place(n, size, along_k);
  uint pitch = size / 4 + 1, index = start + at.y * pitch + at.x / 4;
  if (along_k) [[unroll]] for (uint e = 0; e < 4; e++) tiles[index + e * pitch][at.x % 4] = values[e];
  else tiles[index] = values;
}

void share(uint stage) {
  uint a = stage * STAGE, b = a + TILE_K * PITCH_A;
  [[unroll]] for (uint l = 0; l < LOADS_A; l++) put(a, TILE_M, A_ALONG_K != 0, thread + l * THREADS, next_a[l]);
  [[unroll]] for (uint l = 0; l < LOADS_B; l++) put(b, TILE_N, B_ALONG_K != 0, thread + l * THREADS, next_b[l]);
}

void multiply(uint stage) {
  uint slice = SLICES > 1 ? thread / (DOWN * ACROSS) : 0;
  uint a = stage * STAGE + slice * PITCH_A + seat(thread).x;
  uint b = stage * STAGE + TILE_K * PITCH_A + slice * PITCH_B + seat(thread).y;
  UNROLLED for (uint k = 0; k < TILE_K; k += SLICES) {
    vec4 left[QUADS_M], right[QUADS_N];
    [[unroll]] for (uint i = 0; i < QUADS_M; i++) left[i] = tiles[a + k * PITCH_A + i * DOWN];
    [[unroll]] for (uint j = 0; j < QUADS_N; j++) right[j] = tiles[b + k * PITCH_B + j * ACROSS];
    [[unroll]] for (uint s = 0; s < SUMS; s++)
      sums[s] = fma(vec4(left[s / QUADS_N / 4][s / QUADS_N % 4]), right[s % QUADS_N], sums[s]);
  }
}

// Finishes the s-th sums of the thread with this index.
void finish_sums(uvec2 corner, uint index, uint s, vec4 values) {
  uint i = s / QUADS_N, j = s % QUADS_N;
  finish(corner.x + (i / 4 * DOWN + seat(index).x) * 4 + i % 4, corner.y + (j * ACROSS + seat(index).y) * 4, values);
}

void write_sums(uvec2 corner) {
#if SLICES == 1
  [[unroll]] for (uint s = 0; s < SUMS; s++) finish_sums(corner, thread, s, sums[s]);
#else
  const uint SEATS = DOWN * ACROSS;
  [[unroll]] for (uint done = 0; done < SUMS; done += ROUND) {
    barrier();
    [[unroll]] for (uint s = 0; s < ROUND; s++) tiles[s * THREADS + thread] = sums[done + s];
    barrier();
    for (uint n = thread; n < SEATS * ROUND; n += THREADS) {
      vec4 total = vec4(0);
      [[unroll]] for (uint slice = 0; slice < SLICES; slice++) total += tiles[n / SEATS * THREADS + slice * SEATS + n % SEATS];
      finish_sums(corner, n % SEATS, done + n / SEATS, total);
    }
  }
#endif
}

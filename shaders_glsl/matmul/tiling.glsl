// Where the tiles of gemm.glsl lie, and what happens at their edges.

// A short dispatch spends its time fetching its own code, so a ROLLED one keeps its loops as loops.
#if ROLLED
#define TILE_LOOP [[dont_unroll]]
#else
#define TILE_LOOP UNROLLED
#endif

// For ROW_SUMS, thread tiles give B a column of ones, which starts a vec4.
#define ONES_COLUMN (ROW_SUMS != 0 && COOPERATIVE_MATRIX == 0)
uint ones_column() { return (N + 3) / 4 * 4; }
bool is_ones_column(uint n) { return ONES_COLUMN && n >= N; }

// Workgroup swizzle: tiles are dealt out down groups of eight rows, so that workgroups that run together share their
// tiles of A and B in the L2 cache.
uvec2 tile_corner() {
  uint tiles_m = ceil_div(M, TILE_M), tiles_n = ceil_div(ONES_COLUMN ? ones_column() + 1 : N, TILE_N);
#ifdef CHAINED
  return uvec2(workgroup.x / tiles_n * TILE_M, workgroup.x % tiles_n * TILE_N);  // a chain takes one row of tiles
#else
  uint group = workgroup.x / (8 * tiles_n), within = workgroup.x % (8 * tiles_n);
  uint height = tiles_m < 8 ? tiles_m : tiles_m % 8 == 0 ? 8 : min(8, tiles_m - 8 * group);  // a constant if it can be
  return uvec2((8 * group + within % height) * TILE_M, within / height * TILE_N);
#endif
}

// WHOLE_TILES promises that no tile passes an edge. Otherwise K is padded with zeros. Rows and columns past the end are
// never stored, so they are clamped to the last `run` that exists, which needs no bounds check inside the loop.
bool k_in_bounds(uint k, bool check_k) { return WHOLE_TILES != 0 || K % TILE_K == 0 || !check_k || k < K; }
uint clamped(uint index, uint size, uint tile, uint run) {
  return WHOLE_TILES != 0 || size % tile == 0 ? index : min(index, (size - 1) / run * run);
}

vec4 global_a(uint m, uint k, bool check_k) {
  if (!k_in_bounds(k, check_k)) return vec4(0);
  if (A_K_MAJOR != 0) return fetch_a(workgroup.z, clamped(m, M, TILE_M, 1), k);
  return fetch_a(workgroup.z, k, clamped(m, M, TILE_M, 4));
}

vec4 global_b(uint n, uint k, bool check_k) {
  if (is_ones_column(n) || !k_in_bounds(k, check_k)) return vec4(is_ones_column(n));
  if (B_K_MAJOR != 0) return fetch_b(workgroup.z, clamped(n, N, TILE_N, 1), k);
  return fetch_b(workgroup.z, k, clamped(n, N, TILE_N, 4));
}

void emit_in_bounds(uint m, uint n, vec4 sums) {
  if (WHOLE_TILES != 0 || (m < M && n < N)) emit(workgroup.z, workgroup.y, m, n, sums);
#if ONES_COLUMN
  if (m < M && n == ones_column()) emit_row_sum(workgroup.z, workgroup.y, m, sums.x);
#endif
}

// The threads copy a tile together, neighbours taking neighbours so that their loads coalesce. For a tile whose lines
// are `width` vectors long, this is the line and the place in it of a thread's i-th vector.
uvec2 copy_position(uint i, uint width) {
  if (THREADS % width == 0) return uvec2(thread / width + i * (THREADS / width), thread % width);
  return uvec2((thread + i * THREADS) / width, (thread + i * THREADS) % width);
}
bool copy_in_bounds(uint i, uint count) { return (i + 1) * THREADS <= count || thread + i * THREADS < count; }

// The matrix product C = A B that matmul and the convolutions share. A is [rows, depth] and B is [depth, columns].
//
// A workgroup computes one TILE_M x TILE_N tile of C, TILE_K steps of the depth at a time. While it multiplies one
// pair of tiles from shared memory, the next pair is already on its way into registers. If there are too few tiles
// to fill the device, the depth is cut into `splits` of `span` steps, and a reduction adds them afterwards.
//
// The shader that includes this says where the elements are, by defining the functions below.
layout(local_size_x = THREADS) in;

constant uint batches, rows, columns, depth, splits, span;

// Four neighbours along `inner`, zero past its end. (outer, inner) is (row, k) if A_ALONG_K and otherwise (k, row);
// for B it is (column, k) if B_ALONG_K and otherwise (k, column). The first of the four is always inside.
vec4 fetch_a(uint batch, uint outer, uint inner);
vec4 fetch_b(uint batch, uint outer, uint inner);
// Takes four neighbouring columns of C, of which the first is inside.
void emit(uint batch, uint split, uint row, uint column, vec4 sums);
// With ROW_SUMS, takes the sum of a row of A: B gains a column of ones. This is a layer's bias gradient.
void emit_row_sum(uint batch, uint split, uint row, float sum);

// A short dispatch spends its time fetching its own code, so a COMPACT one keeps its loops rolled.
#if COMPACT
#define TILE_LOOP [[dont_unroll]]
#else
#define TILE_LOOP UNROLLED
#endif

#define ones_column ((columns + 7) / 8 * 8)

// Tiles are dealt out in bands of eight rows, so that workgroups that run together share their inputs in the cache.
uvec2 tile_corner() {
  uint down = ceil_div(rows, TILE_M), across = ceil_div(ROW_SUMS != 0 ? ones_column + 1 : columns, TILE_N);
  uint band = workgroup.x / (8 * across), within = workgroup.x % (8 * across), height = min(8, down - 8 * band);
  return uvec2((8 * band + within % height) * TILE_M, within / height * TILE_N);
}

// WHOLE_TILES promises that no tile hangs over an edge.
bool within_a(uint row, uint k) { return WHOLE_TILES != 0 || (row < rows && k < depth); }
bool within_b(uint column, uint k) { return WHOLE_TILES != 0 || (column < columns && k < depth); }

vec4 tile_element_a(uint row, uint k) {
  if (!within_a(row, k)) return vec4(0);
  return A_ALONG_K != 0 ? fetch_a(workgroup.z, row, k) : fetch_a(workgroup.z, k, row);
}

vec4 tile_element_b(uint column, uint k) {
  if (!within_b(column, k)) return vec4(ROW_SUMS != 0 && column == ones_column);
  return B_ALONG_K != 0 ? fetch_b(workgroup.z, column, k) : fetch_b(workgroup.z, k, column);
}

void finish(uint row, uint column, vec4 sums) {
  if (WHOLE_TILES != 0 || (row < rows && column < columns)) emit(workgroup.z, workgroup.y, row, column, sums);
#if ROW_SUMS
  if (row < rows && column == ones_column) emit_row_sum(workgroup.z, workgroup.y, row, sums.x);
#endif
}

// The threads copy a table of lines that are `width` long. This is the line and the place of a thread's n-th element.
uvec2 copied(uint n, uint width) {
  if (THREADS % width == 0) return uvec2(thread / width + n * (THREADS / width), thread % width);
  return uvec2((thread + n * THREADS) / width, (thread + n * THREADS) % width);
}
bool has_turn(uint n, uint count) { return (n + 1) * THREADS <= count || thread + n * THREADS < count; }

// Either kind of arithmetic supplies the steps that main calls.
#if MATRIX_UNITS
#include "matmul/matrix_units.glsl"
#else
#include "matmul/registers.glsl"
#endif

void main() {
  uvec2 corner = tile_corner();
  uint k = workgroup.y * span, last = k + (min(span, depth - k) - 1) / TILE_K * TILE_K, stage = 0;
  clear_sums();
  prefetch(corner, k);
  // With two STAGES the tiles alternate between two places, and one barrier a step is enough.
  [[dont_unroll]] do {
    if (STAGES == 1) barrier();
    share(stage);
    barrier();
    k += TILE_K;
    // The branch keeps the compiler from moving the loads behind a long product. A short product is better off without
    // it, so there the last step fetches its own tiles again.
    if (ONE_STEP == 0 && (COMPACT != 0 || k <= last)) prefetch(corner, COMPACT != 0 ? min(k, last) : k);
    multiply(stage);
    stage = (stage + 1) % STAGES;
  } while (ONE_STEP == 0 && k <= last);
  write_sums(corner);
}

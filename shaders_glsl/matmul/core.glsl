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
  uint band = workgroup.x / (8 * across), within = workgroup.x % (8 * across);
  uint height = down < 8 ? down : down % 8 == 0 ? 8 : min(8, down - 8 * band);  // a constant if it can be
  return uvec2((8 * band + within % height) * TILE_M, within / height * TILE_N);
}

// WHOLE_TILES promises that no tile hangs over an edge. Otherwise the depth is padded with zeros. Rows and columns past
// the end are never stored, so they repeat the last `run` that exists, which needs no test inside the loop.
bool may_overhang = true;
bool within_depth(uint k) { return WHOLE_TILES != 0 || depth % TILE_K == 0 || !may_overhang || k < depth; }
uint existing(uint line, uint lines, uint tile, uint run) {
  return WHOLE_TILES != 0 || lines % tile == 0 ? line : min(line, (lines - 1) / run * run);
}
bool is_ones(uint column) { return ROW_SUMS != 0 && column >= columns; }

vec4 tile_element_a(uint row, uint k) {
  if (!within_depth(k)) return vec4(0);
  if (A_ALONG_K != 0) return fetch_a(workgroup.z, existing(row, rows, TILE_M, 1), k);
  return fetch_a(workgroup.z, k, existing(row, rows, TILE_M, 4));
}

vec4 tile_element_b(uint column, uint k) {
  if (is_ones(column) || !within_depth(k)) return vec4(is_ones(column));
  if (B_ALONG_K != 0) return fetch_b(workgroup.z, existing(column, columns, TILE_N, 1), k);
  return fetch_b(workgroup.z, k, existing(column, columns, TILE_N, 4));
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
#if OVERLAPPED
  // A large tile has room for one stage. So that the matrix units have work while it is refilled, `multiply` holds the
  // last operands of each step back in registers. A branch would keep the compiler from interleaving the two, so
  // there is none, and the last steps fetch the last tiles again.
  share(stage);
  prefetch(corner, min(k + TILE_K, last));
  barrier();
  [[dont_unroll]] do {
    multiply(stage);
    barrier();
    share(stage);
    k += TILE_K;
    prefetch(corner, min(k + TILE_K, last));
    multiply_operands();
    barrier();
  } while (k <= last);
#else
  // With two STAGES the tiles alternate between two places, and one barrier a step is enough.
  [[dont_unroll]] do {
    if (STAGES == 1) barrier();
    share(stage);
    barrier();
    k += TILE_K;
    // The branch keeps the compiler from moving the loads behind the product. A short product in registers is better off
    // without it, so there the last step fetches its own tiles again.
    const bool ALWAYS = COMPACT != 0 && MATRIX_UNITS == 0;
    if (COMPACT == 0 && IS_SOFTWARE == 0 && ONE_STEP == 0 && depth % TILE_K != 0 && k < last) {
      may_overhang = false;  // only the last step can, so this copy of the loads tests nothing
      prefetch(corner, k);
      may_overhang = true;
    } else if (ONE_STEP == 0 && (ALWAYS || k <= last)) prefetch(corner, ALWAYS ? min(k, last) : k);
    multiply(stage);
    stage = (stage + 1) % STAGES;
  } while (ONE_STEP == 0 && k <= last);
#endif
  write_sums(corner);
}

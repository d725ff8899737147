// The tiled GEMM, C[M, N] = A[M, K] B[K, N], that matmul, the convolutions and the recurrent step share.
//
// Tiling: a workgroup computes one TILE_M x TILE_N tile of C. It walks along K in tiles of TILE_K, which pass through
// shared memory, so that each element is read from global memory once for the whole workgroup.
// Double buffering: with two STAGES of shared memory, one is filled while the other is multiplied.
// Split-K: if C has too few tiles to fill the device, `split_k` workgroups each sum `k_per_split` of K, and a reduction
// adds their partial sums afterwards.
//
// The shader that includes this says where the elements are, by defining the four functions below.
layout(local_size_x = THREADS) in;

constant uint batches, M, N, K, split_k, k_per_split;

// Four neighbours along `inner`, zero past its end. (outer, inner) is (m, k) if A_K_MAJOR and otherwise (k, m); for B it
// is (n, k) if B_K_MAJOR and otherwise (k, n). The first of the four is always in bounds.
vec4 fetch_a(uint batch, uint outer, uint inner);
vec4 fetch_b(uint batch, uint outer, uint inner);
// The epilogue. It takes four neighbouring columns of C, of which the first is in bounds.
void emit(uint batch, uint split, uint m, uint n, vec4 sums);
// With ROW_SUMS, it takes the sum of a row of A, which is A times a column of ones. This is a layer's bias gradient.
void emit_row_sum(uint batch, uint split, uint m, float sum);

// A shader that defines PREFETCHES also gives the `prefetch_` of the same store.
float prefetch_emit(uint batch, uint split, uint m, uint n);

#include "matmul/tiling.glsl"

// Either kind of arithmetic supplies the steps that the main loop calls.
#if COOPERATIVE_MATRIX
#include "matmul/subgroup_tiles.glsl"
#else
#include "matmul/thread_tiles.glsl"
#endif

#include "matmul/prefetch.glsl"

// `k` and `last_k` are where this workgroup's first and last K tiles start.
void main_loop(uvec2 corner, uint k, uint last_k) {
  uint stage = 0;
  load_global(corner, k, true);  // into registers
  prefetch_epilogue(corner);
  [[dont_unroll]] do {
    if (STAGES == 1) barrier();  // a single buffer must have been read before it is filled again
    store_shared(stage);
    barrier();
    k += TILE_K;
    prefetch(corner, k, last_k);  // the next tiles are on their way while these are multiplied
    sum_rows(corner, stage);
    multiply(stage);
    stage = (stage + 1) % STAGES;
  } while (SINGLE_K_TILE == 0 && k <= last_k);
}

#if PIPELINED
#include "matmul/pipelined.glsl"
#define main_loop pipelined_main_loop
#endif

void main() {
  uvec2 corner = tile_corner();
  uint k = workgroup.y * k_per_split;
  clear_accumulators();
  main_loop(corner, k, k + (min(k_per_split, K - k) - 1) / TILE_K * TILE_K);
  store_results(corner);
}

// What gemm.glsl loads ahead of time.

// How the main loop starts loading the K tile at `k`. In essence: if (k <= last_k) load_global(corner, k).
void prefetch(uvec2 corner, uint k, uint last_k) {
#if SINGLE_K_TILE
  // there is no next tile
#elif ROLLED && !COOPERATIVE_MATRIX && THREADS < 512
  load_global(corner, min(k, last_k), true);  // a short loop of few threads is faster with no branch; it loads twice
#else
  if (ROLLED == 0 && IS_SOFTWARE == 0 && K % TILE_K != 0 && k < last_k) {
    load_global(corner, k, false);  // only the last tile can pass the end of K, so this copy has no bounds checks
  } else if (k <= last_k) {
    load_global(corner, k, true);  // the branch also keeps the compiler from moving the loads behind the arithmetic
  }
#endif
}

#include "prefetching.glsl"

// One element of each 32-byte sector is enough.
void prefetch_epilogue(uvec2 corner) {
#if defined(PREFETCHES) && !IS_SOFTWARE && !FEW_REGISTERS
  const uint STEP = COOPERATIVE_MATRIX != 0 && IN_PARTS == 0 ? 16 : 8, WIDTH = TILE_N / STEP;
  float sum = 0;
  [[unroll]] for (uint i = 0; i < (TILE_M * WIDTH + THREADS - 1) / THREADS; i++) {
    uvec2 at = copy_position(i, WIDTH);
    uint m = corner.x + min(at.x, TILE_M - 1), n = corner.y + at.y * STEP;
    sum += prefetch_emit(workgroup.z, workgroup.y, clamped(m, M, TILE_M, 1), min(n, (N - 1) / 4 * 4));
  }
  keep_loads(sum);
#endif
}

// How the main loop of gemm.glsl starts loading the K tile at `k`. In essence: if (k <= last_k) load_global(corner, k).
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

// The main loop of gemm.glsl, software-pipelined for subgroup tiles so large that shared memory holds only one stage.
//
// So that the tensor cores have work while that stage is refilled, `multiply` holds the last fragments of each K tile
// back in registers. A branch would keep the compiler from interleaving the two, so there is none, and the last turns
// load the last tile again.
void pipelined_main_loop(uvec2 corner, uint k, uint last_k) {
  load_global(corner, k, true);
  prefetch_epilogue(corner);
  store_shared(0);
  load_global(corner, min(k + TILE_K, last_k), true);
  barrier();
  [[dont_unroll]] do {
    sum_rows(corner, 0);
    multiply(0);
    barrier();
    store_shared(0);
    k += TILE_K;
    load_global(corner, min(k + TILE_K, last_k), true);
    multiply_fragments();
    barrier();
  } while (k <= last_k);
}

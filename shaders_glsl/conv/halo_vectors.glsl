// The epilogue of halo.comp for a result that lies channels-last, and is stored four filters at a time.
#include "column_sums.glsl"

// See prefetching.glsl. One element of each 32-byte sector is enough.
float prefetch_epilogue() {
  const uint STEP = 16 / PARTS, WIDTH = TILE_M / STEP;
  float sum = 0;
  if (IS_SOFTWARE != 0 || FEW_REGISTERS != 0) return 0;
  [[unroll]] for (uint done = 0; done < PLACES * WIDTH; done += THREADS) {
    uint place = (done + thread) / WIDTH, row = first_filter() + (done + thread) % WIDTH * STEP;
    Pixel pixel = output_at(image_tile(), place / pitch, place % pitch);
    uvec4 at = pixel.in_bounds && row < M ? uvec4(pixel.image, pixel.y, pixel.x, row) : uvec4(0);
    sum += prefetch_vectors(workgroup.y, at.x, at.y, at.z, workgroup.z, at.w);
  }
  return sum;
}

// Each subgroup transposes its sums in a strip of shared memory, MMA_N places at a time.
// Fusion can make the epilogue long, so this stays a loop. Registers cannot be indexed, so a branch picks the places.
void store_results() {
  const uint WIDTH = SUBGROUP_M / 4, VECTORS = MMA_N * WIDTH;
  uint strip = gl_SubgroupID * MMA_N * PITCH_STRIP;
  [[dont_unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
    [[unroll]] for (uint each = 0; each < FRAGMENTS_N; each++)
      [[dont_flatten]] if (each == j)
        [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++)
          coopMatStore(accumulators[i][each], tiles, strip + i * MMA_M / 4, PITCH_STRIP, COLUMN_MAJOR);
    subgroupBarrier();
    [[dont_unroll]] for (uint n = gl_SubgroupInvocationID; n < VECTORS; n += SUBGROUP_SIZE) {
      uint place = subgroup_position().y * SUBGROUP_N + j * MMA_N + n / WIDTH;
      uint row = first_filter() + subgroup_position().x * SUBGROUP_M + n % WIDTH * 4;
      Pixel pixel = output_at(image_tile(), place / pitch, place % pitch);
      vec4 sums = uintBitsToFloat(tiles[strip + n / WIDTH * PITCH_STRIP + n % WIDTH]);
      if (pixel.in_bounds && (M % TILE_M == 0 || row < M))
        store4_vectors(workgroup.y, pixel.image, pixel.y, pixel.x, workgroup.z, row, sums);
    }
    subgroupBarrier();
  }
#ifdef COLUMN_SUMS
  store_column_sums(image_tile(), first_filter() + subgroup_position().x * SUBGROUP_M, WIDTH, 1, PLACES / SUBGROUP_N);
#endif
}

// The epilogue of halo.comp for a result that lies as [image, filter, y, x]. Its sums pass through shared memory, MMA_M
// filters of each subgroup at a time. Outputs of even sizes go to `blocks`, 2 x 2 at a time, and others to `pixels`.

float sum_at(uint line, uint place) { return uintBitsToFloat(tiles[line * PITCH_SUMS + place / 4][place % 4]); }

// Stores the i-th filters of every subgroup. A thread keeps its block or pixel, and goes through the filters.
void store_filters(uint i) {
  const uint SIDE = has_blocks ? 2 : 1, ITEMS = PLACES / (SIDE * SIDE), SIDE_BY_SIDE = min(ITEMS, THREADS);
  [[dont_unroll]] for (uint done = 0; done < ITEMS; done += SIDE_BY_SIDE) {
    uint item = done + thread % SIDE_BY_SIDE;
    uint dy = item / (tile_w / SIDE) * SIDE, dx = item % (tile_w / SIDE) * SIDE;
    uint place = dy * pitch + dx;
    Pixel pixel = output_at(image_tile(), dy, dx);
    if (!pixel.in_bounds) continue;
    [[dont_unroll]] for (uint first = 0; first < LINES; first += THREADS / SIDE_BY_SIDE) {
      uint line = first + thread / SIDE_BY_SIDE;
      uint row = first_filter() + line / MMA_M * SUBGROUP_M + i * MMA_M + line % MMA_M;
      if (M % TILE_M != 0 && row >= M) continue;
      if (has_blocks) {
        vec4 block = vec4(sum_at(line, place), sum_at(line, place + 1),
                          sum_at(line, place + pitch), sum_at(line, place + pitch + 1));
        store4_blocks(workgroup.y, workgroup.z, row, pixel.image, pixel.y / 2, pixel.x / 2, 0, block);
      } else {
        store_pixels(workgroup.y, workgroup.z, row, pixel.image, pixel.y, pixel.x, sum_at(line, place));
      }
    }
  }
}

float prefetch_epilogue() { return 0; }  // only halo_vectors.glsl has one

void store_results() {
  // One copy of the epilogue serves all rounds. The sums are indexed only by constants, or they would leave registers.
  [[dont_unroll]] for (uint round = 0; round < FRAGMENTS_M; round++) {
    uint start = subgroup_position().x * MMA_M * PITCH_SUMS + subgroup_position().y * SUBGROUP_N / 4;
    if (round > 0) barrier();
    [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++)
      if (i == round)
        [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++)
          coopMatStore(accumulators[i][j], tiles, start + j * MMA_N / 4, PITCH_SUMS, ROW_MAJOR);
    barrier();
    store_filters(round);
  }
}

// The first step of a scatter with many sources: groups them by the tile of CELLS elements that each lands in, so that
// a workgroup of collect.comp reads only its own tile's. Rows of WIDTH elements are taken apart.
//
// A workgroup takes one CHUNK of a line's sources. It counts them by tile, which gives each tile a run of the chunk's
// entries, and then deals them out. The order within a run varies, and no result depends on it.
layout(local_size_x = THREADS) in;

constant uint lines, count, rows, elements, chunks, bounds;
input reused VALUE source[lines][elements];
input reused int indices[lines][count];
output int starts[lines][chunks][bounds];  // of each tile's run within its chunk, and the end of the last
output int64 entries[lines][elements];     // a source's cell in its tile, and its word

#include "indexing/words.glsl"
#include "offsets.glsl"

// Goes through the sources of the RUNS tiles from `first_tile` on, four to a thread at a time.
void sweep(uint line, uint chunk, uint first_tile, uint first_entry, bool dealing) {
  for (uint i = chunk * CHUNK + 4 * thread; i < min((chunk + 1) * CHUNK, elements); i += 4 * THREADS) {
    VALUE4 value = dealing && OVERWRITE == 0 ? load4_source(line, i) : VALUE4(0);
    uvec4 row;
    [[unroll]] for (uint k = 0; k < 4; k++) row[k] = load_indices(line, min((i + k) / WIDTH, count - 1));
    [[unroll]] for (uint k = 0; k < 4; k++) {
      uint place = row[k] * WIDTH + (i + k) % WIDTH, run = place / CELLS - first_tile;
      if (i + k >= elements || row[k] >= rows || run >= RUNS) continue;
      uint entry = first_entry + atomicAdd(offsets[run], 1);
      if (dealing) store_entries(line, entry, int64(place % CELLS, word_of(value[k], i + k)));
    }
  }
}

void main() {
  uint line = workgroup.x / chunks, chunk = workgroup.x % chunks, dealt = 0;
  if (line >= lines) return;
  for (uint first_tile = 0; first_tile < bounds; first_tile += RUNS) {  // as many tiles as shared memory can count
    for (uint run = thread; run < RUNS; run += THREADS) offsets[run] = 0;
    barrier();
    sweep(line, chunk, first_tile, 0, false);
    lengths_to_offsets();
    for (uint run = thread; run < min(RUNS, bounds - first_tile); run += THREADS)
      store_starts(line, chunk, first_tile + run, int(dealt + offsets[run]));
    barrier();
    sweep(line, chunk, first_tile, chunk * CHUNK + dealt, true);
    dealt += offsets[RUNS];
    barrier();
  }
}

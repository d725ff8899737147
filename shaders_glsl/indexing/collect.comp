// The second step of a scatter with many sources. A workgroup combines the entries that partition.comp made for one
// tile of y, which lie in one run in each chunk.
//
// A tile may get any share of the sources, so its entries are cut into pieces of about CHUNK. A cut falls between two
// runs, because only whole runs hold the same sources every time. A dispatch with LATER_PIECES comes first, and leaves
// a word for each cell of every piece but a tile's first. The tile's own workgroup then merges those in order.
layout(local_size_x = THREADS) in;

constant uint lines, size, elements, chunks, bounds;
input reused int starts[lines][bounds][chunks];
input reused int64 entries[lines][elements];
input reused int earlier[lines][bounds];  // how many entries the tiles before each have
input reused int pieces[lines][chunks][CELLS];
input reused VALUE source[lines][elements];
input reused VALUE base[lines][size];
output int new_pieces[lines][chunks][CELLS];
output VALUE y[lines][size];

#include "indexing/cells.glsl"
#include "offsets.glsl"

// The tile's entries are numbered through all its runs. Entry n of a run lies at n + shifts[run].
shared uint shifts[RUNS];

void find_runs(uint line, uint tile) {
  for (uint chunk = thread; chunk < RUNS; chunk += THREADS) {
    uint start = chunk < chunks ? load_starts(line, tile, chunk) : 0;
    offsets[chunk] = chunk < chunks ? load_starts(line, tile + 1, chunk) - start : 0;
    shifts[chunk] = chunk * CHUNK + start;
  }
  lengths_to_offsets();
  for (uint chunk = thread; chunk < RUNS; chunk += THREADS) shifts[chunk] -= offsets[chunk];
}

uint run_of(uint n) {
  uint run = 0;
  [[unroll]] for (uint step = RUNS / 2; step > 0; step /= 2) run += offsets[run + step] <= n ? step : 0;
  return run;
}

uint piece_start(uint piece) {
  return piece * CHUNK >= offsets[RUNS] ? offsets[RUNS] : piece == 0 ? 0 : offsets[run_of(piece * CHUNK - 1) + 1];
}

int64 loaded[UNROLL];  // several loads in flight hide their latency

void sweep(uint line, uint first, uint end, bool second) {
  bool still_loaded = second && end - first <= UNROLL * THREADS;
  for (uint n = first + thread; n < end; n += UNROLL * THREADS) {
    [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {
      uint own = n + ahead * THREADS;
      if (own < end && !still_loaded) loaded[ahead] = load_entries(line, own + shifts[run_of(own)]);
    }
    [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++)
      if (n + ahead * THREADS < end) offer(loaded[ahead].x, loaded[ahead].y, second);
  }
  barrier();
}

// Where a tile's later piece is kept. Any two begin at least CHUNK entries apart, so they never share a slot.
uint slot_of(uint line, uint tile, uint piece) { return load_earlier(line, tile) / CHUNK + piece; }

void main() {
  uint tiles = bounds - 1, groups = LATER_PIECES != 0 ? chunks : tiles;
  uint line = workgroup.x / groups, tile = workgroup.x % groups, slot = tile, piece = 0;
  if (line >= lines) return;
  if (LATER_PIECES != 0) {  // only the last tile that starts before a slot can have a piece there
    tile = 0;
    for (uint step = 1u << findMSB(tiles); step > 0; step /= 2)
      if (tile + step < tiles && load_earlier(line, tile + step) < slot * CHUNK) tile += step;
    piece = slot - slot_of(line, tile, 0);
    if (piece == 0 || piece * CHUNK >= load_earlier(line, tile + 1) - load_earlier(line, tile)) return;
  }
  find_runs(line, tile);
  clear_cells();
  uint first = piece_start(piece), end = piece_start(piece + 1);
  sweep(line, first, end, false);
  if (FIXED_POINT) sweep(line, first, end, true);
  for (uint cell = 4 * thread; cell < min(CELLS, size - tile * CELLS); cell += 4 * THREADS) {
    uvec4 words = words_in(cell);
    if (LATER_PIECES != 0) {
      store4_new_pieces(line, slot, cell, ivec4(words));
    } else {
      for (uint later = 1; later * CHUNK < offsets[RUNS]; later++)
        words = merged(words, uvec4(load4_pieces(line, slot_of(line, tile, later), cell)));
      finish(line, tile * CELLS + cell, words);
    }
  }
}

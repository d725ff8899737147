// y[line, row] = base[line, row] + the sum of every source[line, i] whose index is `row`: put.comp for rows of one
// element, with no sort. With OVERWRITE the last such source replaces the base instead. OPERATION may also ask for
// the maximum or the minimum.
//
// A workgroup keeps TILE_ROWS rows of TILE_LINES lines in shared memory, and its threads go through those lines'
// sources, a vec4 each at a time.
layout(local_size_x = THREADS) in;

constant uint lines, count, rows, parts;
input reused VALUE source[lines][count];
input reused int indices[lines][count];
input reused VALUE base[lines][rows];
output VALUE y[lines][rows];

#include "fault.glsl"

const uint CELLS = TILE_LINES * TILE_ROWS;
#include "indexing/cells.glsl"

void sweep(uint first_line, uint first_row, bool second) {
  uint vectors = ceil_div(count, 4);
  for (uint n = thread; n < min(TILE_LINES, lines - first_line) * vectors; n += THREADS) {
    uint line = TILE_LINES > 1 ? n / vectors : 0, i = 4 * (n - line * vectors);
    uvec4 row = uvec4(load4_indices(first_line + line, i)) - first_row;
    VALUE4 value = OVERWRITE != 0 ? VALUE4(0) : load4_source(first_line + line, i);
    [[unroll]] for (uint k = 0; k < 4; k++) {
      if (i + k >= count) continue;
      if (CHECK != 0 && !second) check_index(int(row[k] + first_row), rows);
      if (row[k] < TILE_ROWS) offer(line * TILE_ROWS + row[k], word_of(value[k], i + k), second);
    }
  }
  barrier();
}

void main() {
  uint first_line = workgroup.x / parts * TILE_LINES, first_row = workgroup.x % parts * TILE_ROWS;
  clear_cells();
  sweep(first_line, first_row, false);
  if (FIXED_POINT) sweep(first_line, first_row, true);
  for (uint cell = 4 * thread; cell < CELLS; cell += 4 * THREADS) {
    uint line = first_line + cell / TILE_ROWS, row = first_row + cell % TILE_ROWS;
    if (line < lines && row < rows) finish(line, row, words_in(cell));
  }
}

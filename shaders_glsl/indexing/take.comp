// y[line, i, :] = table[line, indices[line, i], :]: embedding, gather, and reading by index tensors.
//
// One thread copies four neighbours of one row. The table may be the part of a larger one that starts at row `first`;
// an index into another part gives zeros. An index outside the whole table is a fault. With LINES_FIRST,
// neighbouring threads take neighbouring lines, because that is how those lie in memory.
layout(local_size_x = THREADS) in;

constant uint lines, count, rows, width, first, all_rows;
input reused VALUE table[lines][rows][width];
input int indices[lines][count];
output VALUE y[lines][count][width];

#include "fault.glsl"
#include "values.glsl"

void main() {
  uint vectors = ceil_div(width, 4), n = workgroup.x * THREADS + thread;
  uint column = n % vectors * 4, pick = n / vectors;
  uint i = LINES_FIRST != 0 ? pick / lines : pick % count, line = LINES_FIRST != 0 ? pick % lines : pick / count;
  if (line >= lines || i >= count) return;
  int index = load_indices(line, i);
  bool here = check_index(index, all_rows) && uint(index) - first < rows;
  store4_y(line, i, column, here ? load4_table(line, uint(index) - first, column) : ZERO4);
}

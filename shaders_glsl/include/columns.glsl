// Sums down the columns of a matrix. A workgroup is THREADS_X threads wide, each with a vec4 of columns, and THREADS_Y
// high. It takes one of `parts` of the rows, and each of its threads every THREADS_Y-th row of that part.
constant uint rows, parts, part_rows;

const uint THREADS_Y = THREADS / THREADS_X;

uint thread_y() { return thread / THREADS_X; }
uint first_row() { return workgroup.y * part_rows + thread_y(); }
uint end_row() { return min(rows, (workgroup.y + 1) * part_rows); }
bool is_in_part(uint row) { return WHOLE_PARTS != 0 || row < end_row(); }

// Threads past the last column repeat it, because all must reach the barriers. They store nothing.
uint own_column() { return 4 * (workgroup.x * THREADS_X + thread % THREADS_X); }
uint column_of(uint columns) { return min(own_column(), (columns - 1) / 4 * 4); }
bool leads_column(uint columns) { return thread_y() == 0 && own_column() < columns; }

// A subgroup holds LANES_Y threads of each column, which add by a butterfly of shuffles.
const uint LANES_Y = SUBGROUP_SIZE > THREADS_X ? SUBGROUP_SIZE / THREADS_X : 1;
vec4 subgroup_column_sum(vec4 value) {
#if SUBGROUP_SIZE
  [[unroll]] for (uint gap = THREADS_X; gap < SUBGROUP_SIZE; gap *= 2) value += subgroupShuffleXor(value, gap);
#endif
  return value;
}

// The sum over a column's threads, which all of them get. Every thread of the workgroup must call it.
shared vec4 column_partial[THREADS / LANES_Y];
vec4 column_sum(vec4 value) {
  value = subgroup_column_sum(value);
  barrier();
  if (thread_y() % LANES_Y == 0) column_partial[thread_y() / LANES_Y * THREADS_X + thread % THREADS_X] = value;
  barrier();
  value = vec4(0);
  for (uint i = thread % (LANES_Y * THREADS_X); i < THREADS / LANES_Y; i += LANES_Y * THREADS_X) value += column_partial[i];
  return subgroup_column_sum(value);
}

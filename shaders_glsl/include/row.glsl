// For shaders that make several passes over a row of `size` elements, with TEAM threads per row.
//
// A thread takes every TEAM-th vec4. If those fit in registers, CACHED is their number, and memory is read only once.
// With CACHED = 0 the row is too long for that, and is read again on each pass.
#include "team.glsl"

// Threads past the last row are clamped to it, because all must reach the barriers.
uint clamped_row() { return min(team_row(), rows - 1); }
// Where a thread's i-th vec4 starts.
uint column_of(uint i) { return 4 * (i * TEAM + team_lane()); }

#if CACHED
#define FOR_EACH_VECTOR(i) [[unroll]] for (uint i = 0; i < CACHED; i++) if (column_of(i) < size)
#define CACHE_ROW(x, row) \
  vec4 cached_##x[CACHED]; \
  [[unroll]] for (uint i = 0; i < CACHED; i++) cached_##x[i] = load4_##x(row, column_of(i) < size ? column_of(i) : 0);
#define VECTOR(x, row, i) cached_##x[i]
#else
#define FOR_EACH_VECTOR(i) for (uint i = 0; column_of(i) < size; i++)
#define CACHE_ROW(x, row)
#define VECTOR(x, row, i) load4_##x(row, column_of(i))
#endif

// The i-th vec4 with `filler` in place of what lies past the row's end.
vec4 padded(vec4 values, uint i, float filler) { return mix(vec4(filler), values, inside(column_of(i), size)); }

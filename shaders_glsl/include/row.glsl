// For shaders that go over a row of `size` elements more than once, a team of threads to each row.
//
// A thread takes every TEAM-th quad (four neighbours). If its KEPT quads fit in registers, memory is read only once.
// With KEPT = 0 the row is too long for that, and is read again on each pass.
#include "team.glsl"

#define row min(team, rows - 1)  // spare teams repeat the last row, because all must reach the barriers
#define column (4 * (quad * TEAM + member))

#if KEPT
#define FOR_EACH_QUAD [[unroll]] for (uint quad = 0; quad < KEPT; quad++) if (column < size)
#define KEEP_ROW(x) \
  vec4 kept_##x[KEPT]; \
  [[unroll]] for (uint quad = 0; quad < KEPT; quad++) kept_##x[quad] = load4_##x(row, column < size ? column : 0);
#define QUAD(x) kept_##x[quad]
#else
#define FOR_EACH_QUAD for (uint quad = 0; column < size; quad++)
#define KEEP_ROW(x)
#define QUAD(x) load4_##x(row, column)
#endif

// The quad with `filler` in place of what lies past the row's end.
#define PADDED(values, filler) mix(vec4(filler), values, inside(column, size))

// Reductions across a row. TEAM is the number of threads per row: neighbours, a power of two, and at most THREADS.
//
// Every thread of the workgroup must make the same calls, and all lanes of a row get the same bits back. Within a
// subgroup this is a butterfly of shuffles; beyond that, or on a device without subgroups, it goes through shared memory.

// The row that this thread works on, and its place among that row's threads. The first is a macro because a user's
// kernel may have taken the name `workgroup` for itself.
#define team_row() (workgroup.x * (THREADS / TEAM) + thread / TEAM)
uint team_lane() { return thread % TEAM; }

#if SUBGROUP_SIZE
#define TEAM_LANES (TEAM < SUBGROUP_SIZE ? TEAM : SUBGROUP_SIZE)
#define TEAM_SHUFFLE(combine) \
  [[unroll]] for (uint gap = 1; gap < TEAM_LANES; gap *= 2) value = combine(value, subgroupShuffleXor(value, gap));
// There are few subgroups, so each thread goes through all their results.
#define TEAM_GATHER(combine, partial)                                               \
  value = partial[thread / TEAM * (TEAM / TEAM_LANES)];                             \
  [[unroll]] for (uint part = 1; part < TEAM / TEAM_LANES; part++)                  \
    value = combine(value, partial[thread / TEAM * (TEAM / TEAM_LANES) + part]);
#else
#define TEAM_LANES 1
#define TEAM_SHUFFLE(combine)
#define TEAM_GATHER(combine, partial)                                               \
  for (uint gap = TEAM / 2; gap > 0; gap /= 2) {                                    \
    if (team_lane() < gap)                                                          \
      partial[thread] = combine(partial[thread], partial[thread + gap]);            \
    barrier();                                                                      \
  }                                                                                 \
  value = partial[thread - team_lane()];
#endif

// Defines `T name(T value)` for a commutative `combine`.
#define TEAM_REDUCTION(T, name, combine)                                            \
  shared T name##_partial[THREADS / TEAM_LANES];                                    \
  T name(T value) {                                                                 \
    TEAM_SHUFFLE(combine)                                                           \
    if (TEAM > TEAM_LANES) {                                                        \
      barrier();                                                                    \
      if (thread % TEAM_LANES == 0) name##_partial[thread / TEAM_LANES] = value;    \
      barrier();                                                                    \
      TEAM_GATHER(combine, name##_partial)                                          \
    }                                                                               \
    return value;                                                                   \
  }

float team_sum(float value);
vec2 team_sum2(vec2 value);
float team_max(float value);

#define PLUS(a, b) ((a) + (b))
TEAM_REDUCTION(float, team_sum, PLUS)
TEAM_REDUCTION(vec2, team_sum2, PLUS)
TEAM_REDUCTION(float, team_max, max)

float sum4(vec4 v) { return (v.x + v.y) + (v.z + v.w); }
float max4(vec4 v) { return max(max(v.x, v.y), max(v.z, v.w)); }

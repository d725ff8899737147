// How flash.glsl brings tokens into shared memory. Two jobs are done on the way that would otherwise each cost a
// dispatch: RoPE, and the backward pass's delta = out . out_grad.

// With ROPE a thread loads packs in pairs, half a head apart, because those channels rotate together.
const uint PAIR = 1 + ROPE, LANES = PACKS / PAIR;
#define LOADS(lines) (PAIR * (((lines) * LANES + THREADS - 1) / THREADS))
#define STAT_LOADS(lines) (((lines) + THREADS - 1) / THREADS)

uvec4 next[4][LOADS(STAGE_TOKENS)];

// The thread mapping: the line and the pack of this thread's l-th load.
uvec2 copy_position(uint l) {
  uint n = thread + l / PAIR * THREADS;
  return uvec2(n / LANES, n % LANES + l % PAIR * LANES);
}
bool copy_in_bounds(uint line, uint lines) { return lines * LANES % THREADS == 0 || line < lines; }

#if BACKWARD
// A query's softmax statistics: its maximum score and log2 of its sum, from the forward pass, and its delta.
const uint STATS = max(TILE_M, STAGES * STAGE_TOKENS);
shared float row_maxes[STATS], log_sums[STATS], row_deltas[STATS];
vec3 next_stats[STAT_LOADS(STAGE_TOKENS)];

vec3 load_stats(uint head, uint query) {
  if (!in_bounds(query, queries)) return vec3(0);
  return vec3(load_softmax(batch, head, 0, query), load_softmax(batch, head, 1, query), load_deltas(batch, head, query));
}
#endif

bool is_needed(uint operand, bool of_keys) {
  if (operand == RESULT) return FOLD_DELTAS != 0 && !of_keys;
  return operand == FIRST || (operand == SECOND ? of_keys || BACKWARD != 0 : ROPE != 0);
}

// Zeros past the end, so padding and the unwritten part of a cache may hold anything.
uvec4 load_pack(uint operand, bool of_keys, uint head, uint first, uint lines, uint l) {
  uvec2 at = copy_position(l);
  uint token = first + at.x, channel = at.y * PACK, size = operand % 2 == 0 ? DIM : V_DIM;
  bool inside = copy_in_bounds(at.x, lines) && in_bounds(token, of_keys ? real_keys : queries)
                && (size == PADDED_DIM || channel < size);
  if (!inside || !is_needed(operand, of_keys)) return uvec4(0);
  if (operand == ANGLES) return as_pack(PACK_OF(load4_angles, load8_angles)(token, channel));
  if (of_keys && operand == FIRST) return as_pack(PACK_OF(load4_k, load8_k)(batch, head, token, channel));
  if (of_keys) return as_pack(PACK_OF(load4_v, load8_v)(batch, head, token, channel));
#if BACKWARD
  if (operand == SECOND) return as_pack(PACK_OF(load4_out_grad, load8_out_grad)(batch, head, token, channel));
  if (operand == RESULT) return as_pack(PACK_OF(load4_result, load8_result)(batch, head, token, channel));
#endif
  return as_pack(PACK_OF(load4_q, load8_q)(batch, head, token, channel));
}

void prefetch(bool of_keys, uint head, uint first) {
#if PREFETCH
  [[unroll]] for (uint operand = 0; operand < 4; operand++)
    [[unroll]] for (uint l = 0; l < LOADS(STAGE_TOKENS); l++)
      next[operand][l] = load_pack(operand, of_keys, head, first, STAGE_TOKENS, l);
#if BACKWARD
  [[unroll]] for (uint l = 0; l < STAT_LOADS(STAGE_TOKENS); l++)
    if (!of_keys && thread + l * THREADS < STAGE_TOKENS)
      next_stats[l] = load_stats(head, first + thread + l * THREADS);
#endif
#endif
}

void rotate(inout uvec4 low, inout uvec4 high, uvec4 cosines, uvec4 sines) {
  [[unroll]] for (uint i = 0; i < PACK / 4; i++) {
    vec4 x = vector_of(low, i), y = vector_of(high, i), c = vector_of(cosines, i), s = vector_of(sines, i);
    set_vector(low, i, x * c - y * s);
    set_vector(high, i, y * c + x * s);
  }
}

// Stores `lines` tokens at `place` in `tiles`, all the first operands and then the second. Their softmax statistics go
// to `stats_at`.
void store_shared(bool of_keys, uint head, uint first, uint lines, uint place, uint stats_at, bool prefetched) {
  UNROLLED for (uint l = 0; l < LOADS(max(TILE_M, STAGE_TOKENS)); l += PAIR) if (l < LOADS(lines)) {
    uvec4 packs[4][PAIR];
    [[unroll]] for (uint operand = 0; operand < 4; operand++)
      [[unroll]] for (uint h = 0; h < PAIR; h++)
        packs[operand][h] = prefetched ? next[operand][(l + h) % LOADS(STAGE_TOKENS)]
                                       : load_pack(operand, of_keys, head, first, lines, l + h);
#if ROPE
    rotate(packs[FIRST][0], packs[FIRST][1], packs[ANGLES][0], packs[ANGLES][1]);
#endif
    uint line = copy_position(l).x;
    [[unroll]] for (uint operand = FIRST; operand <= SECOND; operand++)
      [[unroll]] for (uint h = 0; h < PAIR; h++)
        if (copy_in_bounds(line, lines) && is_needed(operand, of_keys))
          tiles[place + (operand * lines + line) * PITCH + copy_position(l + h).y] = packs[operand][h];
#if FOLD_DELTAS
    if (!of_keys) {  // the LANES threads of a line are neighbours in one subgroup
      float delta = 0;
      [[unroll]] for (uint h = 0; h < PAIR; h++)
        [[unroll]] for (uint i = 0; i < PACK / 4; i++)
          delta += dot(vector_of(packs[SECOND][h], i), vector_of(packs[RESULT][h], i));
      [[unroll]] for (uint gap = 1; gap < LANES; gap *= 2) delta += subgroupShuffleXor(delta, gap);
      if (copy_in_bounds(line, lines) && thread % LANES == 0) row_deltas[stats_at + line] = delta;
    }
#endif
  }
#if BACKWARD
  UNROLLED for (uint l = 0; l < STAT_LOADS(max(TILE_M, STAGE_TOKENS)); l++) {
    uint line = thread + l * THREADS;
    if (of_keys || l >= STAT_LOADS(lines) || line >= lines) continue;
    vec3 stats = prefetched ? next_stats[l % STAT_LOADS(STAGE_TOKENS)] : load_stats(head, first + line);
    // A mask can make the maximum so large that the sum would be lost in it. Otherwise one number does for both.
    row_maxes[stats_at + line] = has_mask ? stats.x : fma(stats.x, log2_scale(), stats.y);
    if (has_mask) log_sums[stats_at + line] = stats.y;
    if (FOLD_DELTAS == 0) row_deltas[stats_at + line] = stats.z;
  }
#endif
}

// How tiles.glsl brings tokens into shared memory. Two jobs are done on the way that would otherwise each cost a
// dispatch: RoPE, and the backward pass's delta = out . out_grad.

// With ROPE a thread loads packs in pairs, half a head apart, because those channels rotate together.
const uint PAIR = 1 + ROPE, LANES = PACKS / PAIR;
#define LOADS(lines) (PAIR * (((lines) * LANES + THREADS - 1) / THREADS))
#define NOTE_LOADS(lines) (((lines) + THREADS - 1) / THREADS)

uvec4 next[4][LOADS(LINES)];

// The line and the pack of this thread's l-th load.
uvec2 place_of(uint l) {
  uint n = thread + l / PAIR * THREADS;
  return uvec2(n / LANES, n % LANES + l % PAIR * LANES);
}
bool in_tile(uint line, uint lines) { return lines * LANES % THREADS == 0 || line < lines; }

#if BACKWARD
// A query's notes: the top score and log2 of the sum that its softmax had, and its delta.
const uint NOTES = max(ROWS, STAGES * LINES);
shared float tops[NOTES], log_sums[NOTES], row_deltas[NOTES];
vec3 next_notes[NOTE_LOADS(LINES)];

vec3 load_notes(uint head, uint query) {
  if (!is_real(query, queries)) return vec3(0);
  return vec3(load_softmax(batch, head, 0, query), load_softmax(batch, head, 1, query), load_deltas(batch, head, query));
}
#endif

bool is_needed(uint operand, bool of_keys) {
  if (operand == RESULT) return FOLD_DELTAS != 0 && !of_keys;
  return operand == FIRST || (operand == SECOND ? of_keys || BACKWARD != 0 : ROPE != 0);
}

// Zeros past the end, so padding and the unwritten part of a cache may hold anything.
uvec4 load_pack(uint operand, bool of_keys, uint head, uint first, uint lines, uint l) {
  uvec2 at = place_of(l);
  uint token = first + at.x, channel = at.y * PACK, size = operand % 2 == 0 ? DIM : V_DIM;
  bool inside = in_tile(at.x, lines) && is_real(token, of_keys ? real_keys : queries) && (size == WIDTH || channel < size);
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
    [[unroll]] for (uint l = 0; l < LOADS(LINES); l++) next[operand][l] = load_pack(operand, of_keys, head, first, LINES, l);
#if BACKWARD
  [[unroll]] for (uint l = 0; l < NOTE_LOADS(LINES); l++)
    if (!of_keys && thread + l * THREADS < LINES) next_notes[l] = load_notes(head, first + thread + l * THREADS);
#endif
#endif
}

void rotate(inout uvec4 low, inout uvec4 high, uvec4 cosines, uvec4 sines) {
  [[unroll]] for (uint i = 0; i < PACK / 4; i++) {
    vec4 x = quad_of(low, i), y = quad_of(high, i), c = quad_of(cosines, i), s = quad_of(sines, i);
    set_quad(low, i, x * c - y * s);
    set_quad(high, i, y * c + x * s);
  }
}

// Puts `lines` tokens at `place` in `tiles`, all the first operands and then the second, and their notes at `noted`.
void share(bool of_keys, uint head, uint first, uint lines, uint place, uint noted, bool prefetched) {
  UNROLLED for (uint l = 0; l < LOADS(max(ROWS, LINES)); l += PAIR) if (l < LOADS(lines)) {
    uvec4 packs[4][PAIR];
    [[unroll]] for (uint operand = 0; operand < 4; operand++)
      [[unroll]] for (uint h = 0; h < PAIR; h++)
        packs[operand][h] = prefetched ? next[operand][(l + h) % LOADS(LINES)] : load_pack(operand, of_keys, head, first, lines, l + h);
#if ROPE
    rotate(packs[FIRST][0], packs[FIRST][1], packs[ANGLES][0], packs[ANGLES][1]);
#endif
    uint line = place_of(l).x;
    [[unroll]] for (uint operand = FIRST; operand <= SECOND; operand++)
      [[unroll]] for (uint h = 0; h < PAIR; h++)
        if (in_tile(line, lines) && is_needed(operand, of_keys))
          tiles[place + (operand * lines + line) * PITCH + place_of(l + h).y] = packs[operand][h];
#if FOLD_DELTAS
    if (!of_keys) {  // the LANES threads of a line are neighbours in one subgroup
      float delta = 0;
      [[unroll]] for (uint h = 0; h < PAIR; h++)
        [[unroll]] for (uint i = 0; i < PACK / 4; i++) delta += dot(quad_of(packs[SECOND][h], i), quad_of(packs[RESULT][h], i));
      [[unroll]] for (uint gap = 1; gap < LANES; gap *= 2) delta += subgroupShuffleXor(delta, gap);
      if (in_tile(line, lines) && thread % LANES == 0) row_deltas[noted + line] = delta;
    }
#endif
  }
#if BACKWARD
  UNROLLED for (uint l = 0; l < NOTE_LOADS(max(ROWS, LINES)); l++) {
    uint line = thread + l * THREADS;
    if (of_keys || l >= NOTE_LOADS(lines) || line >= lines) continue;
    vec3 notes = prefetched ? next_notes[l % NOTE_LOADS(LINES)] : load_notes(head, first + line);
    // A mask can make the top score so large that the sum would be lost in it. Otherwise one number does for both.
    tops[noted + line] = has_mask ? notes.x : fma(notes.x, to_exponent, notes.y);
    if (has_mask) log_sums[noted + line] = notes.y;
    if (FOLD_DELTAS == 0) row_deltas[noted + line] = notes.z;
  }
#endif
}

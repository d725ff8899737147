// Draws one token from each row of logits, with no sort:
//
//   token = argmax over the kept tokens of logit / temperature - log(-log u),  u uniform  (the Gumbel-max trick)
//
// top-k and top-p both keep the tokens at or above some logit. That floor is found two bits at a time, by weighing
// what lies above three candidates: a token weighs 1 for top-k, and its probability for top-p. The settings come in a
// buffer, so they can change under capture. A workgroup takes one row. A row that has NaN, or no finite maximum, gives -1.
layout(local_size_x = THREADS) in;

#include "team.glsl"

constant uint rows, size;
input reused float logits[rows][size];
input reused float settings[3];  // temperature or 0 for greedy, top_k, top_p
input reused int seed;
input reused int draw;
output int tokens[rows];

TEAM_REDUCTION(vec4, team_sum4, PLUS)
// A score's rank and then the complement of its token, so that ties go to the lower token.
uvec2 better(uvec2 a, uvec2 b) { return a.x > b.x || (a.x == b.x && a.y > b.y) ? a : b; }
TEAM_REDUCTION(uvec2, team_best, better)

// Integers in the order of the floats, with NaN on top, and the way back.
uint rank(float x) { return is_nan(x) ? ~0u : x < 0 ? ~floatBitsToUint(x) : floatBitsToUint(x) | 1u << 31; }
float ranked(uint r) { return uintBitsToFloat(r >> 31 != 0 ? r & ~(1u << 31) : ~r); }

// Passes over four logits at once if all rank below `least`, as most soon do.
#define EACH_LOGIT(least, work)                                           \
  for (uint first = 4 * thread; first < size; first += 4 * THREADS) {     \
    vec4 four = load4_logits(workgroup.x, first);                         \
    if (rank(max4(four)) < least) continue;                               \
    [[unroll]] for (uint i = 0; i < 4; i++) {                             \
      uint token = first + i;                                             \
      float logit = four[i];                                              \
      if (token < size) work;                                             \
    }                                                                     \
  }

// The highest rank at or above which lie `wanted` tokens or, with `by_probability`, that fraction of what `least` keeps.
uint floor_for(bool by_probability, float wanted, uint least, float max_logit, float temperature) {
  uint found = 0;
  [[dont_unroll]] for (int shift = 30; shift >= 0; shift -= 2) {
    uvec4 candidates = max(found + (uvec4(0, 1, 2, 3) << shift), least);
    vec4 above = vec4(0);
    EACH_LOGIT(candidates.x, above += vec4(greaterThanEqual(uvec4(rank(logit)), candidates))
                                      * (by_probability ? exp((logit - max_logit) / temperature) : 1))
    above = team_sum4(above);
    if (by_probability && shift == 30) wanted *= above.x;
    found += uint(above.w >= wanted ? 3 : above.z >= wanted ? 2 : above.y >= wanted ? 1 : 0) << shift;
  }
  return max(found, least);
}

float gumbel(uint token) {
  return -log_anywhere(-log_anywhere(op_uniform(int(workgroup.x * size + token), load_seed(), load_draw(), 24) + 1e-9));
}

void main() {
  float temperature = load_settings(0), top_k = load_settings(1), top_p = load_settings(2);
  uvec2 best = uvec2(0);
  EACH_LOGIT(0, best = better(best, uvec2(rank(logit), ~token)))
  best = team_best(best);
  float max_logit = ranked(best.x);
  if (temperature > 0 && is_finite(max_logit)) {
    uint least = 0;
    [[dont_unroll]] for (uint pass = 0; pass < 2; pass++)
      if (pass == 0 ? top_k < size : top_p < 1)
        least = floor_for(pass == 1, pass == 0 ? top_k : top_p, least, max_logit, temperature);
    best = uvec2(0);
    EACH_LOGIT(least, if (rank(logit) >= least)
                        best = better(best, uvec2(rank((logit - max_logit) / temperature + gumbel(token)), ~token)))
    best = team_best(best);
  }
  if (thread == 0) store_tokens(workgroup.x, is_finite(max_logit) ? int(~best.y) : -1);
}

// The parallel half of the chunked form: turns each block of BLOCK tokens into a single step for the scan.
//
// With D(i, j) the product of the decays after token j up to token i, and G the running sum of g in the block:
//
//   Akk[i][j] = -(b k)_i . D(i, j) k_j   for j < i        Aqk[i][j] = q_i . D(i, j) k_j   for j <= i
//   T = (I - Akk)^-1      E = b k exp(G)      K = k exp(G_last - G)      queries = q exp(G)      decays = exp(G_last)
//
//                 mixing      reading    writing    scores
//   forwards      T           -T E       K          Aqk
//   REVERSE       T^T Aqk^T   T^T K      -E
//
// Every decay is a running product of factors of at most 1: nothing overflows, and no large sums of g are subtracted.
// TEAM threads share a block, and each lane keeps four channels of all its tokens in registers.
layout(local_size_x = THREADS) in;

#include "delta/tokens.glsl"

constant uint blocks;
output float mixing[heads][blocks][BLOCK][BLOCK];
output float scores[heads][blocks][BLOCK][BLOCK];
output float reading[heads][blocks][BLOCK][keys];
output float writing[heads][blocks][BLOCK][keys];
output float queries[heads][blocks][BLOCK][keys];
output float decays[heads][blocks][keys];

#define FOR_EACH_TOKEN(i) UNROLLED for (uint i = 0; i < BLOCK; i++)

uint slot() { return thread / TEAM; }  // which of the workgroup's blocks this thread works on
uint lane() { return thread % TEAM; }

shared float pairs[THREADS / TEAM][BLOCK][2 * BLOCK];  // Akk and Aqk, interleaved
// Each lane's part of one row of those. The + 1 avoids bank conflicts.
shared float partials[THREADS / TEAM][2 * BLOCK][TEAM + 1];
#if FEW_REGISTERS
shared vec4 rows_of[THREADS][BLOCK + 1], decayed_of[THREADS][BLOCK + 1];
#define rows rows_of[thread]
#define decayed decayed_of[thread]
#else
vec4 rows[BLOCK], decayed[BLOCK];  // the second is each earlier key, as token i finds it
#endif

float weight(uint i, uint j) { return pairs[slot()][i][2 * j]; }
float score(uint i, uint j) { return j <= i ? pairs[slot()][i][2 * j + 1] : 0; }

// Every lane adds up other elements of the row, which is far cheaper than a reduction for each.
void sum_partials(uint i) {
  barrier();
  UNROLLED for (uint base = 0; base < 2 * BLOCK; base += TEAM) {
    if (base + lane() >= 2 * (i + 1)) continue;
    float sum = 0;
    UNROLLED for (uint other = 0; other < TEAM; other++) sum += partials[slot()][base + lane()][other];
    pairs[slot()][i][base + lane()] = sum;
  }
  barrier();
}

// rows = T rows by forward substitution, or T^T rows by back substitution.
void substitute() {
  FOR_EACH_TOKEN(i) FOR_EACH_TOKEN(j) {
    if (j >= i) continue;
    if (REVERSE != 0) rows[BLOCK - 1 - i] += weight(BLOCK - 1 - j, BLOCK - 1 - i) * rows[BLOCK - 1 - j];
    else rows[i] += weight(i, j) * rows[j];
  }
}

void main() {
  uint wanted = workgroup.x * (THREADS / TEAM) + slot();
  uint place = min(wanted, heads * blocks - 1);  // clamped, because all must reach the barriers
  uint head = place / blocks, block = place % blocks, channel = 4 * lane();
  bool stores = wanted == place && channel < keys;

  vec4 decay = vec4(1);  // of the state, as token i finds it
  Token ahead[AHEAD];    // loads in flight
  [[unroll]] for (uint i = 0; i < AHEAD; i++) ahead[i] = load_token(head, block * BLOCK + i, channel);
  FOR_EACH_TOKEN(i) {
    Token token = ahead[i % AHEAD];
    if (i + AHEAD < BLOCK) ahead[i % AHEAD] = load_token(head, block * BLOCK + i + AHEAD, channel);
    decay *= token.decay;
    decayed[i] = token.key;
    FOR_EACH_TOKEN(j) {
      if (j > i) continue;
      if (j < i) decayed[j] *= token.decay;
      partials[slot()][2 * j][lane()] = -dot(token.erase, decayed[j]);
      partials[slot()][2 * j + 1][lane()] = dot(token.query, decayed[j]);
    }
    sum_partials(i);
    if (stores) store4_queries(head, block, i, channel, token.query * decay);
    if (REVERSE == 0) rows[i] = -token.erase * decay;
    else if (stores) store4_writing(head, block, i, channel, -token.erase * decay);
  }
  if (wanted != place) return;

  if (stores) {
    store4_decays(head, block, channel, decay);
    FOR_EACH_TOKEN(i) {
      if (REVERSE != 0) rows[i] = decayed[i];
      else store4_writing(head, block, i, channel, decayed[i]);
    }
    substitute();
    FOR_EACH_TOKEN(i) store4_reading(head, block, i, channel, rows[i]);
  }
  for (uint j = 4 * lane(); j < BLOCK; j += 4 * TEAM) {
    FOR_EACH_TOKEN(i) {
      if (REVERSE != 0) rows[i] = vec4(score(j, i), score(j + 1, i), score(j + 2, i), score(j + 3, i));
      else rows[i] = vec4(equal(uvec4(i), j + uvec4(0, 1, 2, 3)));
      store4_scores(head, block, i, j, vec4(score(i, j), score(i, j + 1), score(i, j + 2), score(i, j + 3)));
    }
    substitute();
    FOR_EACH_TOKEN(i) store4_mixing(head, block, i, j, rows[i]);
  }
}

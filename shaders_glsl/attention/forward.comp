// Flash attention: out = softmax(scale q k^T + mask) v, in memory that is linear in the number of tokens.
//
// A workgroup owns TILE_M queries of one head, and the keys and values stream past it in key tiles (flash.glsl).
// Online softmax: each query keeps a running maximum m, a running sum l and accumulators O. For each key tile,
//
//   S = scale q k^T + mask      m' = max(m, max S)         rescale = exp(m - m')
//   P = exp(S - m')             l = rescale l + sum P      O = rescale O + P v
//
// and at the end out = O / l. `softmax` keeps m and log2 l, from which the backward pass recomputes P.
// A thread holds THREAD_M x THREAD_N of a tile's scores.
#define BACKWARD 0
#define FOLD_DELTAS 0
#include "attention/flash.glsl"

output float result[batches][heads][queries][V_DIM];
output float softmax[batches][heads][2][queries];

float running_max[THREAD_M], running_sum[THREAD_M];  // until the end, the sum covers this thread's columns only

void prologue(bool owns_keys) {
  FOR_EACH_ROW running_max[r] = LOWEST, running_sum[r] = 0;
}

// One step of the online softmax. The key tile lies at `at` in shared memory, with its values after it.
void process_tile(bool owns_keys, uint head, uint corner, uint first_key, uint line, uint at) {
  compute_scores(FIRST, at);  // S = q k^T
  mask_scores(false, head, corner, first_key);

  float rescale[THREAD_M];
  FOR_EACH_ROW {
    float new_max = running_max[r];
    FOR_EACH_COLUMN new_max = max(new_max, scores[FIRST][r][c]);
    new_max = row_max(new_max);
    rescale[r] = exp2((running_max[r] - new_max) * log2_scale());
    running_max[r] = new_max;
    running_sum[r] *= rescale[r];
  }
  rescale_accumulators(rescale);

  // The fma saves an instruction, where half precision hides its rounding and no mask makes the scores huge.
  const bool USE_FMA = COOPERATIVE_MATRIX != 0 && !has_mask;
  FOR_EACH_ROW FOR_EACH_COLUMN {
    float score = scores[FIRST][r][c], shift = max(running_max[r] * log2_scale(), LOWEST);
    float p = exp2(USE_FMA ? fma(score, log2_scale(), -shift) : (score - running_max[r]) * log2_scale());
    running_sum[r] += p;
    scores[FIRST][r][c] = p * dropout_factor(head, corner + thread_row(r), first_key + thread_column(c));
  }
  accumulate(0, FIRST, at + STAGE_TOKENS * PITCH);  // O += P v
}

#define FOR_EACH_SLICE [[unroll]] for (uint s = 0; s < SLICES; s++)
shared vec2 by_slice[SLICES][SLICES > 1 ? TILE_M : 1];  // each slice's running maximum and sum

// O /= l. Slices have seen different keys, so they are first rescaled to one maximum.
void normalise(uint head, uint corner) {
  FOR_EACH_ROW running_sum[r] = row_sum(running_sum[r]);
  if (SLICES > 1) {
    FOR_EACH_ROW if (thread_column(0) == 0) by_slice[slice_index()][thread_row(r)] = vec2(running_max[r], running_sum[r]);
    barrier();
  }
  float factors[THREAD_M];
  FOR_EACH_ROW {
    float maximum = running_max[r], sum = running_sum[r];
    if (SLICES > 1) {
      sum = 0;
      FOR_EACH_SLICE maximum = max(maximum, by_slice[s][thread_row(r)].x);
      FOR_EACH_SLICE
        sum += by_slice[s][thread_row(r)].y * exp2((by_slice[s][thread_row(r)].x - maximum) * log2_scale());
    }
    factors[r] = sum == 0 ? 0 : exp2((running_max[r] - maximum) * log2_scale()) / sum;
    uint query = corner + thread_row(r);
    if (slice_index() == 0 && thread_column(0) == 0 && query < queries) {
      store_softmax(batch, head, 0, query, maximum);
      store_softmax(batch, head, 1, query, sum == 0 ? 0 : log2(sum));
    }
  }
  rescale_accumulators(factors);
}

void store_results(uint head, uint corner) {
  const uint PER_ROW = PADDED_DIM / 4, COUNT = PART_ROWS * PER_ROW;  // in vec4s
  [[dont_unroll]] for (uint part = 0; part < PARTS; part++) {
    stage_results(0, part);
    UNROLLED for (uint done = 0; done < COUNT; done += THREADS) {
      uint row = (done + thread) / PER_ROW, channel = (done + thread) % PER_ROW * 4;
      uint query = corner + part * PART_ROWS + row;
      if ((COUNT % THREADS == 0 || row < PART_ROWS) && in_bounds(query, queries) && channel < V_DIM)
        store4_result(batch, head, query, channel, staged_result(row, channel));
    }
  }
}

void main() {
  if (batch_head() >= batches * heads) return;
  enter_sequence(batch_head() / heads);
  // The last queries start first, because a causal mask leaves them the most keys.
  uint head = batch_head() % heads, corner = (ceil_div(queries, TILE_M) - 1 - workgroup.y) * TILE_M;
  main_loop(false, head, corner);
  normalise(head, corner);
  store_results(head, corner);
}

// Flash attention: out = softmax(scale q k^T + mask) v, in memory that is linear in the number of tokens.
//
// A workgroup owns ROWS queries of one head and walks along the keys (tiles.glsl). For each row a thread keeps the top
// score so far, and the sum of exp(score - top) and of those weights times v. When the top rises, both sums shrink to
// match. `softmax` keeps each row's top and log2 of its sum, from which the backward pass makes the weights again.
#define BACKWARD 0
#define FOLD_DELTAS 0
#include "attention/tiles.glsl"

output float result[batches][heads][queries][V_DIM];
output float softmax[batches][heads][2][queries];

float top[OWN], total[OWN];  // `total` covers this thread's columns only, until the end

shared vec2 by_slice[SLICES][SLICES > 1 ? ROWS : 1];

void begin(bool owns_keys) {
  EACH_ROW top[r] = LOWEST, total[r] = 0;
}

void visit(bool owns_keys, uint head, uint corner, uint seen, uint line, uint at) {
  multiply(FIRST, at);
  mask_scores(false, head, corner, seen);
  float shrink[OWN];
  EACH_ROW {
    float highest = top[r];
    EACH_COLUMN highest = max(highest, scores[FIRST][r][c]);
    highest = row_max(highest);
    shrink[r] = exp2((top[r] - highest) * to_exponent);
    top[r] = highest;
    total[r] *= shrink[r];
  }
  scale_sums(shrink);
  EACH_ROW EACH_COLUMN {
    float score = scores[FIRST][r][c], shift = max(top[r] * to_exponent, LOWEST);
    // One instruction in place of two, where half precision hides its rounding and no mask makes the scores huge.
    float weight = exp2(COOPERATIVE_MATRIX != 0 && !has_mask ? fma(score, to_exponent, -shift) : (score - top[r]) * to_exponent);
    total[r] += weight;
    scores[FIRST][r][c] = weight * kept(head, corner + own_row(r), seen + seen_column(c));
  }
  accumulate(0, FIRST, at + LINES * PITCH);
}

#define EACH_SLICE [[unroll]] for (uint s = 0; s < SLICES; s++)

void main() {
  if (head_of_all() >= batches * heads) return;
  enter_sequence(head_of_all() / heads);
  uint head = head_of_all() % heads, corner = (ceil_div(queries, ROWS) - 1 - workgroup.y) * ROWS;
  walk(false, head, corner);

  EACH_ROW total[r] = row_sum(total[r]);
  if (SLICES > 1) {
    EACH_ROW if (seen_column(0) == 0) by_slice[slice][own_row(r)] = vec2(top[r], total[r]);
    barrier();
  }
  float shares[OWN];
  EACH_ROW {
    float highest = top[r], sum = total[r];
    if (SLICES > 1) {
      sum = 0;
      EACH_SLICE highest = max(highest, by_slice[s][own_row(r)].x);
      EACH_SLICE sum += by_slice[s][own_row(r)].y * exp2((by_slice[s][own_row(r)].x - highest) * to_exponent);
    }
    shares[r] = sum == 0 ? 0 : exp2((top[r] - highest) * to_exponent) / sum;
    uint query = corner + own_row(r);
    if (slice == 0 && seen_column(0) == 0 && query < queries) {
      store_softmax(batch, head, 0, query, highest);
      store_softmax(batch, head, 1, query, sum == 0 ? 0 : log2(sum));
    }
  }
  scale_sums(shares);
  [[dont_unroll]] for (uint part = 0; part < PARTS; part++) {
    lay_out(0, part);
    const uint ACROSS = WIDTH / 4;
    UNROLLED for (uint done = 0; done < PART_ROWS * ACROSS; done += THREADS) {
      uint row = (done + thread) / ACROSS, channel = (done + thread) % ACROSS * 4, query = corner + part * PART_ROWS + row;
      if ((PART_ROWS * ACROSS % THREADS == 0 || row < PART_ROWS) && is_real(query, queries) && channel < V_DIM)
        store4_result(batch, head, query, channel, laid_out(row, channel));
    }
  }
}

// CELLS elements of a scatter's result in shared memory, which threads combine sources into in any order.
//
// Float atomics would round in an order that varies, but integer sums are exact. So a first sweep over the sources
// finds each cell's largest, and a second adds in 64-bit fixed point, with 48 bits for that source. The other 16 hold
// the sign and the sum of up to 2^15 of them. Sums of integers, extremes and OVERWRITE need only the first sweep.
#include "indexing/words.glsl"

const uint INFINITE = 0x7F800000u;
shared uint cells[CELLS];  // the words so far, merged; with FIXED_POINT, the bits of the largest magnitude
shared uint whole[FIXED_POINT ? CELLS : 1], fraction[FIXED_POINT ? CELLS : 1];

uint exponent(uint cell) { return max(cells[cell] >> 23, 16); }
uvec2 negated(uvec2 n) { return uvec2(~n.x + uint(n.y == 0), -n.y); }

void add_fixed(uint cell, float value) {
  if (cells[cell] >= INFINITE) {  // all that matters then is which infinities there are
    if (!is_finite(value)) atomicOr(whole[cell], 1u << (floatBitsToUint(value) >> 31));
    return;
  }
  float scaled = abs(value) * uintBitsToFloat((269 - exponent(cell)) << 23);  // below 2^16
  uvec2 n = uvec2(scaled, fract(scaled) * 4294967296.0);
  if (value < 0) n = negated(n);
  bool carry = n.y != 0 && atomicAdd(fraction[cell], n.y) > ~n.y;
  atomicAdd(whole[cell], n.x + uint(carry));
}

float fixed_sum(uint cell) {
  uvec2 n = uvec2(whole[cell], fraction[cell]);
  if (cells[cell] >= INFINITE) return cells[cell] > INFINITE || n.x == 3 ? NAN : n.x == 1 ? INFINITY : -INFINITY;
  bool negative = int(n.x) < 0;
  if (negative) n = negated(n);
  precise float sum = (float(n.x) + float(n.y) / 4294967296.0) * uintBitsToFloat((exponent(cell) - 15) << 23);
  return negative ? -sum : sum;
}

void clear_cells() {
  for (uint cell = thread; cell < CELLS; cell += THREADS) {
    cells[cell] = 0;
    if (FIXED_POINT) whole[cell] = fraction[cell] = 0;
  }
  barrier();
}

// A thread reads four neighbouring elements at the end. Their cells lie far apart, which avoids bank conflicts.
uint cell_of(uint element) { return element % 4 * (CELLS / 4) + element / 4; }

void offer(uint element, uint word, bool second_sweep) {
  uint cell = cell_of(element);
  if (!IS_SUM) atomicMax(cells[cell], word);
  else if (!FIXED_POINT) atomicAdd(cells[cell], word);
  else if (second_sweep) add_fixed(cell, uintBitsToFloat(word));
  else atomicMax(cells[cell], word & 0x7FFFFFFFu);
}

// For each of four elements, one word for all that it was offered.
uvec4 words_in(uint element) {
  uvec4 words;
  [[unroll]] for (uint k = 0; k < 4; k++) {
    uint cell = cell_of(element) + k * (CELLS / 4);
    words[k] = FIXED_POINT ? floatBitsToUint(fixed_sum(cell)) : cells[cell];
  }
  return words;
}

// Stores four elements of y: the base, changed by a word each.
void finish(uint line, uint row, uvec4 words) {
  VALUE4 result = load4_base(line, row);
  [[unroll]] for (uint k = 0; k < 4; k++) {
    if (IS_SUM) result[k] += FIXED_POINT ? VALUE(uintBitsToFloat(words[k])) : VALUE(words[k]);
    else if (words[k] == 0) continue;
    else result[k] = OVERWRITE != 0 ? load_source(line, words[k] - 1) : combine(result[k], ranked(words[k]));
  }
  store4_y(line, row, result);
}

// y[line, row] = base[line, row] + the sum of every source[line, i] whose index is `row`: put.comp for rows of one
// element, with no sort. With OVERWRITE the last such source replaces the base instead. OPERATION may also ask for
// the maximum or the minimum.
//
// A workgroup keeps TILE_ROWS rows of TILE_LINES lines in shared memory, and its threads go through those lines'
// sources, a vec4 each at a time. Float atomics would round in an order that varies, but integer sums are exact. So a
// first sweep finds each row's largest source, and a second adds in 64-bit fixed point, with 48 bits for that source.
// The other 16 hold the sign and the sum of up to 2^15 of them.
layout(local_size_x = THREADS) in;

constant uint lines, count, rows, parts;
input reused VALUE source[lines][count];
input reused int indices[lines][count];
input reused VALUE base[lines][rows];
output VALUE y[lines][rows];

#include "fault.glsl"
#include "reduce/combine.glsl"

const uint CELLS = TILE_LINES * TILE_ROWS, INFINITE = 0x7F800000u;
const bool FIXED_POINT = IS_FLOAT != 0 && OVERWRITE == 0 && OPERATION == 0;
// The bits of the largest magnitude; or the last position + 1; or the sum of integers; or the best rank.
shared uint cells[CELLS];
shared uint whole[FIXED_POINT ? CELLS : 1], fraction[FIXED_POINT ? CELLS : 1];

uint exponent(uint cell) { return max(cells[cell] >> 23, 16); }
uvec2 negated(uvec2 n) { return uvec2(~n.x + uint(n.y == 0), -n.y); }

// Numbers in the order in which values win a maximum or a minimum, with NaN on top, and the way back.
const uint FLIP = OPERATION == 2 ? ~0u : 0, SIGN = 1u << 31;
uint rank(int x) { return x ^ SIGN ^ FLIP; }
uint rank(float x) { return is_nan(x) ? ~0u : floatBitsToUint(x) ^ (floatBitsToInt(x) >> 31 | SIGN) ^ FLIP; }
VALUE ranked(uint r) {
  r ^= FLIP;
  return IS_FLOAT != 0 ? VALUE(uintBitsToFloat(r >= SIGN ? r ^ SIGN : ~r)) : VALUE(int(r ^ SIGN));
}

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

void sweep(uint first_line, uint first_row, bool second) {
  uint vectors = ceil_div(count, 4);
  for (uint n = thread; n < min(TILE_LINES, lines - first_line) * vectors; n += THREADS) {
    uint line = TILE_LINES > 1 ? n / vectors : 0, i = 4 * (n - line * vectors);
    uvec4 row = uvec4(load4_indices(first_line + line, i)) - first_row;
    VALUE4 value = OVERWRITE != 0 ? VALUE4(0) : load4_source(first_line + line, i);
    [[unroll]] for (uint k = 0; k < 4; k++) {
      if (i + k >= count) continue;
      if (CHECK != 0 && !second) check_index(int(row[k] + first_row), rows);
      if (row[k] >= TILE_ROWS) continue;
      uint cell = line * TILE_ROWS + row[k];
      if (OVERWRITE != 0) atomicMax(cells[cell], i + k + 1);
      else if (OPERATION != 0) atomicMax(cells[cell], rank(value[k]));
      else if (!FIXED_POINT) atomicAdd(cells[cell], uint(value[k]));
      else if (second) add_fixed(cell, float(value[k]));
      else atomicMax(cells[cell], floatBitsToUint(float(value[k])) & 0x7FFFFFFFu);
    }
  }
  barrier();
}

void main() {
  uint first_line = workgroup.x / parts * TILE_LINES, first_row = workgroup.x % parts * TILE_ROWS;
  for (uint cell = thread; cell < CELLS; cell += THREADS) {
    cells[cell] = 0;
    if (FIXED_POINT) whole[cell] = fraction[cell] = 0;
  }
  barrier();
  sweep(first_line, first_row, false);
  if (FIXED_POINT) sweep(first_line, first_row, true);
  for (uint cell = 4 * thread; cell < CELLS; cell += 4 * THREADS) {
    uint line = first_line + cell / TILE_ROWS, row = first_row + cell % TILE_ROWS;
    if (line >= lines || row >= rows) continue;
    VALUE4 result = load4_base(line, row);
    [[unroll]] for (uint k = 0; k < 4; k++) {
      if (OPERATION != 0) result[k] = cells[cell + k] > 0 ? combine(result[k], ranked(cells[cell + k])) : result[k];
      else if (OVERWRITE == 0) result[k] += FIXED_POINT ? VALUE(fixed_sum(cell + k)) : VALUE(cells[cell + k]);
      else if (cells[cell + k] > 0) result[k] = load_source(line, cells[cell + k] - 1);
    }
    store4_y(line, row, result);
  }
}

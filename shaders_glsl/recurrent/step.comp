// One time step of an RNN, LSTM or GRU, forward or backward: the GEMM of cell.glsl, with the cell as its epilogue.
//
// The work is done in matmul/gemm.glsl. A thread that finishes four sums has one unit's gates, or four units.
#define PACKED_FETCH
#include "matmul/gemm.glsl"
#include "recurrent/cell.glsl"

input reused float weights[K][N];
inout float carried[slots][samples][K];

vec4 fetch_a(uint batch, uint m, uint k) { return load4_carried(slot_before(first_step), m, k); }
vec4 fetch_b(uint batch, uint k, uint n) { return load4_weights(k, n); }
#if COOPERATIVE_MATRIX
uvec4 fetch8_a(uint batch, uint m, uint k) { return load8_carried(slot_before(first_step), m, k); }
uvec4 fetch8_b(uint batch, uint k, uint n) { return load8_weights(k, n); }
#endif

#if CARRIED_PER_UNIT == 4
void carry(uint step, uint m, uint unit, vec4 value) { store4_carried(slot_after(step), m, 4 * unit, value); }
#else
void carry(uint step, uint m, uint unit, float value) { store_carried(slot_after(step), m, unit, value); }
#endif

void emit(uint batch, uint split, uint m, uint n, vec4 sums) {
  const uint COUNT = 4 / SUMS_PER_UNIT;
  Inputs inputs[COUNT];
  float states[COUNT];
  OVER_REGISTERS for (uint e = 0; e < COUNT; e++) {
    uint unit = min(n / SUMS_PER_UNIT + e, units - 1);
    inputs[e] = load_inputs(first_step, m, unit), states[e] = state_before(first_step, m, unit);
  }
#if SUMS_PER_UNIT == 4
  run_cell(first_step, m, n / 4, inputs[0], sums, states[0]);
#else
  OVER_REGISTERS for (uint e = 0; e < 4; e++)
    if (n + e < units) run_cell(first_step, m, n + e, inputs[e], sums[e], states[e]);
#endif
}

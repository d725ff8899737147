// One time step of an RNN or LSTM, forward or backward: the product of cell.glsl, with the cell as its epilogue.
//
// The work is done in matmul/gemm.glsl. A thread that finishes four sums has one LSTM unit's gates, or four units.
#define PACKED_FETCH
#include "matmul/gemm.glsl"
#include "recurrent/cell.glsl"

input reused float weights[K][N];
inout float carried[slots][samples][K];

vec4 fetch_a(uint batch, uint row, uint k) { return load4_carried(slot_before(varying_step), row, k); }
vec4 fetch_b(uint batch, uint k, uint column) { return load4_weights(k, column); }
#if COOPERATIVE_MATRIX
uvec4 fetch8_a(uint batch, uint row, uint k) { return load8_carried(slot_before(varying_step), row, k); }
uvec4 fetch8_b(uint batch, uint k, uint column) { return load8_weights(k, column); }
#endif

#if CARRIED_A_UNIT == 4
void carry(uint step, uint row, uint unit, vec4 value) { store4_carried(slot_after(step), row, 4 * unit, value); }
#else
void carry(uint step, uint row, uint unit, float value) { store_carried(slot_after(step), row, unit, value); }
#endif

void emit(uint batch, uint split, uint row, uint column, vec4 sums) {
  const uint COUNT = 4 / SUMS_A_UNIT;
  Inputs inputs[COUNT];
  float states[COUNT];
  UNROLLED for (uint e = 0; e < COUNT; e++) {
    uint unit = min(column / SUMS_A_UNIT + e, units - 1);
    inputs[e] = gather(varying_step, row, unit), states[e] = state_before(varying_step, row, unit);
  }
#if SUMS_A_UNIT == 4
  advance(varying_step, row, column / 4, inputs[0], sums, states[0]);
#else
  UNROLLED for (uint e = 0; e < 4; e++)
    if (column + e < units) advance(varying_step, row, column + e, inputs[e], sums[e], states[e]);
#endif
}

// One time step of an RNN or LSTM, forward or backward: the product of cell.glsl, with the cell as its epilogue.
//
// The work is done in matmul/core.glsl. A thread that finishes four sums has one LSTM unit's gates, or four units.
#define PACKED_FETCH
#include "matmul/core.glsl"
#include "recurrent/cell.glsl"

input reused float weights[depth][columns];
inout float carried[slots][samples][depth];

vec4 fetch_a(uint batch, uint row, uint k) { return load4_carried(slot_before(varying_step), row, k); }
vec4 fetch_b(uint batch, uint k, uint column) { return load4_weights(k, column); }
#if MATRIX_UNITS
uvec4 fetch8_a(uint batch, uint row, uint k) { return load8_carried(slot_before(varying_step), row, k); }
uvec4 fetch8_b(uint batch, uint k, uint column) { return load8_weights(k, column); }
#endif

void carry(uint step, uint row, uint column, float value) { store_carried(slot_after(step), row, column, value); }

void emit(uint batch, uint split, uint row, uint column, vec4 sums) {
#if SUMS_A_UNIT == 4
  advance(varying_step, row, column / 4, gather(varying_step, row, column / 4), sums);
#else
  Inputs inputs[4];
  UNROLLED for (uint e = 0; e < 4; e++) inputs[e] = gather(varying_step, row, min(column + e, units - 1));
  UNROLLED for (uint e = 0; e < 4; e++)
    if (column + e < units) advance(varying_step, row, column + e, inputs[e], sums[e]);
#endif
}

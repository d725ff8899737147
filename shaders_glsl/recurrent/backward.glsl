// One unit of one step against the order of forward.glsl, where dh = dy + dz W_hh and dz is that of the step before:
//
//   LSTM   dc += dh o (1 - tanh(c)^2)      dz = (dc g, dc c_old, dc i, dh tanh(c)) times each gate's slope      dc *= f
//   GRU    dh += dc    dn = dh (1 - u) (1 - n^2)    dz = (dn z.w r', dh (h_old - n) u', dn, dn r)            dc = dh u
//   RNN    dz = dh times the activation's slope
input reused float saved_gates[times][samples][units * GATES];
input reused float saved_cells[slots][samples][units];
input float dy[times][samples][units];
input reused float final_dh[samples][units];
inout float dc[samples][units];

float state_before(uint step, uint row, uint unit) { return load_dc(row, unit); }

float incoming(uint step, uint row, uint unit) {
  float dy = load_dy(time_of(step), row, unit);
  return has_final_dh && step == 0 ? dy + load_final_dh(row, unit) : dy;
}

#if GATES == 4
struct Inputs { vec4 gates; float c, c_old, dh; };

Inputs load_inputs(uint step, uint row, uint unit) {
  return Inputs(load4_saved_gates(time_of(step), row, 4 * unit), load_saved_cells(slot_before(step), row, unit),
                load_saved_cells(slot_after(step), row, unit), incoming(step, row, unit));
}

void run_cell(uint step, uint row, uint unit, Inputs own, float sum, inout float dc) {
#if GRU
  float r = own.gates.x, u = own.gates.y, n = own.gates.z, dh = own.dh + sum + dc, dn = dh * (1 - u) * (1 - n * n);
  carry(step, row, unit, vec4(dn * own.gates.w * r * (1 - r), dh * (own.c_old - n) * u * (1 - u), dn, dn * r));
  dc = dh * u;
#else
  float i = own.gates.x, f = own.gates.y, g = own.gates.z, o = own.gates.w, squashed = op_tanh(own.c);
  float dh = own.dh + sum;
  dc += dh * o * (1 - squashed * squashed);
  vec4 slopes = vec4(i * (1 - i), f * (1 - f), 1 - g * g, o * (1 - o));
  carry(step, row, unit, vec4(dc * g, dc * own.c_old, dc * i, dh * squashed) * slopes);
  dc *= f;
#endif
  store_dc(row, unit, dc);
}
#else
struct Inputs { float h, dh; };

Inputs load_inputs(uint step, uint row, uint unit) {
  return Inputs(load_saved_gates(time_of(step), row, unit), incoming(step, row, unit));
}

void run_cell(uint step, uint row, uint unit, Inputs own, float sum, inout float unused) {
  carry(step, row, unit, RELU != 0 ? op_relu_grad(own.dh + sum, own.h) : op_tanh_grad(own.dh + sum, own.h));
}
#endif

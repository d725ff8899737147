// One unit of one step, where z = x W_ih^T + biases + h W_hh^T:
//
//   LSTM   i, f, o = sigmoid(z)    g = tanh(z)    c = f c + i g    h = o tanh(c)
//   GRU    r, u = sigmoid(z.xy)    n = tanh(z.z + r z.w)    h = n + u (h - n)        `cells` holds h in float32
//   RNN    h = tanh(z), or with RELU, max(z, 0)
//
// `gates` comes in holding the input's part of z for all times, and leaves holding what backward needs.
inout float gates[times][samples][units * GATES];
inout float cells[slots][samples][units];
inout float y[times][samples][units];

#define Inputs Sums

float state_before(uint step, uint row, uint unit) { return load_cells(slot_before(step), row, unit); }

#if GATES == 4
vec4 load_inputs(uint step, uint row, uint unit) { return load4_gates(time_of(step), row, 4 * unit); }

void run_cell(uint step, uint row, uint unit, vec4 z, vec4 sums, inout float c) {
  z += sums;
#if GRU
  float r = op_sigmoid(z.x), u = op_sigmoid(z.y), n = op_tanh(z.z + r * z.w);
  c = n + u * (c - n);
  float h = c;
  vec4 saved = vec4(r, u, n, z.w);
#else
  float i = op_sigmoid(z.x), f = op_sigmoid(z.y), g = op_tanh(z.z), o = op_sigmoid(z.w);
  c = f * c + i * g;
  float h = o * op_tanh(c);
  vec4 saved = vec4(i, f, g, o);
#endif
  carry(step, row, unit, h);
  store_y(time_of(step), row, unit, h);
  store_cells(slot_after(step), row, unit, c);
  store4_gates(time_of(step), row, 4 * unit, saved);
}
#else
float load_inputs(uint step, uint row, uint unit) { return load_gates(time_of(step), row, unit); }

void run_cell(uint step, uint row, uint unit, float z, float sum, inout float unused) {
  float h = RELU != 0 ? op_relu(z + sum) : op_tanh(z + sum);
  carry(step, row, unit, h);
  store_y(time_of(step), row, unit, h);
  store_gates(time_of(step), row, unit, h);
}
#endif

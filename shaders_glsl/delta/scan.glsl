// The operands that every scan shares. The columns of a state never meet, so the value heads that share a key head
// are just more columns: `values` counts them all. `steps` is the number of tokens with padding.
//
//             forwards                           with REVERSE, from the last token to the first
//   source    v, to be multiplied by gate = w    the output's gradient
//   state     S                                  dS
//   written   r, what each token wrote           dr
//   borders   S where each chunk begins          dS where each chunk ends
constant uint values, steps, chunk, chunks;
input reused float source[heads][tokens][values];
input reused float gate[heads][tokens][values];
input float first_state[heads][keys][values];
output float last_state[heads][keys][values];
output float o[heads][tokens][values];
output float written[heads][steps][values];
output float borders[heads][chunks][keys][values];

uint scan_head() { return workgroup.y; }

// Where the run of `count` tokens begins that comes after `done` others.
uint run_start(uint done, uint count) { return REVERSE != 0 ? steps - count - done : done; }

bool at_border(uint done) { return has_borders && done % chunk == 0; }

// Each of these takes four neighbouring columns, which may lie past any end.
vec4 fetch_source(uint t, uint column) {
  if (t >= tokens || column >= values) return vec4(0);
  return load4_source(scan_head(), t, column) * (has_gate ? load4_gate(scan_head(), t, column) : vec4(1));
}

vec4 fetch_state(uint channel, uint column) {
  return channel < keys && column < values ? load4_first_state(scan_head(), channel, column) : vec4(0);
}

// To the last state if all steps are done, and otherwise to a border.
void emit_state(uint done, uint channel, uint column, vec4 row) {
  if (channel >= keys || column >= values) return;
  if (done == steps) store4_last_state(scan_head(), channel, column, row);
  else store4_borders(scan_head(), run_start(done, chunk) / chunk, channel, column, row);
}

void emit_written(uint t, uint column, vec4 row) {
  if (column < values) store4_written(scan_head(), t, column, row);
}

void emit_output(uint t, uint column, vec4 row) {
  if (t < tokens && column < values) store4_o(scan_head(), t, column, row);
}

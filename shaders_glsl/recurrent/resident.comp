// Many time steps of an RNN or LSTM in one dispatch, with the recurrent weights held in registers throughout.
//
// Samples never meet, so a workgroup takes ROWS of them through time. It holds 4 * QUADS columns of the weights: each
// thread keeps four columns of one of the SLICES of the depth, and the slices' sums meet in shared memory.
//
// If the columns need several workgroups (WAITS), each needs what the others carried over from the step before. They
// trade it through the two halves of `exchange` in turn. A word's last bit flips each time that it is reused, and a
// thread reads its words again until that bit says that they are new. Every word is its own signal, so no fence is
// needed. Vulkan does not promise that workgroups run side by side: the host asks for this only of devices where they
// do, and a wait that lasts too long ends in an error, not a hang.
layout(local_size_x = THREADS) in;

#include "recurrent/cell.glsl"

constant uint depth, columns, steps, exchanged;
constant int stall_site;
input reused float weights[depth][columns];
inout float carried[slots][samples][depth];
inout coherent int exchange[2][samples][exchanged];  // the bits of floats; it starts as zeros
inout raw int fault[4];

const uint SLICES = THREADS / QUADS, PITCH = SLICES * DEEP;  // a thread's slice is DEEP groups of four
const uint LOADS = (ROWS * PITCH + THREADS - 1) / THREADS, CELLS = 4 * QUADS / SUMS_A_UNIT;
shared vec4 rows[ROWS * PITCH], partial[ROWS * THREADS];

#define first_row (workgroup.y * ROWS)
uint patience = 1 << 20;

uint half_of(uint step) { return (step - varying_step) % 2; }
int signal_of(uint step) { return int(1 - (step - varying_step) / 2 % 2); }

void carry(uint step, uint row, uint unit, Carried value) {
#if CARRIED_A_UNIT == 4
  if (WAITS != 0) store4_exchange(half_of(step), row, 4 * unit, floatBitsToInt(value) & ~1 | signal_of(step));
  else rows[(row - first_row) * PITCH + unit] = value;
  store4_carried(slot_after(step), row, 4 * unit, value);
#else
  if (WAITS != 0) store_exchange(half_of(step), row, unit, floatBitsToInt(value) & ~1 | signal_of(step));
  else rows[(row - first_row) * PITCH + unit / 4][unit % 4] = value;
  store_carried(slot_after(step), row, unit, value);
#endif
}

// A thread's l-th load is four neighbours in one of the workgroup's rows.
uvec2 place(uint l) { return uvec2((thread + l * THREADS) / PITCH, (thread + l * THREADS) % PITCH * 4); }
bool exists(uvec2 at) { return all(lessThan(uvec3(at.x, first_row + at.x, at.y), uvec3(ROWS, samples, depth))); }

// Brings what the workgroups carried out of a step into shared memory.
void receive(uint step) {
  ivec4 words[LOADS];
  bool waiting;
  [[dont_unroll]] do {
    [[unroll]] for (uint l = 0; l < LOADS; l++)
      words[l] = exists(place(l)) ? load4_exchange(half_of(step), first_row + place(l).x, place(l).y) : ivec4(0);
    int stale = 0;
    [[unroll]] for (uint l = 0; l < LOADS; l++) {
      ivec4 differs = mix(ivec4(0), words[l] ^ signal_of(step), depth % 4 == 0 ? bvec4(true) : inside(place(l).y, depth));
      stale |= mix(0, differs.x | differs.y | differs.z | differs.w, exists(place(l)));
    }
    waiting = (stale & 1) != 0;
  } while (waiting && patience > 0 && --patience > 0);
  if (waiting) atomicCompSwap(data_fault[0], 0, stall_site);
  [[unroll]] for (uint l = 0; l < LOADS; l++)
    if (place(l).x < ROWS) rows[thread + l * THREADS] = intBitsToFloat(words[l] & ~1);
}

void main() {
  uint slice = thread / QUADS, column = 4 * (workgroup.x * QUADS + thread % QUADS);
  mat4 held[DEEP];
  [[unroll]] for (uint d = 0; d < DEEP; d++)
    [[unroll]] for (uint e = 0; e < 4; e++) {
      uint k = 4 * (d * SLICES + slice) + e;
      held[d][e] = mix(vec4(0), load4_weights(min(k, depth - 1), column < columns ? column : 0), bvec4(depth == 4 * PITCH || k < depth));
    }
  [[unroll]] for (uint l = 0; l < LOADS; l++) {
    uvec2 at = place(l);
    if (at.x < ROWS) rows[thread + l * THREADS] = exists(at) ? load4_carried(slot_before(varying_step), first_row + at.x, at.y) : vec4(0);
  }

  // The first ROWS * CELLS threads also run one cell each, the same one at every step.
  uint row = first_row + thread / CELLS, unit = workgroup.x * CELLS + thread % CELLS;
  bool has_cell = thread < ROWS * CELLS && row < samples && unit < units;
  float state = has_cell ? state_before(varying_step, row, unit) : 0;

  [[dont_unroll]] for (uint step = varying_step; step < varying_step + steps; step++) {
    if (WAITS != 0 && step != varying_step) receive(step - 1);
    Inputs own;
    if (has_cell) own = gather(step, row, unit);  // these loads overlap the product
    barrier();
    vec4 sums[ROWS];
    [[unroll]] for (uint r = 0; r < ROWS; r++) sums[r] = vec4(0);
    [[unroll]] for (uint d = 0; d < DEEP; d++)
      [[unroll]] for (uint r = 0; r < ROWS; r++) {
        vec4 values = rows[r * PITCH + d * SLICES + slice];
        [[unroll]] for (uint e = 0; e < 4; e++) sums[r] = fma(vec4(values[e]), held[d][e], sums[r]);
      }
    [[unroll]] for (uint r = 0; r < ROWS; r++) partial[(slice * ROWS + r) * QUADS + thread % QUADS] = sums[r];
    barrier();
    if (has_cell) {
      Sums totals[2] = {Sums(0), Sums(0)};  // two chains of additions take half as long
      UNROLLED for (uint s = 0; s < SLICES; s++)
#if SUMS_A_UNIT == 4
        totals[s % 2] += partial[s * ROWS * QUADS + thread];
#else
        totals[s % 2] += partial[s * ROWS * QUADS + thread / 4][thread % 4];
#endif
      advance(step, row, unit, own, totals[0] + totals[1], state);
    }
    if (WAITS != 0) barrier();  // or the other threads would crowd the cells out with reads that are bound to fail
  }
}

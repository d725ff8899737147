// Many time steps of an RNN or LSTM in one dispatch, with the recurrent weights held in registers throughout.
//
// Samples never meet, so a workgroup takes ROWS of them through time. It holds 4 * QUADS columns of the weights: each
// thread keeps four columns of one of the SLICES of the depth, and the slices' sums meet in shared memory.
//
// If the columns need several workgroups, each needs what the others carried over from the step before. The buffer
// starts out filled with UNWRITTEN, and a thread reads its words again until they are something else. Every word is
// its own signal, so no fence is needed. Vulkan does not promise that workgroups run side by side: the host asks for
// this only of devices where they do, and a wait that lasts too long ends in an error, not a hang.
#extension GL_KHR_memory_scope_semantics : require
layout(local_size_x = THREADS) in;

#include "recurrent/cell.glsl"

constant uint depth, columns, steps;
constant int stall_site;
input float weights[depth][columns];
inout raw coherent int carried[slots][samples][depth];  // the bits of floats
inout raw int fault[4];

const int UNWRITTEN = -1;  // a NaN, which `carry` never writes
const uint SLICES = THREADS / QUADS, PITCH = SLICES * DEEP;  // a thread's slice is DEEP groups of four
const uint WORDS = (4 * ROWS * PITCH + THREADS - 1) / THREADS, CELLS = 4 * QUADS / SUMS_A_UNIT;
shared vec4 tile[ROWS * max(PITCH, THREADS)];  // first the carried rows, then the slices' sums

#define RELAXED gl_ScopeDevice, 0, 0
uint patience = 1 << 20;

void carry(uint step, uint row, uint column, float value) {
  atomicStore(data_carried[address_carried(slot_after(step), row, column)], floatBitsToInt(is_nan(value) ? NAN : value), RELAXED);
}

// Brings this workgroup's rows of carried[before] into shared memory.
void receive(uint step, uint first_row) {
  int words[WORDS];
  [[unroll]] for (uint w = 0; w < WORDS; w++) {
    uint n = thread + w * THREADS, row = n / (4 * PITCH);
    words[w] = row < ROWS && first_row + row < samples && n % (4 * PITCH) < depth ? UNWRITTEN : 0;
  }
  bool waiting;
  [[dont_unroll]] do {
    [[unroll]] for (uint w = 0; w < WORDS; w++) {
      uint n = thread + w * THREADS, address = address_carried(slot_before(step), first_row + n / (4 * PITCH), n % (4 * PITCH));
      if (words[w] == UNWRITTEN) words[w] = atomicLoad(data_carried[address], RELAXED);
    }
    waiting = false;
    if (WAITS != 0 && step != varying_step)
      [[unroll]] for (uint w = 0; w < WORDS; w++) waiting = waiting || words[w] == UNWRITTEN;
    patience -= uint(waiting && patience > 0);
  } while (waiting && patience > 0);
  if (waiting) atomicCompSwap(data_fault[0], 0, stall_site);
  [[unroll]] for (uint w = 0; w < WORDS; w++) {
    uint n = thread + w * THREADS;
    if (n < 4 * ROWS * PITCH) tile[n / 4][n % 4] = intBitsToFloat(words[w]);
  }
}

void main() {
  uint first_row = workgroup.y * ROWS, slice = thread / QUADS, column = 4 * (workgroup.x * QUADS + thread % QUADS);
  mat4 held[DEEP];
  [[unroll]] for (uint d = 0; d < DEEP; d++)
    [[unroll]] for (uint e = 0; e < 4; e++) {
      uint k = 4 * (d * SLICES + slice) + e;
      held[d][e] = k < depth && column < columns ? load4_weights(k, column) : vec4(0);
    }

  // The first ROWS * CELLS threads also run one cell each, the same one at every step.
  uint row = first_row + thread / CELLS, unit = workgroup.x * CELLS + thread % CELLS;
  bool has_cell = thread < ROWS * CELLS && row < samples && unit < units;

  [[dont_unroll]] for (uint step = varying_step; step < varying_step + steps; step++) {
    Inputs own;
    if (has_cell) own = gather(step, row, unit);  // these loads overlap the wait
    receive(step, first_row);
    barrier();
    vec4 sums[ROWS];
    [[unroll]] for (uint r = 0; r < ROWS; r++) sums[r] = vec4(0);
    [[unroll]] for (uint d = 0; d < DEEP; d++)
      [[unroll]] for (uint r = 0; r < ROWS; r++) {
        vec4 values = tile[r * PITCH + d * SLICES + slice];
        [[unroll]] for (uint e = 0; e < 4; e++) sums[r] = fma(vec4(values[e]), held[d][e], sums[r]);
      }
    barrier();
    [[unroll]] for (uint r = 0; r < ROWS; r++) tile[(slice * ROWS + r) * QUADS + thread % QUADS] = sums[r];
    barrier();
    if (has_cell) {
      Sums total = Sums(0);
      UNROLLED for (uint s = 0; s < SLICES; s++)
#if SUMS_A_UNIT == 4
        total += tile[s * ROWS * QUADS + thread];
#else
        total += tile[s * ROWS * QUADS + thread / 4][thread % 4];
#endif
      advance(step, row, unit, own, total);
    }
    if (WAITS == 0) memoryBarrierBuffer();
    barrier();
  }
}

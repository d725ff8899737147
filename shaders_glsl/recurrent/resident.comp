// A persistent RNN, LSTM or GRU: many time steps in one dispatch, with the recurrent weights held in registers throughout.
//
// Each step is a GEMM of carried[samples, K] by weights[K, N]. Samples never meet, so a workgroup takes TILE_M of them
// through time, with TILE_N columns of the weights. Sliced-K: each thread keeps four columns of one of the SLICES of K,
// and the slices' sums meet in shared memory.
//
// If the columns need several workgroups (WAITS), each needs what the others carried over from the step before. They
// trade it through the two halves of `exchange` in turn. A word's last bit flips each time that it is reused, and a
// thread reads its words again until that bit says that they are new. Every word is its own signal, so no fence is
// needed. Vulkan does not promise that workgroups run side by side: the host asks for this only of devices where they
// do, and a wait that lasts too long ends in an error, not a hang.
layout(local_size_x = THREADS) in;

#include "recurrent/cell.glsl"

constant uint K, N, steps, exchanged;
constant int stall_site;
input reused float weights[K][N];
inout float carried[slots][samples][K];
inout coherent int exchange[2][samples][exchanged];  // the bits of floats; it starts as zeros
inout raw int fault[4];

const uint THREADS_N = TILE_N / 4, PITCH = TILE_K / 4, VECTORS_K = PITCH / SLICES;  // in vec4s; TILE_K is K, padded
const uint LOADS = (TILE_M * PITCH + THREADS - 1) / THREADS, CELLS = TILE_N / SUMS_PER_UNIT;
shared vec4 rows[TILE_M * PITCH], partial[TILE_M * THREADS];

uint first_row() { return workgroup.y * TILE_M; }
uint spins_left = 1 << 20;

uint half_of(uint step) { return (step - first_step) % 2; }
int signal_of(uint step) { return int(1 - (step - first_step) / 2 % 2); }

void carry(uint step, uint row, uint unit, Carried value) {
#if CARRIED_PER_UNIT == 4
  if (WAITS != 0) store4_exchange(half_of(step), row, 4 * unit, floatBitsToInt(value) & ~1 | signal_of(step));
  else rows[(row - first_row()) * PITCH + unit] = value;
  store4_carried(slot_after(step), row, 4 * unit, value);
#else
  if (WAITS != 0) store_exchange(half_of(step), row, unit, floatBitsToInt(value) & ~1 | signal_of(step));
  else rows[(row - first_row()) * PITCH + unit / 4][unit % 4] = value;
  store_carried(slot_after(step), row, unit, value);
#endif
}

// The thread mapping: the row of the tile, and the k, of a thread's l-th vec4.
uvec2 position(uint l) { return uvec2((thread + l * THREADS) / PITCH, (thread + l * THREADS) % PITCH * 4); }
bool in_bounds(uvec2 at) { return all(lessThan(uvec3(at.x, first_row() + at.x, at.y), uvec3(TILE_M, samples, K))); }

// Brings what the workgroups carried out of a step into shared memory.
void receive(uint step) {
  ivec4 words[LOADS];
  bool waiting;
  [[dont_unroll]] do {
    [[unroll]] for (uint l = 0; l < LOADS; l++) {
      uvec2 at = position(l);
      words[l] = in_bounds(at) ? load4_exchange(half_of(step), first_row() + at.x, at.y) : ivec4(0);
    }
    int stale = 0;
    [[unroll]] for (uint l = 0; l < LOADS; l++) {
      ivec4 differs = mix(ivec4(0), words[l] ^ signal_of(step), K % 4 == 0 ? bvec4(true) : inside(position(l).y, K));
      stale |= mix(0, differs.x | differs.y | differs.z | differs.w, in_bounds(position(l)));
    }
    waiting = (stale & 1) != 0;
  } while (waiting && spins_left > 0 && --spins_left > 0);
  if (waiting) atomicCompSwap(data_fault[0], 0, stall_site);
  [[unroll]] for (uint l = 0; l < LOADS; l++)
    if (position(l).x < TILE_M) rows[thread + l * THREADS] = intBitsToFloat(words[l] & ~1);
}

void main() {
  uint slice = thread / THREADS_N, n = 4 * (workgroup.x * THREADS_N + thread % THREADS_N);
  mat4 weight_tile[VECTORS_K];
  [[unroll]] for (uint d = 0; d < VECTORS_K; d++)
    [[unroll]] for (uint e = 0; e < 4; e++) {
      uint k = 4 * (d * SLICES + slice) + e;
      weight_tile[d][e] = mix(vec4(0), load4_weights(min(k, K - 1), n < N ? n : 0), bvec4(K == TILE_K || k < K));
    }
  [[unroll]] for (uint l = 0; l < LOADS; l++) {
    uvec2 at = position(l);
    if (at.x < TILE_M) rows[thread + l * THREADS] =
      in_bounds(at) ? load4_carried(slot_before(first_step), first_row() + at.x, at.y) : vec4(0);
  }

  // The first TILE_M * CELLS threads also run one cell each, the same one at every step.
  uint row = first_row() + thread / CELLS, unit = workgroup.x * CELLS + thread % CELLS;
  bool has_cell = thread < TILE_M * CELLS && row < samples && unit < units;
  float state = has_cell ? state_before(first_step, row, unit) : 0;

  [[dont_unroll]] for (uint step = first_step; step < first_step + steps; step++) {
    if (WAITS != 0 && step != first_step) receive(step - 1);
    Inputs own;
    if (has_cell) own = load_inputs(step, row, unit);  // these loads overlap the GEMM
    barrier();
    vec4 sums[TILE_M];
    [[unroll]] for (uint r = 0; r < TILE_M; r++) sums[r] = vec4(0);
    [[unroll]] for (uint d = 0; d < VECTORS_K; d++)
      [[unroll]] for (uint r = 0; r < TILE_M; r++) {
        vec4 values = rows[r * PITCH + d * SLICES + slice];
        [[unroll]] for (uint e = 0; e < 4; e++) sums[r] = fma(vec4(values[e]), weight_tile[d][e], sums[r]);
      }
    [[unroll]] for (uint r = 0; r < TILE_M; r++)
      partial[(slice * TILE_M + r) * THREADS_N + thread % THREADS_N] = sums[r];
    barrier();
    if (has_cell) {
      Sums totals[2] = {Sums(0), Sums(0)};  // two chains of additions take half as long
      UNROLLED for (uint s = 0; s < SLICES; s++)
#if SUMS_PER_UNIT == 4
        totals[s % 2] += partial[s * TILE_M * THREADS_N + thread];
#else
        totals[s % 2] += partial[s * TILE_M * THREADS_N + thread / 4][thread % 4];
#endif
      run_cell(step, row, unit, own, totals[0] + totals[1], state);
    }
    if (WAITS != 0) barrier();  // or the other threads would crowd the cells out with reads that are bound to fail
  }
}

// The chunked scan of blocks.glsl on cooperative matrices of BLOCK x BLOCK, with the state in float32 sums.
//
// Each subgroup owns BLOCK columns of one head's state, and all products are transposed, so that whatever a subgroup
// has summed (S^T, R^T) is the left operand of its next product. The subgroups of a workgroup share the right
// operands: while they work on one block in shared memory, the next is on its way into registers.
#if CONVERTS
#extension GL_NV_cooperative_matrix2 : require
#endif
#include "matrix_types.glsl"
layout(local_size_x = THREADS) in;

#include "delta/blocks.glsl"

// Shared memory holds packs of eight halves. One spare pack a line spreads the lines over the banks.
const uint SUBGROUPS = THREADS / SUBGROUP_SIZE, TILE = BLOCK / 8;
const uint KEY_PACKS = KEY_TILES * TILE, KEY_PITCH = KEY_PACKS + 1;
const uint VALUE_PACKS = SUBGROUPS * TILE, VALUE_PITCH = VALUE_PACKS + 1, SMALL_PITCH = TILE + 1;
const uint READING = 0, WRITING = BLOCK * KEY_PITCH, QUERIES = 2 * WRITING, SOURCE = 3 * WRITING;
const uint MIXING = SOURCE + BLOCK * VALUE_PITCH, SCORES = MIXING + BLOCK * SMALL_PITCH;
const uint DECAYS = SCORES + BLOCK * SMALL_PITCH, STAGE = DECAYS + 2 * KEY_PACKS;
shared uvec4 staged[STAGES * STAGE];

// Which lane holds which element of a cooperative matrix is the driver's secret, so sums come and go through a tray.
const uint TRAY_PITCH = BLOCK / 4 + 1, TRAY = BLOCK * TRAY_PITCH;
shared uvec4 trays[SUBGROUPS * TRAY];
#define tray (gl_SubgroupID * TRAY)
#define own_column ((workgroup.x * SUBGROUPS + gl_SubgroupID) * BLOCK)

// Shares out `lines` x `across` places among `count` workers. The body sees its turn, its line and its place along it.
#define SHARE_OUT(worker, count, lines, across)                                                  \
  UNROLLED for (uint turn = 0, line, along; turn * (count) < (lines) * (across); turn++)         \
    if (line = (turn * (count) + worker) / (across), along = (turn * (count) + worker) % (across), \
        (lines) * (across) % (count) == 0 || line < (lines))
#define IN_WORKGROUP(lines, across) SHARE_OUT(thread, THREADS, lines, across)
#define IN_TRAY SHARE_OUT(gl_SubgroupInvocationID, SUBGROUP_SIZE, BLOCK, BLOCK / 4)
#define TURNS(places) (((places) + THREADS - 1) / THREADS)
#define on_tray trays[tray + line * TRAY_PITCH + along]
#define FOR_EACH_TILE(n) [[unroll]] for (uint n = 0; n < KEY_TILES; n++)

MatrixSum state[KEY_TILES];
uvec4 next_wide[3][TURNS(BLOCK * KEY_PACKS)], next_small[2][TURNS(BLOCK * TILE)];
uvec4 next_source[2][TURNS(BLOCK * VALUE_PACKS)];
vec4 next_decays[TURNS(2 * KEY_PACKS)];

void prefetch(uint block) {
  IN_WORKGROUP(BLOCK, KEY_PACKS) {
    bool real = 8 * along < keys;
    next_wide[0][turn] = real ? load8_reading(scan_head, block, line, 8 * along) : uvec4(0);
    next_wide[1][turn] = real ? load8_writing(scan_head, block, line, 8 * along) : uvec4(0);
    next_wide[2][turn] = real ? load8_queries(scan_head, block, line, 8 * along) : uvec4(0);
  }
  IN_WORKGROUP(BLOCK, VALUE_PACKS) {
    uint t = block * BLOCK + line, column = 8 * (workgroup.x * VALUE_PACKS + along);
    bool real = t < tokens && column < values;
    next_source[0][turn] = real ? load8_source(scan_head, t, column) : uvec4(0);
    next_source[1][turn] = real ? load8_gate(scan_head, t, column) : uvec4(0);
  }
  IN_WORKGROUP(BLOCK, TILE) {
    next_small[0][turn] = load8_mixing(scan_head, block, line, 8 * along);
    next_small[1][turn] = load8_scores(scan_head, block, line, 8 * along);
  }
  IN_WORKGROUP(1, 2 * KEY_PACKS) next_decays[turn] = 4 * along < keys ? load4_decays(scan_head, block, 4 * along) : vec4(0);
}

uvec2 gated(uvec2 source, uvec2 gate) {
  if (!has_gate) return source;
  if (IS_BFLOAT16 != 0) return pack4_half(unpack4_bfloat16(source) * unpack4_bfloat16(gate));
  return pack4_half(unpack4_float16(source) * unpack4_float16(gate));
}

void share(uint stage) {
  IN_WORKGROUP(BLOCK, KEY_PACKS)
    [[unroll]] for (uint n = 0; n < 3; n++) staged[stage + n * WRITING + line * KEY_PITCH + along] = next_wide[n][turn];
  IN_WORKGROUP(BLOCK, VALUE_PACKS) {
    uvec4 source = next_source[0][turn], gate = next_source[1][turn];
    staged[stage + SOURCE + line * VALUE_PITCH + along] = uvec4(gated(source.xy, gate.xy), gated(source.zw, gate.zw));
  }
  IN_WORKGROUP(BLOCK, TILE) {
    staged[stage + MIXING + line * SMALL_PITCH + along] = next_small[0][turn];
    staged[stage + SCORES + line * SMALL_PITCH + along] = next_small[1][turn];
  }
  IN_WORKGROUP(1, 2 * KEY_PACKS) staged[stage + DECAYS + along] = floatBitsToUint(next_decays[turn]);
}

// Leaves the transpose on the tray: a line for each token or channel.
void put_on_tray(MatrixSum sums) {
  subgroupBarrier();
  coopMatStore(sums, trays, tray, TRAY_PITCH, COLUMN_MAJOR);
  subgroupBarrier();
}

#if CONVERTS
// NVIDIA's conversion to bfloat16 truncates, which would make every product too small. So it is handed exact values:
// half a last place is added, in floating point so that NaN stays NaN, and the lower half is cut off.
MatrixA as_operand(MatrixSum sums) {
  if (IS_BFLOAT16 != 0) [[unroll]] for (int i = 0; i < sums.length(); i++) {
    float power_below = uintBitsToFloat(floatBitsToUint(sums[i]) & 0xFF800000u);
    sums[i] = uintBitsToFloat(floatBitsToUint(sums[i] + power_below / 256) & 0xFFFF0000u);
  }
  return MatrixA(sums);
}
#else
shared uvec2 rounded[SUBGROUPS * BLOCK * BLOCK / 4];

MatrixA as_operand(MatrixSum sums) {
  uint first = gl_SubgroupID * BLOCK * BLOCK / 4;
  put_on_tray(sums);
  IN_TRAY rounded[first + line * BLOCK / 4 + along] = pack4_half(uintBitsToFloat(on_tray));
  subgroupBarrier();
  MatrixA operand;
  coopMatLoad(operand, rounded, first, BLOCK / 4, COLUMN_MAJOR);
  return operand;
}
#endif

// sums + left M and sums + left M^T, for a tile M of the staged matrices
MatrixSum times(MatrixA left, uint place, uint pitch, MatrixSum sums) {
  MatrixB right;
  coopMatLoad(right, staged, place, pitch, ROW_MAJOR);
  return coopMatMulAdd(left, right, sums);
}

MatrixSum times_transposed(MatrixA left, uint place, uint pitch, MatrixSum sums) {
  MatrixB right;
  coopMatLoad(right, staged, place, pitch, COLUMN_MAJOR);
  return coopMatMulAdd(left, right, sums);
}

void advance(uint stage, uint first) {
  MatrixA y;
  coopMatLoad(y, staged, stage + SOURCE + gl_SubgroupID * TILE, VALUE_PITCH, COLUMN_MAJOR);
  MatrixSum r = times_transposed(y, stage + MIXING, SMALL_PITCH, MatrixSum(0.0)), seen = MatrixSum(0.0);
  FOR_EACH_TILE(n) {
    MatrixA old = as_operand(state[n]);
    r = times_transposed(old, stage + READING + n * TILE, KEY_PITCH, r);
    if (REVERSE == 0) seen = times_transposed(old, stage + QUERIES + n * TILE, KEY_PITCH, seen);
  }
  MatrixA rounded_r = as_operand(r);
  if (REVERSE == 0) seen = times_transposed(rounded_r, stage + SCORES, SMALL_PITCH, seen);
  FOR_EACH_TILE(n) {
    MatrixSum decay;
    coopMatLoad(decay, staged, stage + DECAYS + n * BLOCK / 4, 0, ROW_MAJOR);  // a stride of 0 repeats the row
    state[n] = times(rounded_r, stage + WRITING + n * TILE, KEY_PITCH, state[n] * decay);
    if (REVERSE != 0) state[n] = times(y, stage + QUERIES + n * TILE, KEY_PITCH, state[n]);
  }
  if (has_o) {
    put_on_tray(seen);
    IN_TRAY emit_output(first + line, own_column + 4 * along, uintBitsToFloat(on_tray));
  }
  if (has_written) {
    put_on_tray(r);
    IN_TRAY emit_written(first + line, own_column + 4 * along, uintBitsToFloat(on_tray));
  }
}

void main() {
  prefetch(run_start(0, BLOCK) / BLOCK);
  FOR_EACH_TILE(n) {
    state[n] = MatrixSum(0.0);
    if (!has_first_state) continue;
    subgroupBarrier();
    IN_TRAY on_tray = floatBitsToUint(fetch_state(n * BLOCK + line, own_column + 4 * along));
    subgroupBarrier();
    coopMatLoad(state[n], trays, tray, TRAY_PITCH, COLUMN_MAJOR);
  }
  // With two STAGES the blocks alternate between two places, and one barrier a step is enough.
  [[dont_unroll]] for (uint done = 0;; done += BLOCK) {
    if (done == steps || at_border(done)) FOR_EACH_TILE(n) {
      put_on_tray(state[n]);
      IN_TRAY emit_state(done, n * BLOCK + line, own_column + 4 * along, uintBitsToFloat(on_tray));
    }
    if (done == steps) break;
    uint stage = done / BLOCK % STAGES * STAGE;
    if (STAGES == 1) barrier();
    share(stage);
    barrier();
    if (done + BLOCK < steps) prefetch(run_start(done + BLOCK, BLOCK) / BLOCK);
    advance(stage, run_start(done, BLOCK));
  }
}

// The chunked scan of blocks.glsl on cooperative matrices (tensor cores), in fragments of BLOCK x BLOCK. The state stays
// in float32 accumulators.
//
// A subgroup tile is BLOCK columns of one head's state. All matmuls are transposed, so that whatever a subgroup has
// accumulated (S^T, R^T) is the left operand of its next one. The subgroups of a workgroup share the right operands, with
// double buffering: while they work on one block in shared memory, the next is on its way into registers.
#if CONVERTS
#extension GL_NV_cooperative_matrix2 : require
#endif
#include "matrix_types.glsl"
layout(local_size_x = THREADS) in;

#include "delta/blocks.glsl"

// Shared memory holds packs of eight halves. Each line is padded by one pack, which avoids bank conflicts.
const uint SUBGROUPS = THREADS / SUBGROUP_SIZE, FRAGMENTS = TILE_M / BLOCK, BLOCK_PACKS = BLOCK / 8;
const uint KEY_PACKS = FRAGMENTS * BLOCK_PACKS, KEY_PITCH = KEY_PACKS + 1;
const uint VALUE_PACKS = SUBGROUPS * BLOCK_PACKS, VALUE_PITCH = VALUE_PACKS + 1, SMALL_PITCH = BLOCK_PACKS + 1;
const uint READING = 0, WRITING = BLOCK * KEY_PITCH, QUERIES = 2 * WRITING, SOURCE = 3 * WRITING;
const uint MIXING = SOURCE + BLOCK * VALUE_PITCH, SCORES = MIXING + BLOCK * SMALL_PITCH;
const uint DECAYS = SCORES + BLOCK * SMALL_PITCH, STAGE_SIZE = DECAYS + 2 * KEY_PACKS;
shared uvec4 tiles[STAGES * STAGE_SIZE];

// Which lane holds which element of a cooperative matrix is the driver's secret, so accumulators come and go through
// a subgroup's own scratch in shared memory.
const uint SCRATCH_PITCH = BLOCK / 4 + 1, SCRATCH_SIZE = BLOCK * SCRATCH_PITCH;
shared uvec4 scratch[SUBGROUPS * SCRATCH_SIZE];
uint scratch_start() { return gl_SubgroupID * SCRATCH_SIZE; }
uint first_column() { return (workgroup.x * SUBGROUPS + gl_SubgroupID) * BLOCK; }

// The thread mapping of a copy: `count` workers take `lines` x `width` vectors. The body sees its worker's i-th vector,
// at `along` in `line`.
#define COPY_LOOP(worker, count, lines, width)                                             \
  UNROLLED for (uint i = 0, line, along; i * (count) < (lines) * (width); i++)             \
    if (line = (i * (count) + worker) / (width), along = (i * (count) + worker) % (width), \
        (lines) * (width) % (count) == 0 || line < (lines))
#define IN_WORKGROUP(lines, width) COPY_LOOP(thread, THREADS, lines, width)
#define IN_SCRATCH COPY_LOOP(gl_SubgroupInvocationID, SUBGROUP_SIZE, BLOCK, BLOCK / 4)
#define LOADS(vectors) (((vectors) + THREADS - 1) / THREADS)
#define SCRATCH_VECTOR scratch[scratch_start() + line * SCRATCH_PITCH + along]
#define FOR_EACH_FRAGMENT(n) [[unroll]] for (uint n = 0; n < FRAGMENTS; n++)

MatrixSum state[FRAGMENTS];
uvec4 next_wide[3][LOADS(BLOCK * KEY_PACKS)], next_small[2][LOADS(BLOCK * BLOCK_PACKS)];
uvec4 next_source[2][LOADS(BLOCK * VALUE_PACKS)];
vec4 next_decays[LOADS(2 * KEY_PACKS)];

void load_global(uint block) {
  IN_WORKGROUP(BLOCK, KEY_PACKS) {
    bool in_bounds = 8 * along < keys;
    next_wide[0][i] = in_bounds ? load8_reading(scan_head(), block, line, 8 * along) : uvec4(0);
    next_wide[1][i] = in_bounds ? load8_writing(scan_head(), block, line, 8 * along) : uvec4(0);
    next_wide[2][i] = in_bounds ? load8_queries(scan_head(), block, line, 8 * along) : uvec4(0);
  }
  IN_WORKGROUP(BLOCK, VALUE_PACKS) {
    uint t = block * BLOCK + line, column = 8 * (workgroup.x * VALUE_PACKS + along);
    bool in_bounds = t < tokens && column < values;
    next_source[0][i] = in_bounds ? load8_source(scan_head(), t, column) : uvec4(0);
    next_source[1][i] = in_bounds ? load8_gate(scan_head(), t, column) : uvec4(0);
  }
  IN_WORKGROUP(BLOCK, BLOCK_PACKS) {
    next_small[0][i] = load8_mixing(scan_head(), block, line, 8 * along);
    next_small[1][i] = load8_scores(scan_head(), block, line, 8 * along);
  }
  IN_WORKGROUP(1, 2 * KEY_PACKS)
    next_decays[i] = 4 * along < keys ? load4_decays(scan_head(), block, 4 * along) : vec4(0);
}

uvec2 gated(uvec2 source, uvec2 gate) {
  if (!has_gate) return source;
  if (IS_BFLOAT16 != 0) return pack4_half(unpack4_bfloat16(source) * unpack4_bfloat16(gate));
  return pack4_half(unpack4_float16(source) * unpack4_float16(gate));
}

void store_shared(uint stage) {
  IN_WORKGROUP(BLOCK, KEY_PACKS)
    [[unroll]] for (uint n = 0; n < 3; n++) tiles[stage + n * WRITING + line * KEY_PITCH + along] = next_wide[n][i];
  IN_WORKGROUP(BLOCK, VALUE_PACKS) {
    uvec4 source = next_source[0][i], gate = next_source[1][i];
    tiles[stage + SOURCE + line * VALUE_PITCH + along] = uvec4(gated(source.xy, gate.xy), gated(source.zw, gate.zw));
  }
  IN_WORKGROUP(BLOCK, BLOCK_PACKS) {
    tiles[stage + MIXING + line * SMALL_PITCH + along] = next_small[0][i];
    tiles[stage + SCORES + line * SMALL_PITCH + along] = next_small[1][i];
  }
  IN_WORKGROUP(1, 2 * KEY_PACKS) tiles[stage + DECAYS + along] = floatBitsToUint(next_decays[i]);
}

// Leaves the transpose in the scratch: a line for each token or channel.
void store_scratch(MatrixSum sums) {
  subgroupBarrier();
  coopMatStore(sums, scratch, scratch_start(), SCRATCH_PITCH, COLUMN_MAJOR);
  subgroupBarrier();
}

#if CONVERTS
// NVIDIA's conversion to bfloat16 truncates, which would make every result too small. So it is handed exact values:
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
  store_scratch(sums);
  IN_SCRATCH rounded[first + line * BLOCK / 4 + along] = pack4_half(uintBitsToFloat(SCRATCH_VECTOR));
  subgroupBarrier();
  MatrixA operand;
  coopMatLoad(operand, rounded, first, BLOCK / 4, COLUMN_MAJOR);
  return operand;
}
#endif

// sums + left M and sums + left M^T, for a tile M of the staged matrices
MatrixSum times(MatrixA left, uint place, uint pitch, MatrixSum sums) {
  MatrixB right;
  coopMatLoad(right, tiles, place, pitch, ROW_MAJOR);
  return coopMatMulAdd(left, right, sums);
}

MatrixSum times_transposed(MatrixA left, uint place, uint pitch, MatrixSum sums) {
  MatrixB right;
  coopMatLoad(right, tiles, place, pitch, COLUMN_MAJOR);
  return coopMatMulAdd(left, right, sums);
}

void advance(uint stage, uint first) {
  MatrixA y;
  coopMatLoad(y, tiles, stage + SOURCE + gl_SubgroupID * BLOCK_PACKS, VALUE_PITCH, COLUMN_MAJOR);
  MatrixSum r = times_transposed(y, stage + MIXING, SMALL_PITCH, MatrixSum(0.0)), read_out = MatrixSum(0.0);
  FOR_EACH_FRAGMENT(n) {
    MatrixA old = as_operand(state[n]);
    r = times_transposed(old, stage + READING + n * BLOCK_PACKS, KEY_PITCH, r);
    if (REVERSE == 0) read_out = times_transposed(old, stage + QUERIES + n * BLOCK_PACKS, KEY_PITCH, read_out);
  }
  MatrixA rounded_r = as_operand(r);
  if (REVERSE == 0) read_out = times_transposed(rounded_r, stage + SCORES, SMALL_PITCH, read_out);
  FOR_EACH_FRAGMENT(n) {
    MatrixSum decay;
    coopMatLoad(decay, tiles, stage + DECAYS + n * BLOCK / 4, 0, ROW_MAJOR);  // a stride of 0 repeats the row
    state[n] = times(rounded_r, stage + WRITING + n * BLOCK_PACKS, KEY_PITCH, state[n] * decay);
    if (REVERSE != 0) state[n] = times(y, stage + QUERIES + n * BLOCK_PACKS, KEY_PITCH, state[n]);
  }
  if (has_o) {
    store_scratch(read_out);
    IN_SCRATCH emit_output(first + line, first_column() + 4 * along, uintBitsToFloat(SCRATCH_VECTOR));
  }
  if (has_written) {
    store_scratch(r);
    IN_SCRATCH emit_written(first + line, first_column() + 4 * along, uintBitsToFloat(SCRATCH_VECTOR));
  }
}

void main() {
  load_global(run_start(0, BLOCK) / BLOCK);
  FOR_EACH_FRAGMENT(n) {
    state[n] = MatrixSum(0.0);
    if (!has_first_state) continue;
    subgroupBarrier();
    IN_SCRATCH SCRATCH_VECTOR = floatBitsToUint(fetch_state(n * BLOCK + line, first_column() + 4 * along));
    subgroupBarrier();
    coopMatLoad(state[n], scratch, scratch_start(), SCRATCH_PITCH, COLUMN_MAJOR);
  }
  // With two STAGES, one barrier a step is enough.
  [[dont_unroll]] for (uint done = 0;; done += BLOCK) {
    if (done == steps || at_border(done)) FOR_EACH_FRAGMENT(n) {
      store_scratch(state[n]);
      IN_SCRATCH emit_state(done, n * BLOCK + line, first_column() + 4 * along, uintBitsToFloat(SCRATCH_VECTOR));
    }
    if (done == steps) break;
    uint stage = done / BLOCK % STAGES * STAGE_SIZE;
    if (STAGES == 1) barrier();
    store_shared(stage);
    barrier();
    if (done + BLOCK < steps) load_global(run_start(done + BLOCK, BLOCK) / BLOCK);
    advance(stage, run_start(done, BLOCK));
  }
}

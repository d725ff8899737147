// The chunked scan of blocks.glsl on cooperative matrices (tensor cores). The state stays in float32 accumulators, in
// strips of MMA_M x BLOCK. A strip is one cooperative matrix where those are square, and otherwise two side by side.
//
// A subgroup tile is MMA_M columns of one head's state. All matmuls are transposed, so that whatever a subgroup has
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
const uint VALUE_PACKS = SUBGROUPS * MMA_M / 8, VALUE_PITCH = VALUE_PACKS + 1, SMALL_PITCH = BLOCK_PACKS + 1;
const uint READING = 0, WRITING = BLOCK * KEY_PITCH, QUERIES = 2 * WRITING, SOURCE = 3 * WRITING;
const uint MIXING = SOURCE + BLOCK * VALUE_PITCH, SCORES = MIXING + BLOCK * SMALL_PITCH;
const uint DECAYS = SCORES + BLOCK * SMALL_PITCH, STAGE_SIZE = DECAYS + 2 * KEY_PACKS;
shared uvec4 tiles[STAGES * STAGE_SIZE];

// Which lane holds which element of a cooperative matrix is the driver's secret, so accumulators come and go through
// a subgroup's own scratch in shared memory.
const uint SCRATCH_PITCH = MMA_M / 4 + 1, SCRATCH_SIZE = BLOCK * SCRATCH_PITCH;
shared uvec4 scratch[SUBGROUPS * SCRATCH_SIZE];
uint scratch_start() { return gl_SubgroupID * SCRATCH_SIZE; }
uint first_column() { return (workgroup.x * SUBGROUPS + gl_SubgroupID) * MMA_M; }

// The thread mapping of a copy: `count` workers take `lines` x `width` vectors. The body sees its worker's i-th vector,
// at `along` in `line`.
#define COPY_LOOP(worker, count, lines, width)                                                   \
  OVER_REGISTERS for (uint i = 0, line, along; i < ((lines) * (width) + (count) - 1) / (count); i++) \
    if (line = (i * (count) + worker) / (width), along = (i * (count) + worker) % (width),       \
        (lines) * (width) % (count) == 0 || line < (lines))
#define IN_WORKGROUP(lines, width) COPY_LOOP(thread, THREADS, lines, width)
#define IN_SCRATCH COPY_LOOP(gl_SubgroupInvocationID, SUBGROUP_SIZE, BLOCK, MMA_M / 4)
#define LOADS(vectors) (((vectors) + THREADS - 1) / THREADS)
#define SCRATCH_VECTOR scratch[scratch_start() + line * SCRATCH_PITCH + along]
#define FOR_EACH_FRAGMENT(n) [[unroll]] for (uint n = 0; n < FRAGMENTS; n++)
#define ACROSS_SUMS [[unroll]] for (uint j = 0; j < BLOCK / MMA_N; j++)
#define ACROSS_OPERAND [[unroll]] for (uint k = 0; k < BLOCK / MMA_K; k++)
#define STRIP(name) MatrixSum name[BLOCK / MMA_N]
#define OPERAND(name) MatrixA name[BLOCK / MMA_K]  // a strip, rounded to be a left operand

STRIP(state[FRAGMENTS]);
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

// What takes a strip is a macro, because Mesa copies an array of matrices through memory.
// This leaves the transpose in the scratch: a line for each token or channel.
#define STORE_SCRATCH(sums) {                                                                                           \
    subgroupBarrier();                                                                                                  \
    ACROSS_SUMS coopMatStore(sums[j], scratch, scratch_start() + j * MMA_N * SCRATCH_PITCH, SCRATCH_PITCH, COLUMN_MAJOR); \
    subgroupBarrier();                                                                                                  \
  }

#if CONVERTS
// NVIDIA's conversion to bfloat16 truncates, which would make every result too small. So it is handed exact values:
// half a last place is added, in floating point so that NaN stays NaN, and the lower half is cut off.
MatrixA converted(MatrixSum sums) {
  if (IS_BFLOAT16 != 0) [[unroll]] for (int i = 0; i < sums.length(); i++) {
    float power_below = uintBitsToFloat(floatBitsToUint(sums[i]) & 0xFF800000u);
    sums[i] = uintBitsToFloat(floatBitsToUint(sums[i] + power_below / 256) & 0xFFFF0000u);
  }
  return MatrixA(sums);
}
#define ROUND(sums, operand) ACROSS_OPERAND operand[k] = converted(sums[k])
#else
shared uvec2 rounded[SUBGROUPS * BLOCK * MMA_M / 4];
uint rounded_start() { return gl_SubgroupID * BLOCK * MMA_M / 4; }

void round_scratch() {
  IN_SCRATCH rounded[rounded_start() + line * MMA_M / 4 + along] = pack4_half(uintBitsToFloat(SCRATCH_VECTOR));
  subgroupBarrier();
}
#define ROUND(sums, operand) \
  STORE_SCRATCH(sums)        \
  round_scratch();           \
  ACROSS_OPERAND coopMatLoad(operand[k], rounded, rounded_start() + k * MMA_K * MMA_M / 4, MMA_M / 4, COLUMN_MAJOR)
#endif

// The fragment (k, j) of a BLOCK x BLOCK tile of the staged matrices, and of that tile's transpose.
MatrixB straight(uint place, uint pitch, uint k, uint j) {
  MatrixB right;
  coopMatLoad(right, tiles, place + k * MMA_K * pitch + j * MMA_N / 8, pitch, ROW_MAJOR);
  return right;
}

MatrixB transposed(uint place, uint pitch, uint k, uint j) {
  MatrixB right;
  coopMatLoad(right, tiles, place + j * MMA_N * pitch + k * MMA_K / 8, pitch, COLUMN_MAJOR);
  return right;
}

#define ADD_PRODUCT(sums, left, fragment, place, pitch) \
  ACROSS_SUMS ACROSS_OPERAND sums[j] = coopMatMulAdd(left[k], fragment(stage + place, pitch, k, j), sums[j])

void advance(uint stage, uint first) {
  OPERAND(y); OPERAND(old); OPERAND(rounded_r);
  STRIP(r); STRIP(read_out);
  ACROSS_OPERAND
    coopMatLoad(y[k], tiles, stage + SOURCE + k * MMA_K * VALUE_PITCH + gl_SubgroupID * (MMA_M / 8), VALUE_PITCH, COLUMN_MAJOR);
  ACROSS_SUMS r[j] = MatrixSum(0.0), read_out[j] = MatrixSum(0.0);
  ADD_PRODUCT(r, y, transposed, MIXING, SMALL_PITCH);
  FOR_EACH_FRAGMENT(n) {
    ROUND(state[n], old);
    ADD_PRODUCT(r, old, transposed, READING + n * BLOCK_PACKS, KEY_PITCH);
    if (REVERSE == 0) ADD_PRODUCT(read_out, old, transposed, QUERIES + n * BLOCK_PACKS, KEY_PITCH);
  }
  ROUND(r, rounded_r);
  if (REVERSE == 0) ADD_PRODUCT(read_out, rounded_r, transposed, SCORES, SMALL_PITCH);
  FOR_EACH_FRAGMENT(n) {
    ACROSS_SUMS {
      MatrixSum decay;
      coopMatLoad(decay, tiles, stage + DECAYS + (n * BLOCK + j * MMA_N) / 4, 0, ROW_MAJOR);  // a stride of 0 repeats the row
      state[n][j] = state[n][j] * decay;
    }
    ADD_PRODUCT(state[n], rounded_r, straight, WRITING + n * BLOCK_PACKS, KEY_PITCH);
    if (REVERSE != 0) ADD_PRODUCT(state[n], y, straight, QUERIES + n * BLOCK_PACKS, KEY_PITCH);
  }
  if (has_o) {
    STORE_SCRATCH(read_out)
    IN_SCRATCH emit_output(first + line, first_column() + 4 * along, uintBitsToFloat(SCRATCH_VECTOR));
  }
  if (has_written) {
    STORE_SCRATCH(r)
    IN_SCRATCH emit_written(first + line, first_column() + 4 * along, uintBitsToFloat(SCRATCH_VECTOR));
  }
}

void main() {
  if (FEW_REGISTERS == 0) load_global(run_start(0, BLOCK) / BLOCK);
  FOR_EACH_FRAGMENT(n) {
    ACROSS_SUMS state[n][j] = MatrixSum(0.0);
    if (!has_first_state) continue;
    subgroupBarrier();
    IN_SCRATCH SCRATCH_VECTOR = floatBitsToUint(fetch_state(n * BLOCK + line, first_column() + 4 * along));
    subgroupBarrier();
    ACROSS_SUMS coopMatLoad(state[n][j], scratch, scratch_start() + j * MMA_N * SCRATCH_PITCH, SCRATCH_PITCH, COLUMN_MAJOR);
  }
  // With two STAGES, one barrier a step is enough.
  [[dont_unroll]] for (uint done = 0;; done += BLOCK) {
    if (done == steps || at_border(done)) FOR_EACH_FRAGMENT(n) {
      STORE_SCRATCH(state[n])
      IN_SCRATCH emit_state(done, n * BLOCK + line, first_column() + 4 * along, uintBitsToFloat(SCRATCH_VECTOR));
    }
    if (done == steps) break;
    uint stage = done / BLOCK % STAGES * STAGE_SIZE;
    if (FEW_REGISTERS != 0) load_global(run_start(done, BLOCK) / BLOCK);  // there is no room to prefetch
    if (STAGES == 1) barrier();
    store_shared(stage);
    barrier();
    if (FEW_REGISTERS == 0 && done + BLOCK < steps) load_global(run_start(done + BLOCK, BLOCK) / BLOCK);
    advance(stage, run_start(done, BLOCK));
  }
}

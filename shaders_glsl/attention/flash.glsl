// The main loop that flash attention's forward and backward passes share. The score matrix is never stored.
//
// Tiling: a workgroup owns TILE_M tokens of one side, queries or keys, and the other side streams past it in tiles of
// TILE_N. A token has two operands: k and v for a key; q and, going backward, the output's gradient for a query. Heads
// are padded with zeros to PADDED_DIM channels.
// Double buffering: the next stage of tiles is on its way into registers while this one is processed, and with two
// STAGES of shared memory, one barrier a stage is enough.
// Sliced-K: a small problem has too few rows to fill a GPU. Then SLICES sets of threads own the same rows and take
// different tiles, and their accumulators are added at the end.
//
// With WHOLE_TILES no tile passes the end of a sequence, which spares the bounds checks.
layout(local_size_x = THREADS) in;

#include "attention/scores.glsl"

constant uint swizzle;
constant float dropout;
input reused int seeds[batches][heads];  // for dropout
// RoPE's cosines and then sines. With ROPE, q and k are rotated as they are loaded; without, they already have been.
input reused float angles[keys][DIM];

const uint STAGE_TOKENS = TILE_N * TILES_PER_STAGE * SLICES, SLICE_THREADS = THREADS / SLICES;
uint slice_index() { return SLICES > 1 ? thread / SLICE_THREADS : 0; }
uint slice_thread() { return SLICES > 1 ? thread % SLICE_THREADS : thread; }
const uint FIRST = 0, SECOND = 1, ANGLES = 2, RESULT = 3;  // what is loaded of a token

// Tiles lie in packs of 16 bytes. Each line is padded by one pack, which avoids bank conflicts.
const uint PACK = COOPERATIVE_MATRIX != 0 ? 8 : 4, PACKS = PADDED_DIM / PACK, PITCH = PACKS + 1;
const uint OWN_PACKS = (1 + BACKWARD) * TILE_M * PITCH, STAGE_SIZE = 2 * STAGE_TOKENS * PITCH;
// With SCORES_IN_PLACE or OWNED_IN_REGISTERS the owned operands move on into registers, which frees their room. The
// results leave through here too, in as many PARTS as it takes to fit.
const uint STREAM = SCORES_IN_PLACE != 0 || OWNED_IN_REGISTERS != 0 ? 0 : OWN_PACKS;
const uint RESULT_PITCH = PADDED_DIM / 4 + 1, PART_ROWS = TILE_M / PARTS;
shared uvec4 tiles[max(max(STREAM + STAGES * STAGE_SIZE, OWN_PACKS), SLICES * PART_ROWS * RESULT_PITCH)];

bool in_part(uint row, uint part) { return PARTS == 1 || row / PART_ROWS == part; }
uint result_line(uint row) { return (slice_index() * PART_ROWS + (PARTS == 1 ? row : row % PART_ROWS)) * RESULT_PITCH; }
bool in_bounds(uint token, uint tokens) { return WHOLE_TILES != 0 || token < tokens; }

// Each kind of arithmetic supplies:
//   thread_row(r), thread_column(c)   the thread mapping: where this thread's scores lie in the TILE_M x TILE_N tile
//   row_max, row_sum                  over the threads that share a row
//   compute_scores(side, at)          scores[side] = the owned operand times the streamed one at `at`, transposed
//   accumulate(sum, side, at)         accumulators[sum] += scores[side] times the streamed operand at `at`
//   store_accumulators(sum, part)     leaves a part of accumulators[sum] in `tiles`, as lines of floats
//   clear_accumulators, rescale_accumulators, load_owned_fragments
#if COOPERATIVE_MATRIX
#include "attention/halves.glsl"
#endif
#if SCORES_IN_PLACE
#include "attention/subgroup_tiles.glsl"
#elif COOPERATIVE_MATRIX
#include "attention/shared_scores.glsl"
#else
#include "attention/thread_tiles.glsl"
#endif

#include "attention/loading.glsl"

#define FOR_EACH_ROW [[unroll]] for (uint r = 0; r < THREAD_M; r++)
#define FOR_EACH_COLUMN [[unroll]] for (uint c = 0; c < THREAD_N; c++)

// Workgroup swizzle: `swizzle` heads run at a time, few enough for their keys and values to stay in the L2 cache.
uint batch_head() { return workgroup.z * swizzle + workgroup.x; }

// What dropout multiplies a weight by. It is drawn again in the backward pass.
float dropout_factor(uint head, uint query, uint key) {
#if DROPOUT
  return op_uniform(int(key), load_seeds(batch, head), int(query), 24) < dropout ? 0 : 1 / (1 - dropout);
#else
  return 1;
#endif
}

// Applies the masks to scores[FIRST]. Most tiles lie clear of every edge and need nothing.
void mask_scores(bool owns_keys, uint query_head, uint corner, uint first_column) {
  uint first_query = owns_keys ? first_column : corner + subgroup_row();
  uint last_key = owns_keys ? corner + subgroup_row() + ROWS_TOGETHER - 1 : first_column + TILE_N - 1;
  if (!has_mask && (WHOLE_TILES != 0 || last_key < real_keys) && (CAUSAL == 0 || last_key <= start + first_query))
    return;
  // Places are (query, key). Counted from this thread's first score they are constants, which makes each test cheap.
  ivec2 first = ivec2(corner + thread_row(0), first_column + thread_column(0));
  if (owns_keys) first = first.yx;
  int keys_left = int(real_keys) - first.y, lead = int(start) + first.x - first.y;
  FOR_EACH_ROW FOR_EACH_COLUMN {
    ivec2 at = ivec2(thread_row(r) - thread_row(0), thread_column(c) - thread_column(0));
    if (owns_keys) at = at.yx;
    if (has_mask)
      scores[FIRST][r][c] = masked(scores[FIRST][r][c], query_head, first.x + at.x, first.y + at.y);
    else if ((WHOLE_TILES == 0 && at.y >= keys_left) || (CAUSAL != 0 && at.y - at.x > lead))
      scores[FIRST][r][c] = -INFINITY;
  }
}

// The shader that includes this defines what happens once the owned tokens are there, and for each tile. `first_column`
// is the tile's first token, `line` that token's place among the softmax statistics, and `at` its place in `tiles`.
void prologue(bool owns_keys);
void process_tile(bool owns_keys, uint query_head, uint corner, uint first_column, uint line, uint at);

// Owns the tokens from `corner` on. Keys meet the queries of every head in their group.
void main_loop(bool owns_keys, uint head, uint corner) {
  uint from = owns_keys && CAUSAL != 0 ? corner - corner % STAGE_TOKENS : 0, end = real_keys;
  if (owns_keys) end = corner < real_keys ? queries : 0;
  else if (CAUSAL != 0) end = min(end, start + corner + TILE_M);
  uint other = owns_keys ? head * group_size() : head / group_size();
  uint last = owns_keys ? other + group_size() - 1 : other;

  prefetch(!owns_keys, other, from);
  store_shared(owns_keys, head, corner, TILE_M, 0, 0, false);
  barrier();
  load_owned_fragments();
  clear_accumulators();
  prologue(owns_keys);

  bool more = WHOLE_TILES != 0 || from < end;
  [[dont_unroll]] for (uint first = from, stage = 0; more; stage = (stage + 1) % STAGES) {
    uint stage_start = first, query_head = owns_keys ? other : head, place = STREAM + stage * STAGE_SIZE;
    if (STAGES == 1) barrier();  // a single buffer must have been read before it is filled again
    store_shared(!owns_keys, other, first, STAGE_TOKENS, place, stage * STAGE_TOKENS, PREFETCH != 0);
    barrier();
    first += STAGE_TOKENS;
    if (first >= end) first = from, other++;
    more = other <= last;
    if (more) prefetch(!owns_keys, other, first);
    [[dont_unroll]] for (uint t = 0; t < TILES_PER_STAGE; t++) {
      // Processing may hold barriers, so all the slices do it or none does.
      const uint ALL_SLICES = SLICES * TILE_N;
      uint first_column = stage_start + t * ALL_SLICES, line = t * ALL_SLICES + slice_index() * TILE_N;
      uint row = corner + subgroup_row();
      // A GPU would rather process a tile that is all masked than branch, which costs it registers.
      bool future = IS_SOFTWARE != 0 && CAUSAL != 0
                    && (owns_keys ? row >= first_column + ALL_SLICES : first_column >= start + row + ROWS_TOGETHER);
      const bool ALWAYS_THERE = WHOLE_TILES != 0 || (FEW_REGISTERS != 0 && TILES_PER_STAGE == 1);
      if ((ALWAYS_THERE || first_column < end) && !future)
        process_tile(owns_keys, query_head, corner, stage_start + line, stage * STAGE_TOKENS + line, place + line * PITCH);
    }
  }
}

// The results pass through shared memory, so that neighbouring threads store neighbouring channels, which coalesces.
void stage_results(uint sum, uint part) {
  barrier();
  store_accumulators(sum, part);
  barrier();
}
vec4 staged_result(uint row, uint channel) {
  vec4 sum = uintBitsToFloat(tiles[row * RESULT_PITCH + channel / 4]);
  [[unroll]] for (uint s = 1; s < SLICES; s++)
    sum += uintBitsToFloat(tiles[(s * PART_ROWS + row) * RESULT_PITCH + channel / 4]);
  return sum;
}

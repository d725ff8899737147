// The walk that flash attention's forward and backward passes share. The score matrix is never stored.
//
// A workgroup owns ROWS tokens of one side, queries or keys, and the other side streams past it in tiles of LINES
// tokens. A token has two operands: k and v for a key; q and, going backward, the output's gradient for a query. The
// next tile is on its way into registers while this one is visited, COLUMNS tokens at a time. Each thread then holds
// OWN x SEEN of the scores. Heads are padded with zeros to WIDTH channels.
//
// A small problem has too few rows to fill a GPU. Then SLICES sets of threads own the same rows and share out the
// visits, and their sums are added at the end. With WHOLE_TILES no tile passes the end of a sequence.
layout(local_size_x = THREADS) in;

#include "attention/scores.glsl"

constant uint band;
constant float dropout;
input reused int seeds[batches][heads];  // for dropout
// RoPE's cosines and then sines. With ROPE, q and k are rotated as they are loaded; without, they already have been.
input reused float angles[keys][DIM];

const uint LINES = COLUMNS * VISITS * SLICES, SLICE_THREADS = THREADS / SLICES;
#define slice (SLICES > 1 ? thread / SLICE_THREADS : 0)
#define seat (SLICES > 1 ? thread % SLICE_THREADS : thread)
const uint FIRST = 0, SECOND = 1, ANGLES = 2, RESULT = 3;  // what is loaded of a token

// Tiles lie in packs of 16 bytes. One spare pack a line spreads them over the banks.
const uint PACK = COOPERATIVE_MATRIX != 0 ? 8 : 4, PACKS = WIDTH / PACK, PITCH = PACKS + 1;
const uint OWN_PACKS = (1 + BACKWARD) * ROWS * PITCH, STAGE = 2 * LINES * PITCH;
// Matrix units keep the owned operands in registers, which frees their place. The results leave through here too,
// in as many PARTS as it takes to fit.
const uint STREAM = COOPERATIVE_MATRIX != 0 ? 0 : OWN_PACKS, RESULT_PITCH = WIDTH / 4 + 1, PART_ROWS = ROWS / PARTS;
shared uvec4 tiles[max(max(STREAM + STAGES * STAGE, OWN_PACKS), SLICES * PART_ROWS * RESULT_PITCH)];

bool in_part(uint row, uint part) { return PARTS == 1 || row / PART_ROWS == part; }
uint result_line(uint row) { return (slice * PART_ROWS + (PARTS == 1 ? row : row % PART_ROWS)) * RESULT_PITCH; }
bool is_real(uint token, uint tokens) { return WHOLE_TILES != 0 || token < tokens; }

// Either kind of arithmetic supplies:
//   own_row(r), seen_column(c)       where this thread's scores lie in the ROWS x COLUMNS tile
//   row_max, row_sum                 over the threads that share a row
//   multiply(side, at)               scores[side] = the owned operand times the streamed one at `at`, transposed
//   accumulate(sum, side, at)        sums[sum] += scores[side] times the streamed operand at `at`
//   clear_sums, scale_sums, take_own, and spill, which leaves a part of a sum in `tiles` as lines of floats
#if COOPERATIVE_MATRIX
#include "attention/matrix_units.glsl"
#else
#include "attention/registers.glsl"
#endif

#include "attention/loading.glsl"

#define EACH_ROW [[unroll]] for (uint r = 0; r < OWN; r++)
#define EACH_COLUMN [[unroll]] for (uint c = 0; c < SEEN; c++)

// Workgroups take `band` heads at a time, few enough to stay in the cache, and start with their longest walks.
uint head_of_all() { return workgroup.z * band + workgroup.x; }

// What dropout multiplies a weight by. It is drawn again in the backward pass.
float kept(uint head, uint query, uint key) {
#if DROPOUT
  return op_uniform(int(key), load_seeds(batch, head), int(query), 24) < dropout ? 0 : 1 / (1 - dropout);
#else
  return 1;
#endif
}

// Applies the masks to scores[FIRST]. Most tiles lie clear of every edge and need nothing.
void mask_scores(bool owns_keys, uint query_head, uint corner, uint seen) {
  uint first_query = owns_keys ? seen : corner + first_row();
  uint last_key = owns_keys ? corner + first_row() + ROWS_TOGETHER - 1 : seen + COLUMNS - 1;
  if (!has_mask && (WHOLE_TILES != 0 || last_key < real_keys) && (CAUSAL == 0 || last_key <= start + first_query)) return;
  // Places are (query, key). Counted from this thread's first score they are constants, which makes each test cheap.
  ivec2 first = ivec2(corner + own_row(0), seen + seen_column(0));
  if (owns_keys) first = first.yx;
  int keys_left = int(real_keys) - first.y, lead = int(start) + first.x - first.y;
  EACH_ROW EACH_COLUMN {
    ivec2 at = ivec2(own_row(r) - own_row(0), seen_column(c) - seen_column(0));
    if (owns_keys) at = at.yx;
    if (has_mask) scores[FIRST][r][c] = masked(scores[FIRST][r][c], query_head, first.x + at.x, first.y + at.y);
    else if ((WHOLE_TILES == 0 && at.y >= keys_left) || (CAUSAL != 0 && at.y - at.x > lead)) scores[FIRST][r][c] = -INFINITY;
  }
}

// The shader that includes this defines what happens once the owned tokens are there, and at each visit. `seen` is
// the first streamed token, `line` its place among the streamed notes, and `at` that of its first operand in `tiles`.
void begin(bool owns_keys);
void visit(bool owns_keys, uint query_head, uint corner, uint seen, uint line, uint at);

// Owns the tokens from `corner` on. Keys meet the queries of every head in their group.
void walk(bool owns_keys, uint head, uint corner) {
  uint from = owns_keys && CAUSAL != 0 ? corner - corner % LINES : 0, end = real_keys;
  if (owns_keys) end = corner < real_keys ? queries : 0;
  else if (CAUSAL != 0) end = min(end, start + corner + ROWS);
  uint other = owns_keys ? head * group : head / group, last = owns_keys ? other + group - 1 : other;

  prefetch(!owns_keys, other, from);
  share(owns_keys, head, corner, ROWS, 0, 0, false);
  barrier();
  take_own();
  clear_sums();
  begin(owns_keys);

  // With two STAGES the tiles alternate between two places, and one barrier a tile is enough.
  bool more = WHOLE_TILES != 0 || from < end;
  [[dont_unroll]] for (uint first = from, stage = 0; more; stage = (stage + 1) % STAGES) {
    uint tile = first, query_head = owns_keys ? other : head, place = STREAM + stage * STAGE;
    if (STAGES == 1) barrier();
    share(!owns_keys, other, first, LINES, place, stage * LINES, PREFETCH != 0);
    barrier();
    first += LINES;
    if (first >= end) first = from, other++;
    more = other <= last;
    if (more) prefetch(!owns_keys, other, first);
    [[dont_unroll]] for (uint turn = 0; turn < VISITS; turn++) {
      // A visit may hold barriers, so all the slices make it or none does.
      const uint SPAN = SLICES * COLUMNS;
      uint seen = tile + turn * SPAN, line = turn * SPAN + slice * COLUMNS, row = corner + first_row();
      // A GPU would rather visit what is all masked than branch, which costs it registers.
      bool future = IS_SOFTWARE != 0 && CAUSAL != 0 && (owns_keys ? row >= seen + SPAN : seen >= start + row + ROWS_TOGETHER);
      if ((WHOLE_TILES != 0 || seen < end) && !future)
        visit(owns_keys, query_head, corner, tile + line, stage * LINES + line, place + line * PITCH);
    }
  }
}

// Lays a finished sum out in shared memory, from where neighbouring threads can store neighbouring channels.
void lay_out(uint sum, uint part) {
  barrier();
  spill(sum, part);
  barrier();
}
vec4 laid_out(uint row, uint channel) {
  vec4 sum = uintBitsToFloat(tiles[row * RESULT_PITCH + channel / 4]);
  [[unroll]] for (uint s = 1; s < SLICES; s++) sum += uintBitsToFloat(tiles[(s * PART_ROWS + row) * RESULT_PITCH + channel / 4]);
  return sum;
}

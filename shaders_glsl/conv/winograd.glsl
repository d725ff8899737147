// 3 x 3 convolutions by Winograd's F(2 x 2, 3 x 3) (Lavin and Gray, 2015). A block of 2 x 2 outputs takes 16
// multiplications for each filter and channel, where its four windows would take 36:
//
//   y = A^T [ sum over channels of (G w G^T) * (B^T d B) ] A       d: the 4 x 4 inputs under the block
//
//   B^T = 1  0 -1  0      G = 1    0    0        A^T = 1  1  1  0
//         0  1  1  0          1/2  1/2  1/2            0  1 -1 -1
//         0 -1  1  0          1/2 -1/2  1/2
//         0  1  0 -1          0    0    1
//
// The `*` is element-wise, so the sum is sixteen matrix products, one for each of the 4 x 4 coordinates. A workgroup
// makes a TILE_M x TILE_N tile of all sixteen, and a thread keeps EACH_M x EACH_N sums of one. The transforms happen on
// the way into and out of shared memory. With two STAGES, LOADERS threads do only that for one step of the depth while
// the others multiply the step before. A mat4 here is indexed [y][x].
layout(local_size_x = THREADS) in;

#include "conv/sizes.glsl"

constant uint batches, rows, columns, depth, splits, span;
input reused float x[images][batches * channels][height][width];

// The including shader loads a step of the depth into registers, writes it transformed into shared memory, and
// takes the sixteen finished sums of one row and column.
void prefetch(uvec2 corner, uint k);
void share(uint stage);
void emit(uint row, uint column, mat4 sums);

// The 4 x 4 inputs under a block. Those on the padding are loaded from the nearest place that exists, and masked only
// when they are used, so that nothing waits for the loads before that.
struct Inputs { mat4 values; uvec4 row_masks, column_masks; };

Inputs inputs_under(Block block, uint channel) {
  uvec4 y = 2 * block.row + top + uvec4(0, 1, 2, 3), x = 2 * block.column + left + uvec4(0, 1, 2, 3);
  uvec4 all_bits = uvec4(block.image < images && channel < channels ? ~0u : 0u);
  Inputs d = Inputs(mat4(0), mix(uvec4(0), all_bits, lessThan(y, uvec4(height))), mix(uvec4(0), uvec4(~0u), lessThan(x, uvec4(width))));
  uint image = min(block.image, images - 1), plane = workgroup.z * channels + min(channel, channels - 1);
  y = min(y, height - 1), x = min(x, width - 1);
  [[unroll]] for (uint p = 0; p < 16; p++) d.values[p / 4][p % 4] = load_x(image, plane, y[p / 4], x[p % 4]);
  return d;
}

mat4 times_bt(mat4 d) { return mat4(d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]); }

mat4 transformed(Inputs d) {
  [[unroll]] for (uint y = 0; y < 4; y++) d.values[y] = uintBitsToFloat(floatBitsToUint(d.values[y]) & d.column_masks & d.row_masks[y]);
  return transpose(times_bt(transpose(times_bt(d.values))));
}

const uint DOWN = TILE_M / EACH_M, ACROSS = TILE_N / EACH_N, SEATS = DOWN * ACROSS;  // the threads of one product
const uint WORKERS = 16 * SEATS, QUADS_M = EACH_M / 4, QUADS_N = EACH_N / 4;

// Lines count the k of all stages. In each, threads that follow each other read vec4s that follow each other. A seventeenth coordinate and a few
// spare vec4s spread the writes over the banks.
const uint START_B = 17 * TILE_M / 4, PITCH = (17 * (TILE_M + TILE_N) / 4 + 7) / 8 * 8 + (TILE_K < 8 ? 8 / TILE_K : 1);
shared vec4 tiles[max(STAGES * TILE_K * PITCH, 4 * WORKERS)];

uint place_a(uint k, uint p, uint quad) { return k * PITCH + (quad / DOWN * 17 + p) * DOWN + quad % DOWN; }
uint place_b(uint k, uint p, uint quad) { return k * PITCH + START_B + (quad / ACROSS * 17 + p) * ACROSS + quad % ACROSS; }

void share_b(uint k, uint column, mat4 values) {
  [[unroll]] for (uint p = 0; p < 16; p++) tiles[place_b(k, 0, column / 4) + p * ACROSS][column % 4] = values[p / 4][p % 4];
}

// Four neighbouring threads sit in a square, so each pair reads the same address, which halves the time of a read.
uvec2 seat(uint n) { return uvec2(n / (2 * ACROSS) * 2 + n / 2 % 2, n / 4 % (ACROSS / 2) * 2 + n % 2); }

// The loaders are the last threads. They load `count` things, and this is whether one has an n-th.
#define loader (thread - (THREADS - LOADERS))
bool is_loaded(uint n, uint count) { return count % LOADERS == 0 || n < count; }

uvec2 tile_corner() {
  uint down = ceil_div(rows, TILE_M);
  return uvec2(workgroup.x % down * TILE_M, workgroup.x / down * TILE_N);
}

void run_products() {
  uvec2 corner = tile_corner(), own = seat(thread % SEATS);
  uint first = workgroup.y * span, end = min(depth, first + span), p = thread / SEATS;
  uint a = place_a(0, p, own.x), b = place_b(0, p, own.y);
  vec4 sums[EACH_M * QUADS_N];
  [[unroll]] for (uint s = 0; s < EACH_M * QUADS_N; s++) sums[s] = vec4(0);

  // A step is loaded in one turn of this loop, shared in the next, and with two stages multiplied in the one after.
  uint steps = ceil_div(end - first, TILE_K);
  bool loads = STAGES == 1 || thread >= WORKERS, works = STAGES == 1 || thread < WORKERS;
  [[dont_unroll]] for (uint turn = 0; turn < steps + STAGES; turn++) {
    if (loads && turn - 1 < steps) share((turn - 1) % STAGES);
    if (STAGES == 1) barrier();
    if (loads && turn < steps) prefetch(corner, first + turn * TILE_K);
    if (works && turn >= STAGES) {
      uint start = turn % STAGES * TILE_K * PITCH;
      UNROLLED for (uint k = 0; k < TILE_K; k++) {
        vec4 u[QUADS_M], v[QUADS_N];
        [[unroll]] for (uint i = 0; i < QUADS_M; i++) u[i] = tiles[start + a + k * PITCH + i * 17 * DOWN];
        [[unroll]] for (uint j = 0; j < QUADS_N; j++) v[j] = tiles[start + b + k * PITCH + j * 17 * ACROSS];
        [[unroll]] for (uint s = 0; s < EACH_M * QUADS_N; s++)
          sums[s] = fma(vec4(u[s / QUADS_N / 4][s / QUADS_N % 4]), v[s % QUADS_N], sums[s]);
      }
    }
    barrier();
  }

  // In each round a thread hands in 4 x 4 sums of its own product, and takes one sum of each of the sixteen.
  uvec2 giver = seat(thread / 4 % SEATS);
  [[dont_unroll]] for (uint round = 0; round < QUADS_M * QUADS_N; round++) {
    uint i = round / QUADS_N, j = round % QUADS_N;
    if (round > 0) barrier();
    [[unroll]] for (uint r = 0; r < QUADS_M * QUADS_N; r++)  // sums indexed by a variable would leave the registers
      if (works && r == round)
        [[unroll]] for (uint e = 0; e < 4; e++)
          tiles[(4 * p + e) * SEATS + thread % SEATS] = sums[(r / QUADS_N * 4 + e) * QUADS_N + r % QUADS_N];
    barrier();
    uint row = corner.x + 4 * (i * DOWN + giver.x) + thread / (4 * SEATS);
    uint column = corner.y + 4 * (j * ACROSS + giver.y) + thread % 4;
    if (works && (rows % TILE_M == 0 || row < rows) && (columns % TILE_N == 0 || column < columns)) {
      mat4 taken;
      [[unroll]] for (uint q = 0; q < 16; q++) taken[q / 4][q % 4] = tiles[4 * q * SEATS + thread / 4][thread % 4];
      emit(row, column, taken);
    }
  }
}

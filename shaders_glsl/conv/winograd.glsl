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
// makes a TILE_M x TILE_N tile of all sixteen, and a thread keeps THREAD_M x THREAD_N sums of one. The transforms happen on
// the way into and out of shared memory. A mat4 here is indexed [y][x].
layout(local_size_x = THREADS) in;

#include "conv/sizes.glsl"

constant uint batches, rows, columns, depth, splits, span;
input reused float x[images * batches * channels * height * width];  // one index, so that sixteen loads share its sum

// The including shader loads a step of the depth into registers, writes it transformed into shared memory, and
// takes the sixteen finished sums of one row and column.
void prefetch(uvec2 corner, uint k);
void share();
void emit(uint row, uint column, mat4 sums);

mat4 inputs_under(Block block, uint channel) {
  mat4 d;
  uint y = 2 * block.row + top, x = 2 * block.column + left, plane = (block.image * batches + workgroup.z) * channels + channel;
  uint first = (plane * height + y) * width + x;
  bool exists = all(lessThan(uvec2(block.image, channel), uvec2(images, channels)));
  [[unroll]] for (uint p = 0; p < 16; p++) {
    bool on_image = all(bvec3(exists, y + p / 4 < height, x + p % 4 < width));
    d[p / 4][p % 4] = on_image ? load_x(first + (p / 4 * width + p % 4)) : 0;
  }
  return d;
}

mat4 times_bt(mat4 d) { return mat4(d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]); }
mat4 transformed_inputs(mat4 d) { return transpose(times_bt(transpose(times_bt(d)))); }

const uint DOWN = TILE_M / THREAD_M, ACROSS = TILE_N / THREAD_N, SEATS = DOWN * ACROSS;  // the threads of one product
const uint QUADS_M = THREAD_M / 4, QUADS_N = THREAD_N / 4;

// For each k, threads that follow each other read vec4s that follow each other. A seventeenth coordinate and a few
// spare vec4s spread the writes over the banks.
const uint START_B = 17 * TILE_M / 4, PITCH = (17 * (TILE_M + TILE_N) / 4 + 7) / 8 * 8 + (TILE_K < 8 ? 8 / TILE_K : 1);
shared vec4 tiles[max(TILE_K * PITCH, 4 * THREADS)];

uint place_a(uint k, uint p, uint quad) { return k * PITCH + (quad / DOWN * 17 + p) * DOWN + quad % DOWN; }
uint place_b(uint k, uint p, uint quad) { return k * PITCH + START_B + (quad / ACROSS * 17 + p) * ACROSS + quad % ACROSS; }

void share_b(uint k, uint column, mat4 values) {
  [[unroll]] for (uint p = 0; p < 16; p++) tiles[place_b(k, 0, column / 4) + p * ACROSS][column % 4] = values[p / 4][p % 4];
}

// Four neighbouring threads sit in a square, so each pair reads the same address, which halves the time of a read.
uvec2 seat(uint n) { return uvec2(n / (2 * ACROSS) * 2 + n / 2 % 2, n / 4 % (ACROSS / 2) * 2 + n % 2); }

// A workgroup loads `count` things, and this is whether a thread has an n-th.
bool is_loaded(uint n, uint count) { return count % THREADS == 0 || n < count; }

uvec2 tile_corner() {
  uint down = ceil_div(rows, TILE_M);
  return uvec2(workgroup.x % down * TILE_M, workgroup.x / down * TILE_N);
}

void run_products() {
  uvec2 corner = tile_corner(), own = seat(thread % SEATS);
  uint first = workgroup.y * span, end = min(depth, first + span), p = thread / SEATS;
  uint a = place_a(0, p, own.x), b = place_b(0, p, own.y);
  vec4 sums[THREAD_M * QUADS_N];
  [[unroll]] for (uint s = 0; s < THREAD_M * QUADS_N; s++) sums[s] = vec4(0);

  prefetch(corner, first);
  [[dont_unroll]] for (uint done = first; done < end; done += TILE_K) {
    share();
    barrier();
    if (done + TILE_K < end) prefetch(corner, done + TILE_K);
    UNROLLED for (uint k = 0; k < TILE_K; k++) {
      vec4 u[QUADS_M], v[QUADS_N];
      [[unroll]] for (uint i = 0; i < QUADS_M; i++) u[i] = tiles[a + k * PITCH + i * 17 * DOWN];
      [[unroll]] for (uint j = 0; j < QUADS_N; j++) v[j] = tiles[b + k * PITCH + j * 17 * ACROSS];
      [[unroll]] for (uint s = 0; s < THREAD_M * QUADS_N; s++)
        sums[s] = fma(vec4(u[s / QUADS_N / 4][s / QUADS_N % 4]), v[s % QUADS_N], sums[s]);
    }
    barrier();
  }

  // In each round a thread hands in 4 x 4 sums of its own product, and takes one sum of each of the sixteen.
  uvec2 giver = seat(thread / 4 % SEATS);
  [[dont_unroll]] for (uint round = 0; round < QUADS_M * QUADS_N; round++) {
    uint i = round / QUADS_N, j = round % QUADS_N;
    if (round > 0) barrier();
    [[unroll]] for (uint r = 0; r < QUADS_M * QUADS_N; r++)  // sums indexed by a variable would leave the registers
      if (r == round)
        [[unroll]] for (uint e = 0; e < 4; e++)
          tiles[(4 * p + e) * SEATS + thread % SEATS] = sums[(r / QUADS_N * 4 + e) * QUADS_N + r % QUADS_N];
    barrier();
    mat4 taken;
    [[unroll]] for (uint q = 0; q < 16; q++) taken[q / 4][q % 4] = tiles[4 * q * SEATS + thread / 4][thread % 4];
    uint row = corner.x + 4 * (i * DOWN + giver.x) + thread / (4 * SEATS);
    uint column = corner.y + 4 * (j * ACROSS + giver.y) + thread % 4;
    if ((rows % TILE_M == 0 || row < rows) && (columns % TILE_N == 0 || column < columns)) emit(row, column, taken);
  }
}

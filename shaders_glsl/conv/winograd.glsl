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
// The `*` is element-wise, so the sum is sixteen GEMMs, one for each of the 4 x 4 coordinates. A workgroup makes a
// TILE_M x TILE_N tile of all sixteen, and a thread accumulates a thread tile of THREAD_M x THREAD_N of one. The
// transforms happen on the way into and out of shared memory. Split-K is as in matmul/gemm.glsl. A mat4 is indexed [y][x].
layout(local_size_x = THREADS) in;

#include "conv/sizes.glsl"

constant uint batches, M, N, K, split_k, k_per_split;
input reused float x[images * batches * channels * height * width];  // one index, so that sixteen loads share its sum

// The including shader loads a K tile into registers, stores it transformed to shared memory, and in its epilogue
// takes the sixteen finished sums of one row and column.
void load_global(uvec2 corner, uint k);
void store_shared();
void emit(uint row, uint column, mat4 sums);

mat4 inputs_under(Block block, uint channel) {
  mat4 d;
  uint y = 2 * block.row + top, x = 2 * block.column + left;
  uint plane = (block.image * batches + workgroup.z) * channels + channel;
  uint first = (plane * height + y) * width + x;
  bool in_bounds = all(lessThan(uvec2(block.image, channel), uvec2(images, channels)));
  [[unroll]] for (uint p = 0; p < 16; p++) {
    bool on_image = all(bvec3(in_bounds, y + p / 4 < height, x + p % 4 < width));
    d[p / 4][p % 4] = on_image ? load_x(first + (p / 4 * width + p % 4)) : 0;
  }
  return d;
}

mat4 times_bt(mat4 d) { return mat4(d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]); }
mat4 transformed_inputs(mat4 d) { return transpose(times_bt(transpose(times_bt(d)))); }

const uint THREADS_M = TILE_M / THREAD_M, THREADS_N = TILE_N / THREAD_N;
const uint GEMM_THREADS = THREADS_M * THREADS_N;  // of one of the sixteen
const uint VECTORS_M = THREAD_M / 4, VECTORS_N = THREAD_N / 4;

// For each k, threads that follow each other read vec4s that follow each other. A seventeenth coordinate and a few
// spare vec4s keep the stores free of bank conflicts.
const uint START_B = 17 * TILE_M / 4, PITCH = (17 * (TILE_M + TILE_N) / 4 + 7) / 8 * 8 + (TILE_K < 8 ? 8 / TILE_K : 1);
shared vec4 tiles[max(TILE_K * PITCH, 4 * THREADS)];

uint place_a(uint k, uint p, uint vector) {
  return k * PITCH + (vector / THREADS_M * 17 + p) * THREADS_M + vector % THREADS_M;
}
uint place_b(uint k, uint p, uint vector) {
  return k * PITCH + START_B + (vector / THREADS_N * 17 + p) * THREADS_N + vector % THREADS_N;
}

void store_b(uint k, uint column, mat4 values) {
  [[unroll]] for (uint p = 0; p < 16; p++)
    tiles[place_b(k, 0, column / 4) + p * THREADS_N][column % 4] = values[p / 4][p % 4];
}

// The thread mapping. Four neighbours form a square, so each pair reads the same address, which halves a read's time.
uvec2 thread_position(uint n) {
  return uvec2(n / (2 * THREADS_N) * 2 + n / 2 % 2, n / 4 % (THREADS_N / 2) * 2 + n % 2);
}

// Whether the n-th of a workgroup's `count` loads exists.
bool copy_in_bounds(uint n, uint count) { return count % THREADS == 0 || n < count; }

uvec2 tile_corner() {
  uint tiles_m = ceil_div(M, TILE_M);
  return uvec2(workgroup.x % tiles_m * TILE_M, workgroup.x / tiles_m * TILE_N);
}

void run_gemms() {
  uvec2 corner = tile_corner(), own = thread_position(thread % GEMM_THREADS);
  uint first = workgroup.y * k_per_split, end = min(K, first + k_per_split), p = thread / GEMM_THREADS;
  uint a = place_a(0, p, own.x), b = place_b(0, p, own.y);
  vec4 sums[THREAD_M * VECTORS_N];
  [[unroll]] for (uint s = 0; s < THREAD_M * VECTORS_N; s++) sums[s] = vec4(0);

  load_global(corner, first);
  [[dont_unroll]] for (uint done = first; done < end; done += TILE_K) {
    store_shared();
    barrier();
    if (done + TILE_K < end) load_global(corner, done + TILE_K);
    UNROLLED for (uint k = 0; k < TILE_K; k++) {
      vec4 u[VECTORS_M], v[VECTORS_N];
      [[unroll]] for (uint i = 0; i < VECTORS_M; i++) u[i] = tiles[a + k * PITCH + i * 17 * THREADS_M];
      [[unroll]] for (uint j = 0; j < VECTORS_N; j++) v[j] = tiles[b + k * PITCH + j * 17 * THREADS_N];
      [[unroll]] for (uint s = 0; s < THREAD_M * VECTORS_N; s++)
        sums[s] = fma(vec4(u[s / VECTORS_N / 4][s / VECTORS_N % 4]), v[s % VECTORS_N], sums[s]);
    }
    barrier();
  }

  // In each round a thread hands in 4 x 4 sums of its own GEMM, and takes one sum of each of the sixteen.
  uvec2 source = thread_position(thread / 4 % GEMM_THREADS);
  [[dont_unroll]] for (uint round = 0; round < VECTORS_M * VECTORS_N; round++) {
    uint i = round / VECTORS_N, j = round % VECTORS_N;
    if (round > 0) barrier();
    [[unroll]] for (uint r = 0; r < VECTORS_M * VECTORS_N; r++)  // sums indexed by a variable would leave the registers
      if (r == round)
        [[unroll]] for (uint e = 0; e < 4; e++)
          tiles[(4 * p + e) * GEMM_THREADS + thread % GEMM_THREADS] = sums[(r / VECTORS_N * 4 + e) * VECTORS_N + r % VECTORS_N];
    barrier();
    mat4 taken;
    [[unroll]] for (uint q = 0; q < 16; q++) taken[q / 4][q % 4] = tiles[4 * q * GEMM_THREADS + thread / 4][thread % 4];
    uint row = corner.x + 4 * (i * THREADS_M + source.x) + thread / (4 * GEMM_THREADS);
    uint column = corner.y + 4 * (j * THREADS_N + source.y) + thread % 4;
    if ((M % TILE_M == 0 || row < M) && (N % TILE_N == 0 || column < N)) emit(row, column, taken);
  }
}

// weight_gradient[filter, spot, channel] = sum over places of g[place, filter] * tile[place + offset_of(spot), channel]
// The bias's gradient comes along, as the product of g with a matrix of ones.
//
// A workgroup makes TILE_M filters, TILE_N channels and TILE_SPOTS spots from `span` tiles of halo.glsl, and a
// reduction adds these `splits` afterwards. Each subgroup owns EACH_M filters, EACH_N channels and EACH_SPOTS spots.
#include "conv/halo.glsl"

constant uint splits, span, tile_count;
input reused float g[images][batches * rows][out_height * out_width];
output float c[splits][batches][rows][KERNEL_H * KERNEL_W][channels];
output float row_sums[splits][batches][rows];

GATHER(gradients, load_g, rows, out_width)

const uint DOWN = EACH_M / MMA_M, ACROSS = EACH_N / MMA_N;  // the matrices of one subgroup, for each spot

// Memory holds packs of eight halves. An odd number of packs a line spreads the lines over the banks.
const uint PITCH_A = TILE_M / 8 | 1, PITCH_B = TILE_N / 8 | 1, START_B = PLACES * PITCH_A;
const uint COUNT_A = PLACES * TILE_M / 8, LOADS_A = (COUNT_A + THREADS - 1) / THREADS;
const uint COUNT_B = STAGED * TILE_N / 8, LOADS_B = (COUNT_B + THREADS - 1) / THREADS;
// At the end each subgroup passes its sums through the same memory, a matrix at a time.
const uint QUADS = MMA_M * MMA_N / 4;
shared uvec4 tiles[max(START_B + STAGED * PITCH_B, SUBGROUPS * QUADS)];

MatrixSum sums[EACH_SPOTS][DOWN][ACROSS], totals[DOWN];
uvec4 next_a[LOADS_A], next_b[LOADS_B];
uvec3 corner, own;  // the first filter, channel and spot: the workgroup's, and the subgroup's from there

uvec3 digits(uint n, uint first, uint second) { return uvec3(n % first, n / first % second, n / (first * second)); }

void prefetch(uint tile) {
  [[unroll]] for (uint l = 0; l < LOADS_A; l++) {
    uint n = turn(l, COUNT_A), place = n % PLACES;
    next_a[l] = gradients(output_at(tile, place / pitch, place % pitch), corner.x + n / PLACES * 8);
  }
  [[unroll]] for (uint l = 0; l < LOADS_B; l++) {
    uint n = turn(l, COUNT_B);
    next_b[l] = inputs(input_at(tile, n % STAGED), corner.y + n / STAGED * 8);
  }
}

void share() {
  [[unroll]] for (uint l = 0; l < LOADS_A; l++) {
    uint n = turn(l, COUNT_A);
    if (has_turn(l, COUNT_A)) tiles[n % PLACES * PITCH_A + n / PLACES] = next_a[l];
  }
  [[unroll]] for (uint l = 0; l < LOADS_B; l++) {
    uint n = turn(l, COUNT_B);
    if (has_turn(l, COUNT_B)) tiles[START_B + n % STAGED * PITCH_B + n / STAGED] = next_b[l];
  }
  barrier();
}

void multiply() {
  UNROLLED for (uint place = 0; place < PLACES; place += MMA_K) {
    MatrixA by_filter[DOWN];
    [[unroll]] for (uint i = 0; i < DOWN; i++) {
      coopMatLoad(by_filter[i], tiles, place * PITCH_A + (own.x + i * MMA_M) / 8, PITCH_A, COLUMN_MAJOR);
      if (has_row_sums) totals[i] = coopMatMulAdd(by_filter[i], MatrixB(1.0), totals[i]);
    }
    [[unroll]] for (uint s = 0; s < EACH_SPOTS * ACROSS; s++) {
      MatrixB values;
      uint j = s % ACROSS, offset = offset_of(min(corner.z + own.z + s / ACROSS, SPOTS - 1));
      coopMatLoad(values, tiles, START_B + (place + offset) * PITCH_B + (own.y + j * MMA_N) / 8, PITCH_B, ROW_MAJOR);
      [[unroll]] for (uint i = 0; i < DOWN; i++)
        sums[s / ACROSS][i][j] = coopMatMulAdd(by_filter[i], values, sums[s / ACROSS][i][j]);
    }
  }
  barrier();
}

// Which lane holds which element of a cooperative matrix is the driver's secret. Shared memory sorts them out.
void write_matrix(MatrixSum matrix, uvec3 first, bool is_bias) {
  subgroupBarrier();
  coopMatStore(matrix, tiles, gl_SubgroupID * QUADS, MMA_N / 4, ROW_MAJOR);
  subgroupBarrier();
  UNROLLED for (uint done = 0; done < QUADS; done += SUBGROUP_SIZE) {
    uint n = done + gl_SubgroupInvocationID;
    uvec3 at = first + uvec3(n / (MMA_N / 4), n % (MMA_N / 4) * 4, 0);
    if (n >= QUADS || any(greaterThanEqual(at, uvec3(rows, channels, SPOTS)))) continue;
    vec4 values = uintBitsToFloat(tiles[gl_SubgroupID * QUADS + n]);
    if (!is_bias) store4_c(workgroup.y, workgroup.z, at.x, at.z, at.y, values);
    else if (at.yz == uvec2(0)) store_row_sums(workgroup.y, workgroup.z, at.x, values.x);
  }
}

void main() {
  corner = digits(workgroup.x, ceil_div(rows, TILE_M), ceil_div(channels, TILE_N)) * uvec3(TILE_M, TILE_N, TILE_SPOTS);
  own = digits(gl_SubgroupID, TILE_M / EACH_M, TILE_N / EACH_N) * uvec3(EACH_M, EACH_N, EACH_SPOTS);
  if (TILE_SPOTS == SPOTS) corner.z = 0;  // which the compiler cannot know
  if (TILE_SPOTS == EACH_SPOTS) own.z = 0;
  [[unroll]] for (uint i = 0; i < DOWN; i++) {
    totals[i] = MatrixSum(0.0);
    [[unroll]] for (uint s = 0; s < EACH_SPOTS * ACROSS; s++) sums[s / ACROSS][i][s % ACROSS] = MatrixSum(0.0);
  }

  uint first = workgroup.y * span, end = min(tile_count, first + span);
  prefetch(first);
  share();
  [[dont_unroll]] for (uint tile = first + 1; tile < end; tile++) {
    prefetch(tile);
    multiply();
    share();
  }
  multiply();

  [[unroll]] for (uint i = 0; i < DOWN; i++) {
    [[unroll]] for (uint s = 0; s < EACH_SPOTS * ACROSS; s++)
      write_matrix(sums[s / ACROSS][i][s % ACROSS], corner + own + uvec3(i * MMA_M, s % ACROSS * MMA_N, s / ACROSS), false);
    if (has_row_sums) write_matrix(totals[i], corner + own + uvec3(i * MMA_M, 0, 0), true);
  }
}

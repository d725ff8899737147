// Convolutions of stride 1 on cooperative matrices (tensor cores). A tile of the input, with the halo that its windows
// reach, is stored to shared memory once, channels innermost. Each filter tap is then a GEMM on that tile, at an offset.
//
// The images are stacked, one every `period` lines, with their padding between them. A tile is tile_h x tile_w
// outputs of that stack, and its PLACES count along lines of `pitch`; with the halo there are STAGED. The places that
// are no output are computed all the same, which keeps the offsets fixed, and are then dropped.
#include "matrix_types.glsl"
layout(local_size_x = THREADS) in;

#include "conv/sizes.glsl"

constant uint batches, M, period, tile_h, tile_w, pitch;
input reused float x[images][batches * channels][height * width];

const uint SUBGROUPS = THREADS / SUBGROUP_SIZE;

// A negative dilation flips the filter.
uint along(uint tap, uint kernel, int dilation) { return (dilation < 0 ? kernel - 1 - tap : tap) * abs(dilation); }
uint offset_of(uint dy, uint dx) {
  return along(dy, KERNEL_H, DILATION_H) * pitch + along(dx, KERNEL_W, DILATION_W);
}

struct Pixel { uint image, y, x; bool in_bounds; };

Pixel in_stack(uint tile, uint dy, uint dx, ivec2 shift, uvec2 size) {
  uint strips = ceil_div(out_width, tile_w), line = tile / strips * tile_h + dy;
  uvec3 at = uvec3(line / period, line % period + shift.x, tile % strips * tile_w + dx + shift.y);
  return Pixel(at.x, at.y, at.z, all(lessThan(at, uvec3(images, size))));
}

Pixel input_at(uint tile, uint place) {
  return in_stack(tile, place / pitch, place % pitch, ivec2(top, left), uvec2(height, width));
}

Pixel output_at(uint tile, uint dy, uint dx) {
  Pixel pixel = in_stack(tile, dy, dx, ivec2(0), uvec2(out_height, out_width));
  pixel.in_bounds = all(bvec3(pixel.in_bounds, dy < tile_h, dx < tile_w));
  return pixel;
}

// Two values that came from halves, which therefore need no rounding.
uint pair(float low, float high) {
  return IS_BFLOAT16 != 0 ? floatBitsToUint(low) >> 16 | floatBitsToUint(high) : packHalf2x16(vec2(low, high));
}

// Defines a function that brings COUNT places of a tile into `tiles`, each as PACKS packs of eight channels. With few
// threads, each takes several packs of one place at once. An odd PITCH avoids bank conflicts.
#define STAGING(name, load, count, line_width, pixel_at, COUNT, PACKS, START, PITCH)              \
  void name(uint tile, uint first_channel) {                                                      \
    const uint EACH = min(PACKS, COUNT * PACKS <= THREADS ? 1 : COUNT * PACKS <= 2 * THREADS ? 2 : 4); \
    [[dont_unroll]] for (uint n = thread; n < COUNT * (PACKS / EACH); n += THREADS) {             \
      uint place = n % COUNT, pack = n / COUNT * EACH, first = first_channel + 8 * pack;          \
      Pixel pixel = pixel_at(tile, place);                                                        \
      float v[8 * EACH];                                                                          \
      [[unroll]] for (uint e = 0; e < 8 * EACH; e++) v[e] = 0;                                    \
      if (pixel.in_bounds && first < count)                                                       \
        [[unroll]] for (uint e = 0; e < 8 * EACH; e++)                                            \
          if (count % (8 * EACH) == 0 || first + e < count)                                       \
            v[e] = load(pixel.image, workgroup.z * count + first + e, pixel.y * line_width + pixel.x); \
      [[unroll]] for (uint e = 0; e < 8 * EACH; e += 8)                                           \
        tiles[START + place * PITCH + pack + e / 8] =                                             \
            uvec4(pair(v[e], v[e + 1]), pair(v[e + 2], v[e + 3]), pair(v[e + 4], v[e + 5]), pair(v[e + 6], v[e + 7])); \
    }                                                                                             \
  }

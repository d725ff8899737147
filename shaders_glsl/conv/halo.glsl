// Convolutions of stride 1 on matrix units. A tile of the input, with the halo that its windows reach, is brought
// into shared memory once, channels innermost. Every spot of the kernel then reads the same tile at its own offset.
//
// The images are stacked, one every `period` lines, with their padding between them. A tile is tile_h x tile_w
// outputs of that stack, and its `places` count along lines of `pitch`. The places that are no output are computed
// all the same, which keeps the offsets fixed, and are then dropped.
#include "matrix_types.glsl"
layout(local_size_x = THREADS) in;

#include "conv/sizes.glsl"

constant uint batches, rows, period, tile_h, tile_w, pitch;
input reused float x[images][batches * channels][height * width];

const uint SUBGROUPS = THREADS / SUBGROUP_SIZE;

// A negative dilation walks the window backwards.
uint along(uint spot, uint kernel, int dilation) { return (dilation < 0 ? kernel - 1 - spot : spot) * abs(dilation); }
uint offset_of(uint spot) {
  return along(spot / KERNEL_W, KERNEL_H, DILATION_H) * pitch + along(spot % KERNEL_W, KERNEL_W, DILATION_W);
}

struct Pixel { uint image, y, x; bool exists; };

Pixel in_stack(uint tile, uint down, uint across, ivec2 shift, uvec2 size) {
  uint strips = ceil_div(out_width, tile_w), line = tile / strips * tile_h + down;
  uvec3 at = uvec3(line / period, line % period + shift.x, tile % strips * tile_w + across + shift.y);
  return Pixel(at.x, at.y, at.z, all(lessThan(at, uvec3(images, size))));
}

Pixel input_at(uint tile, uint place) {
  return in_stack(tile, place / pitch, place % pitch, ivec2(top, left), uvec2(height, width));
}

Pixel output_at(uint tile, uint down, uint across) {
  Pixel pixel = in_stack(tile, down, across, ivec2(0), uvec2(out_height, out_width));
  pixel.exists = all(bvec3(pixel.exists, down < tile_h, across < tile_w));
  return pixel;
}

// Two values that came from halves, which therefore need no rounding.
uint pair(float low, float high) {
  return IS_BFLOAT16 != 0 ? floatBitsToUint(low) >> 16 | floatBitsToUint(high) : packHalf2x16(vec2(low, high));
}

// Defines a function that gives eight neighbouring channels of a pixel, or zeros. It loads from a safe address and
// chooses afterwards, because loads that no branch separates are all in flight together.
#define GATHER(name, load, count, line_width)                                                  \
  uvec4 name(Pixel pixel, uint channel) {                                                      \
    bool exists = all(bvec2(pixel.exists, channel < count));                                   \
    uint image = exists ? pixel.image : 0, position = exists ? pixel.y * line_width + pixel.x : 0; \
    uint first = exists ? channel : 0;                                                         \
    float v[8];                                                                                \
    [[unroll]] for (uint e = 0; e < 8; e++) {                                                  \
      bool within = count % 8 == 0 || first + e < count;                                       \
      float value = load(image, workgroup.z * count + first + (within ? e : 0), position);     \
      v[e] = within ? value : 0;                                                               \
    }                                                                                          \
    uvec4 pack = uvec4(pair(v[0], v[1]), pair(v[2], v[3]), pair(v[4], v[5]), pair(v[6], v[7])); \
    return mix(uvec4(0), pack, bvec4(exists));                                                 \
  }

GATHER(inputs, load_x, channels, width)

// A thread's l-th of `count` loads. Threads that have no such load repeat the last one.
uint turn(uint l, uint count) { return count % THREADS == 0 ? thread + l * THREADS : min(thread + l * THREADS, count - 1); }
bool has_turn(uint l, uint count) { return count % THREADS == 0 || thread + l * THREADS < count; }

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
input reused float x[images][height][width][batches][channels];

const uint SUBGROUPS = THREADS / SUBGROUP_SIZE, PARTS = IN_PARTS + 1;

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

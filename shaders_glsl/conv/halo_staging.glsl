// Brings the images of halo.glsl into `tiles`, from either layout. A place has PACKS packs of eight channels, and after
// them their low parts, if there are any. An odd PITCH avoids bank conflicts.
#include "packs.glsl"

// The place and the pack that a thread takes as its e-th of `each` in one turn. Neighbouring threads read neighbouring
// memory: the packs of one place if the images lie `channels_last`, and otherwise the same pack of successive places.
uvec2 staging_position(bool channels_last, uint turn, uint e, uint each, uint places, uint packs) {
  uint n = thread + THREADS * (channels_last ? turn * each + e : turn);
  return channels_last ? uvec2(n / packs, n % packs) : uvec2(n % places, n / places * each + e);
}

#if IN_PARTS
#define LOAD_PACK(load4, load8, at, count) \
  as_pack(load4(at.x, at.y, at.z, workgroup.z, at.w), \
          count % 8 == 0 || at.w + 4 < count ? load4(at.x, at.y, at.z, workgroup.z, at.w + 4) : vec4(0))
#else
#define LOAD_PACK(load4, load8, at, count) load8(at.x, at.y, at.z, workgroup.z, at.w)
#endif

// Defines a function that stages COUNT places of a tile. The padding loads element 0 and then drops it, so that no branch
// stands between a turn's loads, and they are in flight together.
#define STAGING(name, load4, load8, count, pixel_at, LAST, COUNT, PACKS, START, PITCH)                            \
  void name(uint tile, uint first_channel) {                                                                      \
    const uint OWN = (COUNT * PACKS + THREADS - 1) / THREADS;                                                     \
    const uint EACH = FEW_REGISTERS != 0 ? 1 : LAST != 0 ? min(OWN, 6 / PARTS) : min(PACKS, OWN > 2 ? 4 : OWN);   \
    [[dont_unroll]] for (uint turn = 0; turn * EACH < OWN; turn++) {                                              \
      Pack packs[EACH];                                                                                           \
      [[unroll]] for (uint e = 0; e < EACH; e++) {                                                                \
        uvec2 own = staging_position(LAST != 0, turn, e, EACH, COUNT, PACKS);                                     \
        Pixel pixel = pixel_at(tile, own.x);                                                                      \
        uint channel = first_channel + 8 * own.y;                                                                 \
        bool is_there = all(bvec4(pixel.in_bounds, channel < count, own.x < COUNT, own.y < PACKS));               \
        uvec4 at = is_there ? uvec4(pixel.image, pixel.y, pixel.x, channel) : uvec4(0);                           \
        Pack loaded = LOAD_PACK(load4, load8, at, count);                                                         \
        packs[e] = is_there ? loaded : Pack(0);                                                                   \
      }                                                                                                           \
      [[unroll]] for (uint e = 0; e < EACH; e++) {                                                                \
        uvec2 own = staging_position(LAST != 0, turn, e, EACH, COUNT, PACKS);                                     \
        if (own.x < COUNT && own.y < PACKS) store_pack(START + own.x * PITCH + own.y, PACKS, packs[e]);           \
      }                                                                                                           \
    }                                                                                                             \
  }

// sum += a b, where each has PARTS parts.
#if IN_PARTS
#define MULTIPLY_ADD(a, b, sum) sum = coopMatMulAdd(a[0], b[0], coopMatMulAdd(a[0], b[1], coopMatMulAdd(a[1], b[0], sum)))
#else
#define MULTIPLY_ADD(a, b, sum) sum = coopMatMulAdd(a[0], b[0], sum)
#endif
#define FOR_EACH_PART [[unroll]] for (uint part = 0; part < PARTS; part++)

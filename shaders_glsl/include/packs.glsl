// A Pack is eight elements on their way from global memory into `tiles`, where eight halves are a uvec4.
//
// IN_PARTS, the elements are float32, and each is stored as the sum of two halves. A product takes three multiplications:
//
//   a b = (a_high + a_low) (b_high + b_low) = a_high b_high + a_high b_low + a_low b_high + a term too small to count
#if IN_PARTS
#define Pack mat2x4
Pack as_pack(vec4 first, vec4 second) { return Pack(first, second); }

// The high halves of four numbers, and then the low ones.
uvec4 split(vec4 x) {
#if IS_BFLOAT16  // on the bits, which is quicker. The low part is truncated, so an infinity or a NaN leaves a NaN there.
  uvec4 high = (floatBitsToUint(x) + 0x8000u) & 0xFFFF0000u, low = floatBitsToUint(x - uintBitsToFloat(high));
  return uvec4(high.xz >> 16 | high.yw, low.xz >> 16 | low.yw & 0xFFFF0000u);
#else
  vec4 high = EACH1(vec4, nearest_float16, x);
  return uvec4(pack4_half(high), pack4_half(x - high));
#endif
}

// The low parts go `gap` further on.
void store_pack(uint index, uint gap, Pack pack) {
  uvec4 first = split(pack[0]), second = split(pack[1]);
  tiles[index] = uvec4(first.xy, second.xy), tiles[index + gap] = uvec4(first.zw, second.zw);
}
#else
#define Pack uvec4
Pack as_pack(vec4 first, vec4 second) { return Pack(pack4_half(first), pack4_half(second)); }
void store_pack(uint index, uint gap, Pack pack) { tiles[index] = pack; }
#endif

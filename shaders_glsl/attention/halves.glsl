// How flash.glsl holds its operands for cooperative matrices: in packs of eight halves.
#include "matrix_types.glsl"

#define PACK_OF(four, eight) eight
uvec4 as_pack(uvec4 halves) { return halves; }
#if IS_BFLOAT16
vec4 vector_of(uvec4 pack, uint i) { return unpack4_bfloat16(i == 0 ? pack.xy : pack.zw); }
// A conversion may truncate. So x is rounded first, by adding a multiple of it that pushes its low 16 bits out.
float rounded(float x) {
  precise float high = fma(x, -65536.0, x * 65537.0);
  return high;
}
half nearest_half(float x) { return half(rounded(x)); }
uvec2 nearest_halves(vec4 values) {
  uvec4 bits = floatBitsToUint(EACH1(vec4, rounded, values));
  return bits.xz >> 16 | bits.yw & 0xFFFF0000u;
}
#else
vec4 vector_of(uvec4 pack, uint i) { return unpack4_float16(i == 0 ? pack.xy : pack.zw); }
half nearest_half(float x) { return half(CONVERSIONS_ROUND ? x : nearest_float16(x)); }
uvec2 nearest_halves(vec4 values) { return pack4_float16(values); }
#endif
void set_vector(inout uvec4 pack, uint i, vec4 values) {
  if (i == 0) pack.xy = nearest_halves(values);
  else pack.zw = nearest_halves(values);
}

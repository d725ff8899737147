// Comes before every built-in shader: extensions, special values and the storage formats.
#extension GL_EXT_control_flow_attributes : require
#if HAS_STORAGE16
#extension GL_EXT_shader_16bit_storage : require
#endif
#if HAS_STORAGE8
#extension GL_EXT_shader_8bit_storage : require
#endif
#if HAS_FLOAT16
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif
#if SUBGROUP_SIZE
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
// Numbered so that neighbouring threads are neighbouring lanes, which Vulkan does not promise of the built-in index.
#define thread (gl_SubgroupID * SUBGROUP_SIZE + gl_SubgroupInvocationID)
#else
#define thread gl_LocalInvocationIndex
#endif
#define CONVERSIONS_ROUND (HAS_FLOAT16 != 0 && HAS_ROUND_FLOAT16 != 0)
#if HAS_PRESERVE_NAN || CONVERSIONS_ROUND
#extension GL_EXT_spirv_intrinsics : require
#endif
#if HAS_PRESERVE_NAN
// SignedZeroInfNanPreserve: without it a compiler may assume that no value is ever NaN or infinite.
spirv_execution_mode(capabilities = [4466], 4461, 32);
#endif
#if CONVERSIONS_ROUND
// RoundingModeRTE: without it some devices truncate to float16. An overflow then gives 65504, which no loss scale sees.
spirv_execution_mode(capabilities = [4467], 4462, 16);
#endif

#define INFINITY uintBitsToFloat(0x7F800000u)
#define NAN uintBitsToFloat(0x7FC00000u)

// Tests on the bits, which no optimiser removes. Where NaN is safe anyway, its test can join a comparison for free.
#if HAS_PRESERVE_NAN && !IS_SOFTWARE
bool is_nan(float x) { return isnan(x); }
#else
bool is_nan(float x) { return (floatBitsToUint(x) & 0x7FFFFFFFu) > 0x7F800000u; }
#endif
bool is_finite(float x) { return (floatBitsToUint(x) & 0x7F800000u) != 0x7F800000u; }

uint ceil_div(uint a, uint b) { return (a + b - 1) / b; }

#if !HAS_CARRIES
// Found from the top bits, so that no compiler sees a 64-bit sum in them.
uint add_with_carry(uint a, uint b, out uint carry) { return carry = (a & b | (a | b) & ~(a + b)) >> 31, a + b; }
uint subtract_with_borrow(uint a, uint b, out uint borrow) { return borrow = (~a & b | (~a | b) & a - b) >> 31, a - b; }
#define uaddCarry add_with_carry
#define usubBorrow subtract_with_borrow
#endif

// Which of the four elements from `first` on lie before `end`.
bvec4 inside(uint first, uint end) { return lessThan(first + uvec4(0, 1, 2, 3), uvec4(end)); }

#define FOUR(T, a) T(a, a, a, a)

// A scalar function applied to each component.
#define EACH1(T, f, a) T(f(a.x), f(a.y), f(a.z), f(a.w))
#define EACH2(T, f, a, b) T(f(a.x, b.x), f(a.y, b.y), f(a.z, b.z), f(a.w, b.w))
#define EACH3(T, f, a, b, c) T(f(a.x, b.x, c.x), f(a.y, b.y, c.y), f(a.z, b.z, c.z), f(a.w, b.w, c.w))
#define EACH4(T, f, a, b, c, d) \
  T(f(a.x, b.x, c.x, d.x), f(a.y, b.y, c.y, d.y), f(a.z, b.z, c.z, d.z), f(a.w, b.w, c.w, d.w))

// float16. All conversions round to the nearest value, ties to even.
float nearest_float16(float x) {  // on the bits, because compilers drop a conversion to float16 and back
  uint bits = floatBitsToUint(x);
  if (abs(x) < 6.103515625e-5) return roundEven(x * 16777216.0) / 16777216.0;
  if (!(abs(x) < 65520.0)) return x * INFINITY;
  return uintBitsToFloat((bits + 0xFFFu + (bits >> 13 & 1u)) & 0xFFFFE000u);
}
#if CONVERSIONS_ROUND
uint pack2_float16(vec2 v) { return packFloat2x16(f16vec2(v)); }
#else
// packHalf2x16 may round as it likes, so it is handed exact values.
uint pack2_float16(vec2 v) { return packHalf2x16(vec2(nearest_float16(v.x), nearest_float16(v.y))); }
#endif
uint bits_float16(float x) { return pack2_float16(vec2(x, 0)); }
uvec2 pack4_float16(vec4 v) { return uvec2(pack2_float16(v.xy), pack2_float16(v.zw)); }
vec4 unpack4_float16(uvec2 w) { return vec4(unpackHalf2x16(w.x), unpackHalf2x16(w.y)); }
float element_float16(uint word, uint index) { return unpackHalf2x16(word >> index % 2 * 16).x; }

// bfloat16 is the upper half of a float32. It is rounded by hand, because NVIDIA's conversion truncates.
// Only the upper half of this function's result counts.
uint rounded_bfloat16(float x) {
  uint bits = floatBitsToUint(x);
#if defined(COOPERATIVE_MATRIX) && COOPERATIVE_MATRIX
  // Tensor cores leave no time for integer arithmetic. Adding half a step rounds ties up, and a little less rounds them
  // down; where the two differ, the even one is kept. Like the sums themselves, this may flush subnormal numbers.
  float power = uintBitsToFloat(bits & 0xFF800000u);
  uvec2 ways = floatBitsToUint(fma(vec2(power), vec2(32768, 32767) / (1 << 23), vec2(x)));
  return ways.x & (ways.y | ~0x10000u);
#else
  return is_nan(x) ? 0x7FC00000u : bits + 0x7FFFu + (bits >> 16 & 1u);
#endif
}
uint bits_bfloat16(float x) { return rounded_bfloat16(x) >> 16; }
uvec2 upper_halves(uvec4 bits) { return bits.xz >> 16 | bits.yw & 0xFFFF0000u; }
uvec2 pack4_bfloat16(vec4 v) { return upper_halves(EACH1(uvec4, rounded_bfloat16, v)); }
uvec2 pack4_rounded_bfloat16(vec4 v) { return upper_halves(floatBitsToUint(v)); }  // which need no rounding
vec4 unpack4_bfloat16(uvec2 w) { return uintBitsToFloat(uvec4(w << 16, w & 0xFFFF0000u).xzyw); }
float element_bfloat16(uint word, uint index) { return uintBitsToFloat(word >> index % 2 * 16 << 16); }

uint bits_uint8(int x) { return uint(x) & 0xFFu; }
uint pack4_uint8(ivec4 v) { return bits_uint8(v.x) | bits_uint8(v.y) << 8 | bits_uint8(v.z) << 16 | uint(v.w) << 24; }
ivec4 unpack4_uint8(uint w) { return ivec4(uvec4(w) >> uvec4(0, 8, 16, 24) & 0xFFu); }
int element_uint8(uint word, uint index) { return int(word >> index % 4 * 8 & 0xFFu); }

// A bool is a byte.
uint bits_bool(bool x) { return uint(x); }
uint pack4_bool(bvec4 v) { return uint(v.x) | uint(v.y) << 8 | uint(v.z) << 16 | uint(v.w) << 24; }
bvec4 unpack4_bool(uint w) { return bvec4(w & uvec4(0xFFu, 0xFF00u, 0xFF0000u, 0xFF000000u)); }
bool element_bool(uint word, uint index) { return (word >> index % 4 * 8 & 0xFFu) != 0; }

// Writes part of a word on a device with no narrow stores. Other threads may be writing the rest of it.
#define STORE_BITS(words, index, WIDTH, bits) {                     \
    uint word_ = (index) / (32 / WIDTH), shift_ = (index) % (32 / WIDTH) * WIDTH; \
    atomicAnd(words[word_], ~(((1u << WIDTH) - 1) << shift_));      \
    atomicOr(words[word_], (bits) << shift_);                       \
  }

// Marks a loop that a GPU should unroll. A software device gains nothing from that and compiles it slowly. Where
// registers are few, the loads of an unrolled loop are hoisted until they spill.
#if IS_SOFTWARE || IS_CPU || FEW_REGISTERS
#define UNROLLED [[dont_unroll]]
#else
#define UNROLLED [[unroll]]
#endif
// Marks one that indexes an array of registers. Every GPU unrolls it, or the array would have to lie in memory.
#if IS_SOFTWARE || IS_CPU
#define OVER_REGISTERS [[dont_unroll]]
#else
#define OVER_REGISTERS [[unroll]]
#endif

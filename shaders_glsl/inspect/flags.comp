// flags[0] |= 1 if x has a NaN, 2 if it has +inf, and 4 if it has -inf.
//
// One thread takes every (groups * THREADS)-th vec4. A healthy tensor writes nothing at all.
layout(local_size_x = THREADS) in;

constant uint count, groups;
input float x[count];
inout raw int flags[1];

void main() {
  int found = 0;
  for (uint first = 4 * (workgroup.x * THREADS + thread); first < count; first += 4 * THREADS * groups) {
    uvec4 bits = floatBitsToUint(load4_x(first));
    if (any(greaterThan(bits & 0x7FFFFFFFu, uvec4(0x7F800000u)))) found |= 1;
    if (any(equal(bits, uvec4(0x7F800000u)))) found |= 2;
    if (any(equal(bits, uvec4(0xFF800000u)))) found |= 4;
  }
  if (found != 0) atomicOr(data_flags[address_flags(0)], found);
}

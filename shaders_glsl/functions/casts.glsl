// Conversions between element types.
float op_to_float(int x) { return float(x); }
float op_to_float(bool x) { return float(x); }
int op_to_int(float x) {
  precise float rounded = x + 0.0;  // or a compiler would turn int(float(i)) into i
  return int(rounded);
}
int op_to_int(bool x) { return int(x); }
bool op_to_bool(float x) { return (floatBitsToUint(x) & 0x7FFFFFFFu) != 0; }
bool op_to_bool(int x) { return x != 0; }

// What a value becomes when it is stored in a narrow type and read back.
float op_round_float16(float x) { return nearest_float16(x); }
float op_round_bfloat16(float x) { return element_bfloat16(bits_bfloat16(x), 0); }
int op_round_uint8(int x) { return x & 0xFF; }

// Conversions between element types.
float op_to_float(int x) { return float(x); }
float op_to_float(bool x) { return float(x); }
int op_to_int(float x) { return int(x); }
int op_to_int(bool x) { return int(x); }
bool op_to_bool(float x) { return (floatBitsToUint(x) & 0x7FFFFFFFu) != 0; }
bool op_to_bool(int x) { return x != 0; }

// What a value becomes when it is stored in half precision and read back.
float op_round_float16(float x) { return element_float16(bits_float16(x), 0); }
float op_round_bfloat16(float x) { return element_bfloat16(bits_bfloat16(x), 0); }

// An epilogue loads operands of its own, such as a residual or a saved activation, and would wait for each in
// turn. So a shader asks for them at its start, while it waits for its first tiles anyway, and then finds them cached.
//
// GLSL has no prefetch instruction, and drops a load whose value is unused. This uses the value, to no effect.
void keep_loads(float sum) {
  if (sum == 1.2345678e-30) memoryBarrierShared();
}

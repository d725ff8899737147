// Measures the peak rate of float32 arithmetic: x = x * factor + (1 - factor), over and over, touching no memory.
//
// One thread keeps CHAINS vectors that do not depend on each other, so that one can start while another finishes.
// It stores their sum in y[thread], only so that the compiler cannot drop the work.
layout(local_size_x = THREADS) in;

constant uint count, turns;
constant float factor;
output float y[count];

void main() {
  uint index = workgroup.x * THREADS + thread;
  vec4 x[CHAINS], scale = vec4(factor), shift = 1 - scale;
  [[unroll]] for (uint c = 0; c < CHAINS; c++) x[c] = float(index % 64 + 4 * c) + vec4(0, 1, 2, 3);
  for (uint turn = 0; turn < turns; turn++)
    [[unroll]] for (uint repeat = 0; repeat < REPEATS; repeat++)
      [[unroll]] for (uint c = 0; c < CHAINS; c++) x[c] = fma(x[c], scale, shift);
  vec4 sum = vec4(0);
  [[unroll]] for (uint c = 0; c < CHAINS; c++) sum += x[c];
  store_y(index, sum.x + sum.y + sum.z + sum.w);
}

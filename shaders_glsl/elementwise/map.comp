// Every element-wise op, and every chain of them.
//
// One thread handles four neighbouring elements. There is nothing to compute here: the formula, made of the `op_`
// functions in functions/, is plugged into the store, just as it can be plugged into the store of any other shader.
layout(local_size_x = THREADS) in;

constant uint count;
output float y[count];

void main() {
  [[unroll]] for (uint repeat = 0; repeat < REPEATS; repeat++) {
    uint first = 4 * ((workgroup.x * REPEATS + repeat) * THREADS + thread);
    if (first < count) store4_y(first, vec4(0));
  }
}

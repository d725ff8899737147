// Picks a batch out of a data set that lives on the device:   batch[row] = examples[indices[row]]
//
// Both are tables with one example a row. One thread copies four neighbouring elements. The indices come from the
// training loop, which keeps them in range, so this need not touch the fault word and can run beside the optimiser.
layout(local_size_x = THREADS) in;

constant uint count, rows, width;
input int indices[rows];
input reused KIND examples[count][width];
output KIND batch[rows][width];

void main() {
  uint vectors = ceil_div(width, 4), position = workgroup.x * THREADS + thread;
  uint row = position / vectors, column = position % vectors * 4;
  if (row < rows) store4_batch(row, column, load4_examples(uint(load_indices(row)), column));
}

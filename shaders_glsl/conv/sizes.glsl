// The sizes of a convolution, and its outputs counted in blocks of 2 x 2. The windows of a block overlap, so they
// share loads, and a pooling that follows can be fused into the block's store.
constant uint images, channels, height, width, out_height, out_width;  // `channels` of one group
constant uint block_rows, block_columns;  // half the output's sizes, rounded up
constant int top, left;  // where the first window starts

const uint TAPS = KERNEL_H * KERNEL_W;  // the filter taps: the positions of a window

struct Block { uint image, row, column; };

Block block_of(uint n) { return Block(n / block_columns / block_rows, n / block_columns % block_rows, n % block_columns); }

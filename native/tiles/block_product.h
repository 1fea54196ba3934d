// Float32 products on the matrix unit, and when they pay.
#pragma once

#include "tiles/product.h"

namespace stridewise {

// What `multiply` calls for a product that has `blocks`.
void multiply_blocks(const Product<float>&);

// The time of such a product over that of the register tile, or 1 if the register tile is to compute it. The table
// that holds the neighbours has `period` times as many entries as are given. The sizes must not depend on the threads.
double blocks_factor(Blocks, Neighbours, Index rows, Index depth, Index columns);

// The rows and columns of one task, if threads share `products` of this size. A core whose other hardware thread is
// busy multiplies blocks at a third of the speed, so there are tasks to spare for the others to take.
struct BlockShare {
  BlockShare(Index products, Index all_rows, Index all_columns, int threads);

  Index rows, columns;
};

}  // namespace stridewise

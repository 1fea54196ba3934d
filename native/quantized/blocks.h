// Products of bytes in blocks of 16 rows, 16 words and one vector of columns, as Intel's matrix unit (AMX) takes them.
#pragma once

#include "tiles/product.h"

namespace stridewise {

constexpr Index kBlock = 16;

// While one lives, its thread may multiply.
class BlockMultiplier {
 public:
  // A block's rows lie `row_step` apart in `a`, and none starts after `last_start`.
  BlockMultiplier(Index row_step, Index last_start) : row_step_(row_step), last_start_(last_start) {}

  // Does the first rows of a product, at most 2 * kBlock, and returns how many. It may write that many rows of c, which
  // are evenly spaced. Each kBlock entries of `a_depth` are consecutive.
  Index multiply(const Product<std::int32_t>&) const;

 private:
  MatrixUnit unit_;
  Index row_step_, last_start_;
};

}  // namespace stridewise

// The register tiles behind every convolution and matrix product.
//
// Rank, stride, dilation and layout are all folded into tables of offsets.
#pragma once

#include <algorithm>

#include "tiles/activation.h"
#include "tiles/dot.h"
#include "tiles/matrix_unit.h"
#include "tiles/prefetcher.h"

namespace stridewise {

// Vectors across a register tile, and the rows that then fit: in the vector registers, and with a
// general register to point at each.
constexpr int kTileColumns = kRegisters >= 32 ? 4 : 2;
constexpr int tile_rows(int columns) {
  return std::min((kRegisters - columns - 1) / columns, columns == 1 ? 10 : 10 - columns);
}

// Which of a's two tables steps through neighbouring elements, as the matrix unit needs. Entries i and i + period of
// that table are neighbours, in runs of a vector's length that start at multiples of a vector's length times `period`.
struct Neighbours {
  enum class Along { none, depth, rows } along = Along::none;
  Index period = 1;

  static Neighbours in_depth(bool used, Index period = 1) { return {used ? Along::depth : Along::none, period}; }
  static Neighbours in_rows(bool used, Index period = 1) { return {used ? Along::rows : Along::none, period}; }
};

// For every row r and column j, with b and c in vectors:
//   c[c_rows[r] + j * c_column] = start + sum over k of a[a_rows[r] + a_depth[k]] * b[k * b_depth + j * b_column]
template <class T>
struct Product {
  Index rows = 0, depth = 0, columns = 0;
  const T* a = nullptr;
  const Index *a_rows = nullptr, *a_depth = nullptr;
  const T* b = nullptr;
  Index b_depth = 0, b_column = 0;
  T* c = nullptr;
  const Index* c_rows = nullptr;
  Index c_column = 0;
  Index overlap = 0;                 // How far the last of several columns lies before its place in c.
  const T* bias = nullptr;           // One vector for each column.
  bool accumulate = false;           // Whether c itself is the start.
  bool c_is_far = false;             // Whether c is unlikely to be in the cache.
  const T* b_next = nullptr;         // The b of the product that will follow, to be fetched meanwhile.
  Prefetcher* prefetcher = nullptr;  // Called once for each tile.
  const ActivationVectors<T>* activation = nullptr;
  const T* residual = nullptr;  // The activation's, laid out as c is.
  Neighbours blocks = {};       // If there are any, a float32 product runs in the matrix unit's blocks.

  // Calls `visit(T*)` for each vector of c.
  template <class Visit>
  void for_each_sum(Visit&& visit) const {
    for (Index r = 0; r < rows; ++r)
      for (Index j = 0; j < columns; ++j) visit(c + c_rows[r] + j * c_column - (j && j + 1 == columns ? overlap : 0));
  }
};

// A product of more terms may be summed in blocks, each of which adds to c.
constexpr Index kUnbrokenDepth = 256;

// About how many tiles such a product takes, or steps of the matrix unit.
inline Index count_tiles(Index rows, Index depth, Index columns, bool in_blocks = false) {
  if (in_blocks) return ceil_div(rows, 2 * kLanes<float>) * ceil_div(depth, 2 * kLanes<float>) * ceil_div(columns, 2);
  return ceil_div(rows, tile_rows(kTileColumns)) * ceil_div(columns, kTileColumns) *
         ceil_div(depth, 3 * kUnbrokenDepth / 2);
}

// Each element of `a` is one number, the same for all lanes.
template <class T>
void multiply(const Product<T>&);

// The same, where each element of `a` and each lane of `b` holds the small integers of one `Dot`.
void multiply_integers(const Product<std::int32_t>&, Dot);

// Each element of `a` is a vector, so that every lane has a product of its own.
template <class T>
void multiply_lanes(const Product<T>&);

constexpr Index kMaxSlideTaps = 7;

// Where the next box starts in the arrays. A kernel with little arithmetic fetches it while it works on this one.
struct Upcoming {
  const void *source = nullptr, *target = nullptr;
};

// `multiply_lanes` for one column, where neighbouring rows share most of their inputs, which then
// stay in registers. Each row of the product stands for a line of `width` outputs, `c_step` apart,
// and each k for `taps` vectors of a, `a_step` apart, whose weights start at b[b_runs[k]].
struct Slide {
  Index taps, stride, width, a_step, c_step;  // The stride, in steps of a, is 1 or 2.
  const Index* b_runs;
  Upcoming upcoming;
};

template <class T>
void slide(const Product<T>&, const Slide&);

// The share of the processor's peak that a product with so many columns reaches.
inline double product_efficiency(Index columns) {
  return columns == 1 ? tuning::product::kOneColumnEfficiency : tuning::product::kEfficiency;
}

}  // namespace stridewise

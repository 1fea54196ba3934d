// Fourier transforms of tiles at any rank. Each lane is a transform of its own, so none needs a shuffle.
#pragma once

#include "tiles/grid.h"

namespace stridewise {

// The real and imaginary parts of a tile, a vector for each cell.
template <class T>
struct ComplexTile {
  T *real, *imaginary;
};

template <class T>
class Fourier {
 public:
  // The sizes are powers of two.
  Fourier(int rank, const Coord& sizes);

  // The spectrum is in a scrambled order, which a product does not mind and `inverse` expects.
  void forward(ComplexTile<T> tile) const { run<false>(tile, 0); }

  // It leaves the values multiplied by the number of cells.
  void inverse(ComplexTile<T> tile) const { run<true>(tile, 0); }

 private:
  // Splits blocks of `radix * count * inner` cells into `radix` smaller ones.
  struct Stage {
    Index radix, count, inner;
    std::vector<T> twiddles;  // [count][radix - 1][cosine, sine]

    Index block() const { return radix * count * inner; }
  };

  template <bool Inverse>
  void run(ComplexTile<T>, std::size_t first_stage) const;

  template <int Radix, bool Inverse>
  static void run_stage(const Stage&, ComplexTile<T>, Index cells);

  std::vector<Stage> stages_;
};

}  // namespace stridewise

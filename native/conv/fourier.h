// Fourier transforms of real tiles at any rank. Each lane is a transform of its own, so none needs a shuffle.
//
// The two halves of the first axis, of n cells, become the real and imaginary parts, and row j is turned by
// pi j / n. A product of spectra is then a convolution that changes its sign where it wraps round that axis.
#pragma once

#include "tiles/grid.h"

namespace stridewise {

// The real and imaginary parts of a spectrum, a vector for each point.
template <class T>
struct ComplexTile {
  T *real, *imaginary;
};

template <class T>
class Fourier {
 public:
  // The sizes are powers of two, the first at least 2.
  Fourier(int rank, Coord sizes);

  // The points of a spectrum, which are half as many as the cells.
  Index points() const { return points_; }

  // The elements that a tile needs, and where its spectrum lies in them.
  Index room() const { return 2 * (points_ * kLanes<T> + kGap); }
  ComplexTile<T> spectrum(T* tile) const { return {tile, tile + room() / 2}; }

  // The spectrum is in a scrambled order, which a product does not mind and `inverse` expects.
  ComplexTile<T> forward(T* tile) const;

  // It leaves the values multiplied by the number of points.
  void inverse(T* tile) const;

 private:
  static constexpr Index kGap = 17 * 64 / sizeof(T);  // It keeps the two parts out of each other's cache sets.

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

  Index points_;
  std::vector<std::pair<T, T>> turns_;  // The cosine and sine for each row.
  std::vector<Stage> stages_;
};

}  // namespace stridewise

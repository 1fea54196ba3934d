// Fourier transforms of real tiles at any rank, for convolutions.
//
// The two halves of a tile become the real and imaginary parts of a polynomial modulo x^n - i. A product of spectra is
// then a convolution that changes its sign where it wraps round the first axis. Each stage splits a block modulo
// x^n - c into smaller ones, so a block has one set of twiddles. Vectors run along the last axis, whose final stages
// would lie within a vector: for those, squares of vectors are transposed.
#pragma once

#include <functional>

#include "tiles/grid.h"

namespace stridewise {

// The radices that split `size`, which has no prime factor above 5. The odd ones come first.
std::vector<int> radices_of(Index size);

template <class T>
class Fourier {
 public:
  // The last size is whole vectors, and the first above 1 is even. Each half is whole squares of vectors.
  Fourier(int rank, Coord sizes);

  // The points of a spectrum, which are half as many as the cells. Their imaginary parts lie `apart` further on.
  Index points() const { return points_; }
  Index apart() const { return points_ + kGap; }

  // The elements that a tile needs, and where in them a cell lies.
  Index room() const { return 2 * apart(); }
  Index place(Index cell) const { return cell < points_ ? cell : cell + kGap; }

  // The spectrum is in a scrambled order, which a product does not mind and `inverse` expects.
  void forward(T* tile, int threads) const;

  // `fill` is asked for each span of the spectrum just before it is needed. The values come out times `points`.
  using Fill = std::function<void(Span)>;
  void inverse(T* tile, int threads, const Fill& fill) const;

 private:
  static constexpr Index kGap = 17 * 64 / sizeof(T);  // It keeps the two parts out of each other's cache sets.

  // Splits each block into `radix` parts of `part` elements. The twiddles repeat after `period` blocks.
  struct Stage {
    Index radix, part, period;
    std::vector<T> twiddles;  // [period][radix - 1][cosine, sine], or none if all are 1.

    Index block() const { return radix * part; }
  };

  // `angles` are those of each block's c, in turns. They become those of the blocks that are left.
  static void split(Index size, Index inner, std::vector<double>& angles, std::vector<Stage>&);

  template <int Radix, bool Inverse>
  void run_butterflies(const Stage&, T* tile, Span blocks, Span columns) const;

  template <bool Inverse>
  void run_stage(const Stage&, T* tile, Span blocks, Span columns) const;

  template <bool Inverse>
  void transpose(T* tile, Span) const;

  template <bool Inverse>
  void run_block(T* tile, std::size_t stage, Span, const Fill*) const;

  template <bool Inverse>
  void run(T* tile, std::size_t stage, int threads, const Fill*) const;

  Index points_;
  std::vector<Stage> stages_, lane_stages_;
  std::size_t leaf_;              // From this stage on, a block goes through all the others at once.
  std::vector<T> lane_twiddles_;  // A vector of cosines and one of sines, for each vector of a row.
};

}  // namespace stridewise

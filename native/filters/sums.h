// The arithmetic of the linear filters: sums down a few rows at once, and along one row.
#pragma once

#include <bit>
#include <span>

#include "filters/elements.h"
#include "tiles/grid.h"
#include "tiles/prefetcher.h"

namespace stridewise {

// The rows that `sum_down` computes at once.
constexpr Index kRowGroup = 4;

// Every function here reads and writes at least this many elements of a row, whatever its `count`.
template <class T>
constexpr Index kLeastRun = 2 * kLanes<T>;

// `SumAlong` may read so many more at either end, which reach no result.
template <class T>
constexpr Index kRowSlack = 4 * kLanes<T>;

// A division leaves the mean of equal small numbers exact, where a reciprocal would not.
template <class T>
struct MeanDivisor {
  T value = 1;

  SW_INLINE Vec<T> operator()(Vec<T> sums) const { return sums / value; }
};

// Rounds down a sum of `value` bytes, by a product and a shift. `value` is from 2 to `kMost`.
template <>
struct MeanDivisor<Word> {
  static constexpr Index kMost = 128;
  Word value = 1;
  int shift = std::max<int>(std::bit_width(value - 1u) - 1, 0);
  Word factor = ceil_div(Index(1) << (16 + shift), value);

  SW_INLINE Vec<Word> operator()(Vec<Word> sums) const {
#ifdef __AVX2__
    asm("vpmulhuw %1, %0, %0" : "+v"(sums) : "v"(splat(factor)));
#else
    for (Index l = 0; l < kLanes<Word>; ++l) sums[l] = std::uint32_t(sums[l]) * factor >> 16;
#endif
    return sums >> shift;
  }
};

// What a pass leaves of its sums in floats where the result holds integers: each grows by `nudge`, and is truncated.
struct Truncation {
  bool applies = false;
  float nudge = 0;

  template <class Vector>
  SW_INLINE Vector operator()(Vector sums) const {
    if constexpr (std::is_same_v<Vector, Vec<float>>)
      if (applies) sums = __builtin_convertvector(__builtin_convertvector(sums + sums * nudge, Mask<float>), Vector);
    return sums;
  }
};

// A weight on the element that lies `offset` further on in row `row`.
struct WeightedTap {
  Index row, offset;
  double weight;
};

// Taps in chains. Those of a chain lie on neighbouring rows, as the results that are summed together do, so they share
// loads.
template <class T>
struct Chains {
  struct Chain {
    Index row, offset, length;
  };
  std::vector<Chain> chains;
  std::vector<T> weights;
  std::vector<Index> block_ends;  // Each block of chains is summed by itself.

  explicit Chains(std::vector<WeightedTap>);
};

// targets[r][i] = the sum of weight * rows[r + row][start + i + offset], for each r below `kRowGroup`.
template <class T>
void sum_down(const Chains<T>&, const T* const* rows, Index start, Index count, T* const* targets, Truncation,
              Prefetcher&);

template <class T>
class SumAlong {
 public:
  explicit SumAlong(std::vector<WeightedTap> = {}, T divisor = 1);

  // target[i] = the sum of weight * rows[row][i + offset], over the divisor.
  void operator()(const T* const* rows, Index count, T* target, Prefetcher&) const;

 private:
  void sum_plainly(const T* const* rows, Index count, T* target, Prefetcher&) const;

  std::vector<WeightedTap> taps_;
  std::vector<T> weights_;
  MeanDivisor<T> divisor_;
  Index step_ = 0;  // From each tap to the next, if they are summed in phases.
};

// Means down rows, at a cost that does not grow with the window. A group of neighbouring windows shares a core. Each
// adds to it a suffix of the rows before, and a prefix of those after. The core is summed from totals of whole groups,
// which are kept from one call to the next. There are about sqrt(taps) of them, and as many rows in a group.
template <class T>
struct BoxDown {
  Index taps, group, totals;
  T scale = 1;
  MeanDivisor<T> divisor;

  static Index group_for(Index taps);
  BoxDown(Index taps, bool is_mean);

  // Group `index` of a run of groups, whose first row is rows[0]. `kept` holds the totals, `pitch` apart.
  void operator()(Index index, const T* const* rows, Index start, Index count, T* const* targets, T* kept,
                  Index pitch, Truncation, Prefetcher&) const;
};

// Means along a row, whose taps are `step` apart. Sums of 4, 16 and 64 taps are built from one another, and a window
// takes a few of each. If it takes many of the last, those are summed as a box down rows of 64 cells.
template <class T>
class BoxAlong {
 public:
  BoxAlong(Index taps, Index step, bool is_mean);

  // The scratch for rows of up to `count` results.
  struct Buffers {
    T* levels[5];
    const T** rows;
    T** targets;
    T* totals;
  };
  Buffers take_buffers(Index count, Scratch&) const;

  void operator()(T* row, Index count, T* target, Buffers&, Prefetcher&) const;

 private:
  Index taps_, step_;
  std::vector<SumAlong<T>> levels_;
  std::optional<BoxDown<T>> top_;
  SumAlong<T> window_;
};

}  // namespace stridewise

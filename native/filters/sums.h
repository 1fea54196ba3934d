// The arithmetic of the linear filters: sums down a few rows at once, and along one row.
#pragma once

#include <span>

#include "runtime/memory.h"
#include "simd.h"

namespace stridewise {

// The rows that `sum_down` computes at once.
constexpr Index kRowGroup = 4;

// Every function here reads and writes at least this many elements of a row, whatever its `count`.
template <class T>
constexpr Index kLeastRun = 2 * kLanes<T>;

// A weight on the element that lies `offset` further on in row `row`.
struct WeightedTap {
  Index row, offset;
  double weight;
};

// Taps in chains. The taps of a chain lie as far apart as the results that are summed together, so they share loads.
template <class T>
struct Chains {
  struct Chain {
    Index row, offset, length;
  };
  std::vector<Chain> chains;
  std::vector<T> weights;
  std::vector<Index> block_ends;  // Each block of chains is summed by itself, which keeps a long sum from drifting.

  static Chains down(std::vector<WeightedTap>);
  static Chains along(std::vector<WeightedTap>);
};

// targets[r][i] = the sum of weight * rows[r + row][start + i + offset], for each r below `kRowGroup`.
template <class T>
void sum_down(const Chains<T>&, const T* const* rows, Index start, Index count, T* const* targets);

// target[i] = the sum of weight * rows[row][i + offset], over `divisor`.
template <class T>
void sum_along(const Chains<T>&, const T* const* rows, Index count, T* target, T divisor = 1);

// Means down rows, at a cost that does not grow with the window. A group of neighbouring windows shares a core. Each
// adds to it a suffix of the rows before, and a prefix of those after. The core is summed from totals of whole groups,
// which are kept from one call to the next. There are about sqrt(taps) of them, and as many rows in a group.
template <class T>
struct BoxDown {
  Index taps, group, totals;
  T scale = 1, divisor = 1;

  static Index group_for(Index taps);
  BoxDown(Index taps, bool is_mean);

  // Group `index` of a run of groups, whose first row is rows[0]. `kept` holds the totals, `pitch` apart.
  void operator()(Index index, const T* const* rows, Index start, Index count, T* const* targets, T* kept,
                  Index pitch) const;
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

  void operator()(T* row, Index count, T* target, Buffers&) const;

 private:
  Index taps_, step_;
  std::vector<Chains<T>> levels_;
  std::optional<BoxDown<T>> top_;
  Chains<T> window_;
  T divisor_ = 1;
};

}  // namespace stridewise

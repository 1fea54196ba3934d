// A window reduction over a tile, as a sequence of passes with a few taps each.
#pragma once

#include "tiles/sweep.h"

namespace stridewise {

// Each line has `width` results. Offsets count cells of a tile.
struct PoolPass {
  std::vector<std::pair<Index, Index>> lines;  // From, to.
  Index width, from_step, to_step;
  std::vector<Index> taps;
};

struct PoolPasses {
  // Each stage reads what the one before it wrote. A stage has one pass for each phase.
  std::vector<std::vector<PoolPass>> stages;
  Index between = 0;  // The cells that a stage before the last may write.

  // With `overlap`, a cell may be counted twice, as in a maximum, so that a long window takes few passes.
  // With `by_axes`, there is a stage for each axis, and otherwise one for all.
  PoolPasses(const Sweep&, const Tiling&, bool overlap, bool by_axes);
};

// Whether a stage for each axis is less work in such boxes.
bool is_faster_by_axes(const Sweep&, const Tiling&);

template <class T>
void sum_pass(const PoolPass&, const T* from, T* to);

template <class T>
void max_pass(const PoolPass&, const T* from, T* to);

// Carries each maximum's index with it. A negative index marks padding, which never wins.
template <class T>
void indexed_max_pass(const PoolPass&, const T* from, const IntLike<T>* from_indices, T* to, IntLike<T>* to_indices);

}  // namespace stridewise

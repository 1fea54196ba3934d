// Winograd's transforms, built by Toom-Cook interpolation at 0, at pairs of points +p and -p, and at
// infinity. With n points, m outputs of a correlation with r = n - m + 1 taps take n multiplications.
#pragma once

#include "tiles/grid.h"

namespace stridewise {

enum class Transform {
  input,           // n cells -> n points
  output,          // n points -> m outputs
  output_adjoint,  // m outputs -> n points
  weight,          // r taps -> n points
  weight_adjoint,  // n points -> r taps
};

// One point leaves an axis as it is.
struct TileShape {
  Index points = 1, outputs = 1, taps = 1;
};

// A transform at any rank, as one pass per axis, over several items at once.
template <class T>
class TransformChain {
 public:
  static constexpr Index kMaxItems = 8;

  // Where the elements of the first item are, and how far apart the items are.
  struct Side {
    Coord strides;
    Index item;
  };

  struct Pass {
    bool (*run)(const Pass&, const T*, T*, Index items, const T* bias);
    std::vector<std::pair<Index, Index>> lines;
    Index from_step, from_item, to_step, to_item, count;
    std::vector<T> matrix;
  };

  TransformChain() = default;
  TransformChain(Transform, const std::vector<TileShape>&, const Side& from, const Side& to);

  Index scratch_size() const { return 2 * half_; }

  // The output transform adds one vector of `bias` to each item, and says whether all results are finite.
  bool run(const T* from, T* to, Index items, T* scratch, const T* bias = nullptr) const {
    for (std::size_t i = 0; i + 1 < passes_.size(); ++i) {
      T* const between = scratch + i % 2 * half_;
      passes_[i].run(passes_[i], from, between, items, nullptr);
      from = between;
    }
    return passes_.back().run(passes_.back(), from, to, items, bias);
  }

 private:
  std::vector<Pass> passes_;
  Index half_ = 0;
};

// Roughly the cycles that a transform of one vector takes.
double transform_cycles(Transform, const std::vector<TileShape>&);

}  // namespace stridewise

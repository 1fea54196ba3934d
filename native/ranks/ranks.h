// Order filters: the extremes and the ranks of sliding windows, on arrays as the user has them.
#pragma once

#include "filters/array.h"

namespace stridewise {

// Tap t of output o reads position o * stride - before + t * dilation.
struct OrderAxis {
  Index size, out, kernel, stride, dilation, before;
  Border border;
};

// Windows over every axis of x, which give y. The two arrays have one element type and do not overlap.
struct OrderProblem {
  Element element;
  std::vector<OrderAxis> axes;
  std::vector<std::uint8_t> footprint;  // Whether each tap counts, in row-major order. Empty if all do.
  std::uint64_t constant;               // The bits of the element that a constant border holds.

  Index taps() const {
    Index count = 1;
    for (const OrderAxis& axis : axes) count *= axis.kernel;
    return count;
  }
  bool has_tap(Index tap) const { return footprint.empty() || footprint[tap]; }
};

// What is added to each tap for a maximum, and subtracted for a minimum. A tap of height -inf does not count.
struct Heights {
  const double* values = nullptr;  // One for every tap, in each channel if there are channels.
  int channel_axis = -1;
};

// The maximum or the minimum of each window. NaN wins.
void extreme_filter(const OrderProblem&, bool minimum, const ArrayView& x, const ArrayView& y, int threads);

// The same with heights, for any element but a half-width float.
void nonflat_filter(const OrderProblem&, bool minimum, const Heights&, const ArrayView& x, const ArrayView& y,
                    int threads);

// The value at one place in each sorted window, where NaN comes last. Strides and dilations are 1.
class RankFilter {
 public:
  virtual ~RankFilter() = default;
  virtual void run(const ArrayView& x, const ArrayView& y, int threads) const = 0;

  std::string algorithm;
  Index table_bytes = 0;
};

// `algorithm` forces "rank-network", "rank-columns" or "rank-sliding" wherever it applies.
std::shared_ptr<RankFilter> plan_rank_filter(const OrderProblem&, Index rank, const std::string& algorithm);

// Where the results of a filter came from. Both arrays are laid out as y, and may be the same one.
struct Winners {
  std::int64_t* taps;
  std::int64_t* cells;            // The sum of each coordinate in x times its step, or -1 on a constant border.
  std::vector<Index> cell_steps;
  bool real_only;  // A constant border is padding, which never wins. If a window holds nothing else, its tap is -1.
};

// Finds the first tap of each window that gave y, which is contiguous. Elements are float32, float64 or 1 or 2 bytes.
void find_winners(const OrderProblem&, bool minimum, const Heights&, const ArrayView& x, const ArrayView& y,
                  const Winners&, int threads);

enum class Spread : std::uint8_t { closed, open, reached };

// In each round, every open cell that lies at one of `offsets` from a reached one is reached too.
void spread(Spread* cells, Index count, const std::vector<Index>& offsets, Index rounds);

}  // namespace stridewise

// Linear filters on arrays as they lie. Each result is summed from its own window alone, and never by a difference of
// running sums, so its error is relative to that window and a NaN stays where it is.
#pragma once

#include <span>

#include "filters/array.h"

namespace stridewise {

// Tap t of result o reads position o - before + t. The result's shape says how many there are.
struct FilterAxis {
  Index axis, taps, before;
  Border border;
};

struct Filter {
  enum class Kind {
    dense,      // One array of weights, with an axis for each of `axes`.
    separable,  // A pass along each of `axes` in turn, with its own weights. There may be several such terms.
    box,        // A pass along each of `axes` in turn, with weights of 1.
  };

  Kind kind;
  std::vector<FilterAxis> axes;
  std::vector<std::span<const double>> weights;
  double constant = 0;  // What each pass finds past a constant border.
  bool skips_zeros = true;  // Whether a dense weight of zero reads nothing.
  bool is_mean = true;  // Whether a box's passes divide their sums.
  bool norm = false;    // The terms are combined as the root of their squares' sum, and not as their sum.

  Index terms() const { return kind == Kind::separable ? std::ssize(weights) / std::ssize(axes) : 1; }
};

// The arrays are not empty and do not overlap. A result of integers is truncated after each pass, and wraps round.
void apply_filter(const Filter&, const ArrayView& x, const ArrayView& y, const Options&);

}  // namespace stridewise

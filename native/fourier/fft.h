// Convolution by FFT, for large filters at a stride of 1. The image is cut into overlapping boxes, or taken whole.
#pragma once

#include <optional>

#include "conv/method.h"

namespace stridewise {

struct FftAxis {
  Index source, target, kernel;  // The source's cells are those that a window holds. Others could swamp them.
  Index low;                     // The cell that the first tap of the first result reads.

  FftAxis(const Axis&, bool transposed);

  // The least tile that takes the whole axis. A window may wrap round it, as long as that is into the padding.
  Index whole() const {
    return std::max({target, kernel, source - low, target + kernel - 1 + std::min<Index>(low, 0)});
  }
  Index steps(Index tile) const { return tile >= whole() ? target : tile - kernel + 1; }
};

struct FftDesign {
  std::vector<FftAxis> axes;
  Coord sizes;  // Of a tile.
  double cycles;
};

// The cheapest tile, if the method applies.
std::optional<FftDesign> design_fft(const ConvJob&, Index width, bool weight_grad);

// The outputs whose spectra one task of a weight gradient sums.
Index fft_outputs_together(const ConvJob&, double tile_bytes);

template <class T>
std::unique_ptr<ConvMethod<T>> plan_fft(const ConvJob&, const FftDesign&, int threads);

template <class T>
std::unique_ptr<WeightGradMethod<T>> plan_fft_weight_grad(const ConvJob&, const FftDesign&, int threads);

}  // namespace stridewise

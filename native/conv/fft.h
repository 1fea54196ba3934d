// Convolution by FFT, for large filters on single channels at a stride of 1.
//
// The image is cut into overlapping boxes. Each has a lane to itself, so none leaves its rounding errors in another.
#pragma once

#include <optional>

#include "conv/method.h"

namespace stridewise {

struct FftDesign {
  Sweep sweep;
  Coord sizes;  // Of a tile.
  double cycles;
};

// The cheapest tile, if the method applies.
std::optional<FftDesign> design_fft(const ConvJob&, Index width);

template <class T>
std::unique_ptr<ConvMethod<T>> plan_fft(const ConvJob&, const FftDesign&, int threads);

template <class T>
std::unique_ptr<WeightGradMethod<T>> plan_fft_weight_grad(const ConvJob&, const FftDesign&, int threads);

}  // namespace stridewise

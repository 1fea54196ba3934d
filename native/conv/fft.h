// Convolution by FFT, for large filters on single channels at a stride of 1.
//
// The image is cut into overlapping boxes. Since the filter is real, one box is the real part of a lane and
// another the imaginary part. Each leaves its rounding errors in the other, so both are of the same image.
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

// Kernels on 8-bit codes, each of which stands for the real number (code - zero) * scale.
#pragma once

#include "kernel.h"

namespace stridewise {

// From a number v to the code clamp(rint(v) + zero, low, high). NaN gives `low`.
struct Rounding {
  bool is_signed;
  int zero, low, high;
};

// From a code to the number (code - zero) * scale.
struct Decoding {
  bool is_signed;
  int zero;
  float scale;
};

// What a convolution makes of its sums of (x - x_zero) * (w - w_zero).
struct IntegerConvForm {
  bool transposed = false, x_signed = false, w_signed = true;
  bool has_w_zero = false;  // Otherwise it is 0 for signed weights, and 128 for unsigned ones.
  bool scaled = false;      // The result is the float32 v = sum * multiplier + bias, and not the int32 sum.
  std::shared_ptr<const Epilogue> epilogue;  // For that float32 result.
  std::optional<Rounding> rounding;          // The result is the code of v instead,
  std::optional<Decoding> residual;          // or of v plus another array of codes.
  std::optional<Rounding> inner_rounding;    // Before that addition, v becomes such a code,
  float inner_scale = 1;                     // which is decoded with this scale.
};

// (source, w, x_zero, [w_zero], [multiplier, bias], packed weights, [residual or the epilogue's operands...]) -> target
// The target has its channels last. x_zero is one code. The int32 w_zero and the floats are for each channel.
std::shared_ptr<ConvKernel> plan_integer_conv(const ConvProblem&, const IntegerConvForm&, const Options&);

// (x, scale, zero) -> the codes of x / scale, for one float32 scale and one code
KernelPtr plan_quantize(Index count, bool is_signed, const Options&);

// (codes, scale, zero) -> float32
KernelPtr plan_dequantize(Index count, bool is_signed, const Options&);

// x -> (unsigned codes, scale, zero), which span the range of x and 0
KernelPtr plan_dynamic_quantize(Index count, const Options&);

// One array of codes for each term -> the code of their sum
KernelPtr plan_requantize(Index count, const std::vector<Decoding>& terms, const Rounding&, const Options&);

// (bytes, a table of 256 bytes) -> bytes
KernelPtr plan_lookup(Index count, const Options&);

// Along one axis, output o takes the greatest of the source's cells[o * taps] up to cells[(o + 1) * taps - 1].
struct CellTable {
  Index size, taps;
  std::vector<Index> cells;
};

// codes -> codes, of shape (outer, *the axes, inner). With one tap on every axis, it only repeats and picks cells.
KernelPtr plan_greatest(Index outer, const std::vector<CellTable>&, Index inner, bool is_signed, const Options&);

}  // namespace stridewise

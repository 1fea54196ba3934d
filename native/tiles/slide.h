// One row of taps over a block of neighbouring outputs. The depthwise kernels share it.
#pragma once

#include "simd.h"

namespace stridewise {

// Calls `meet(input, output, tap)` for each product. `read(cell)` is called once for each cell in use, in order.
template <int Taps, int Stride, int Width, class Read, class Meet>
SW_INLINE void slide_taps(Read&& read, Meet&& meet) {
  SW_EACH(cell, (Width - 1) * Stride + Taps) {
    if (cell % Stride >= Taps) continue;
    const auto input = in_register(read(cell));
    SW_EACH(t, Taps)
      if (const int start = cell - t; start >= 0 && start % Stride == 0 && start / Stride < Width)
        meet(input, start / Stride, t);
  }
}

// Blocks of 8 and 7 outputs cover most widths exactly, and either is wide enough to hide the additions' latency.
// This is how many of 7 do, or 0.
constexpr Index blocks_of_seven(Index width) {
  const Index sevens = -width & 7;
  return 7 * sevens <= width ? sevens : 0;
}

}  // namespace stridewise

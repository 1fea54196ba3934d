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

}  // namespace stridewise

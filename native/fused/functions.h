// Functions that take more than a few instructions, on whole vectors in memory.
#pragma once

#include "fused/bundle.h"
#include "fused/fused.h"

namespace stridewise {

// Replaces `count` values, a whole number of bundles, by the function of each. Errors stay within 4 units in
// the last place, and NaN, the infinities and subnormals come out as in NumPy.
template <class T>
void apply_function(Opcode function, T* values, Index count);

template <class T>
SW_INLINE Vec<T> magnitude(Vec<T> x) {
  return Vec<T>(Mask<T>(x) & ~Mask<T>(splat(T(-0.0))));
}

}  // namespace stridewise

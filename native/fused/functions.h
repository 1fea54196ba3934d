// Functions that take more than a few instructions, on whole vectors in memory.
#pragma once

#include <string_view>

#include "fused/bundle.h"

namespace stridewise {

// Replaces `count` values, a whole number of bundles, by the function of each. Errors stay within 4 units in
// the last place, and NaN, the infinities and subnormals come out as in NumPy.
template <class T>
using VectorFunction = void(T* values, Index count);

// Throws std::invalid_argument if there is none of this name.
template <class T>
VectorFunction<T>* find_function(std::string_view name);

template <class T>
SW_INLINE Vec<T> magnitude(Vec<T> x) {
  return Vec<T>(Mask<T>(x) & ~Mask<T>(splat(T(-0.0))));
}

}  // namespace stridewise

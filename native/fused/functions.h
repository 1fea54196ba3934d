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

// 2^t is `rest * power`, to 1e-7. The power is 0 at t = -127, and infinite at 128.
struct Exp2 {
  Bundle<float> rest, power;
};

SW_INLINE Exp2 exp2_of(const Bundle<float>& t) {
  constexpr float kRounder = 0x1.8p23f + 127;
  constexpr std::array kFit{1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151318, 0.00132647291};
  const Bundle<float> rounded = t + kRounder;
  return {polynomial(t - (rounded - kRounder), kFit),
          rounded.map([](Vec<float> v) SW_LAMBDA { return Vec<float>(Vec<std::uint32_t>(v) << 23); })};
}

}  // namespace stridewise

// An activation that clamps, applied to sums while they are still in registers.
#pragma once

#include "simd.h"

namespace stridewise {

template <class T>
class ActivationVectors {
 public:
  explicit ActivationVectors(const Activation& activation)
      : scale_(splat(T(activation.scale))),
        shift_(splat(T(activation.shift))),
        low_(splat(T(activation.low))),
        high_(splat(T(activation.high))),
        gain_(splat(T(activation.gain))),
        offset_(splat(T(activation.offset))),
        multiplies_(activation.multiplies),
        scales_(activation.scale != 1 || activation.shift != 0),
        has_low_(activation.low > -HUGE_VAL),
        has_high_(activation.high < HUGE_VAL),
        rescales_(activation.gain != 1 || activation.offset != 0) {}

  // `each` calls its argument on every sum. The activation's residual is the caller's to add first.
  template <class Each>
  SW_INLINE void apply(Each&& each) const {
    using V = Vec<T>;
    // Left to itself, GCC computes what the branches have in common for all sums first, and spills it.
    const auto in_turn = [&](auto&& change) SW_LAMBDA { each([&](V& v) SW_LAMBDA { v = pinned(change(pinned(v))); }); };
    const V low = low_, high = high_, scale = scale_;
    if (multiplies_) {
      in_turn([&](V v) SW_LAMBDA { return at_most(at_least(v * scale + shift_, low), high) * v; });
    } else {
      if (scales_) in_turn([&, shift = shift_](V v) SW_LAMBDA { return v * scale + shift; });
      if (has_low_) in_turn([&](V v) SW_LAMBDA { return at_least(v, low); });
      if (has_high_) in_turn([&](V v) SW_LAMBDA { return at_most(v, high); });
    }
    if (rescales_) in_turn([&, gain = gain_, offset = offset_](V v) SW_LAMBDA { return v * gain + offset; });
  }

 private:
  Vec<T> scale_, shift_, low_, high_, gain_, offset_;
  bool multiplies_, scales_, has_low_, has_high_, rescales_;
};

}  // namespace stridewise

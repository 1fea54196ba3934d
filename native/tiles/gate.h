// A gate, applied to sums while they are still in registers.
#pragma once

#include "simd.h"

namespace stridewise {

template <class T>
class GateVectors {
 public:
  explicit GateVectors(const Gate& gate)
      : scale_(splat(T(gate.scale))),
        shift_(splat(T(gate.shift))),
        low_(splat(T(gate.low))),
        high_(splat(T(gate.high))),
        offset_(splat(T(gate.offset))),
        multiplies_(gate.multiplies),
        scales_(gate.scale != 1 || gate.shift != 0),
        has_low_(gate.low > -HUGE_VAL),
        has_high_(gate.high < HUGE_VAL) {}

  // `each` calls its argument on every sum. The gate's addend is the caller's to add first.
  template <class Each>
  SW_INLINE void apply(Each&& each) const {
    using V = Vec<T>;
    // Left to itself, GCC computes what the branches have in common for all sums first, and spills it.
    const auto in_turn = [&](auto&& change) SW_LAMBDA { each([&](V& v) SW_LAMBDA { v = pinned(change(pinned(v))); }); };
    const V low = low_, high = high_, scale = scale_;
    if (multiplies_)
      return in_turn([&](V v) SW_LAMBDA { return at_most(at_least(v * scale + shift_, low), high) * v + offset_; });
    if (scales_) in_turn([&, shift = shift_](V v) SW_LAMBDA { return v * scale + shift; });
    if (has_low_) in_turn([&](V v) SW_LAMBDA { return at_least(v, low); });
    if (has_high_) in_turn([&](V v) SW_LAMBDA { return at_most(v, high); });
  }

 private:
  Vec<T> scale_, shift_, low_, high_, offset_;
  bool multiplies_, scales_, has_low_, has_high_;
};

}  // namespace stridewise

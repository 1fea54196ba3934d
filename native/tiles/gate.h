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
        only_clamps_(!gate.multiplies && gate.scale == 1 && gate.shift == 0) {}

  // `each` calls its argument on every sum. The gate's addend is the caller's to add first.
  template <class Each>
  SW_INLINE void apply(Each&& each) const {
    using V = Vec<T>;
    const auto clamp = [&](V x) SW_LAMBDA {
      x = x < low_ ? low_ : x;  // In this order, NaN stays.
      return high_ < x ? high_ : x;
    };
    // Left to itself, GCC computes what the branches have in common for all sums first, and spills it.
    const auto in_turn = [&](auto&& change) SW_LAMBDA { each([&](V& v) SW_LAMBDA { pin(v), v = change(v), pin(v); }); };
    if (only_clamps_)
      in_turn(clamp);
    else if (multiplies_)
      in_turn([&](V v) SW_LAMBDA { return clamp(v * scale_ + shift_) * v + offset_; });
    else
      in_turn([&](V v) SW_LAMBDA { return clamp(v * scale_ + shift_); });
  }

 private:
  Vec<T> scale_, shift_, low_, high_, offset_;
  bool multiplies_, only_clamps_;
};

}  // namespace stridewise

// Several vectors that go through each operation together.
//
// A long function of one vector waits on its own results, and the processor cannot look far enough ahead
// to start on the next.
#pragma once

#include <array>

#include "simd.h"

namespace stridewise {

// The members are named, since GCC keeps an array of them in memory.
template <class T>
struct Bundle {
  static constexpr Index V = kLanes<T>, kSize = 4 * V;

  Vec<T> a, b, c, d;

  SW_INLINE Bundle(Vec<T> a, Vec<T> b, Vec<T> c, Vec<T> d) : a(a), b(b), c(c), d(d) {}
  SW_INLINE Bundle(T value) : a(splat(value)), b(a), c(a), d(a) {}
  SW_INLINE Bundle(const Bundle& other) : a(other.a), b(other.b), c(other.c), d(other.d) {}

  static SW_INLINE Bundle from(const T* at) { return {load(at), load(at + V), load(at + 2 * V), load(at + 3 * V)}; }
  SW_INLINE void to(T* at) const { store(at, a), store(at + V, b), store(at + 2 * V, c), store(at + 3 * V, d); }

  template <class Function, class... Others>
  SW_INLINE Bundle map(Function of, const Others&... others) const {
    return {of(a, others.a...), of(b, others.b...), of(c, others.c...), of(d, others.d...)};
  }

  friend SW_INLINE Bundle operator+(const Bundle& x, const Bundle& y) {
    return {x.a + y.a, x.b + y.b, x.c + y.c, x.d + y.d};
  }
  friend SW_INLINE Bundle operator-(const Bundle& x, const Bundle& y) {
    return {x.a - y.a, x.b - y.b, x.c - y.c, x.d - y.d};
  }
  friend SW_INLINE Bundle operator*(const Bundle& x, const Bundle& y) {
    return {x.a * y.a, x.b * y.b, x.c * y.c, x.d * y.d};
  }
  friend SW_INLINE Bundle operator/(const Bundle& x, const Bundle& y) {
    return {x.a / y.a, x.b / y.b, x.c / y.c, x.d / y.d};
  }
};

// The coefficients rise in power, from the one numbered `First`. `x` is a vector or a bundle.
template <std::size_t First = 0, class X, std::size_t N>
SW_INLINE X polynomial(const X& x, const std::array<double, N>& coefficients) {
  using T = std::conditional_t<std::is_same_v<X, Vec<float>> || std::is_same_v<X, Bundle<float>>, float, double>;
  if constexpr (First + 2 == N)
    return x * T(coefficients[First + 1]) + T(coefficients[First]);
  else
    return polynomial<First + 1>(x, coefficients) * x + T(coefficients[First]);
}

}  // namespace stridewise

#include "fused/functions.h"

#include <array>
#include <limits>
#include <numbers>

namespace stridewise {
namespace {

template <class T>
struct Functions {
  using V = Vec<T>;
  using Limits = std::numeric_limits<T>;
  using Bits = Vec<std::make_unsigned_t<IntLike<T>>>;

  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kFraction = Limits::digits - 1, kBias = Limits::max_exponent - 1;
  // From here on every number is whole, so adding it rounds, and leaves the whole number in the lowest bits.
  static constexpr T kWhole = T(std::int64_t(1) << kFraction), kRounder = 1.5 * kWhole + kBias;
  // The first part is short enough for its product with any exponent to be exact.
  static constexpr T kLn2High = kSingle ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  static constexpr T kLn2Low = kSingle ? 1.4286068203094173e-06 : 1.9082149292705877e-10;

  // 1/2!, 1/3! and so on.
  static constexpr auto kExpSeries = [] {
    std::array<double, kSingle ? 6 : 12> terms{0.5};
    for (std::size_t k = 1; k < terms.size(); ++k) terms[k] = terms[k - 1] / double(k + 2);
    return terms;
  }();

  // 2/3, 2/5 and so on.
  static constexpr auto kLogSeries = [] {
    std::array<double, kSingle ? 4 : 10> terms{};
    for (std::size_t k = 0; k < terms.size(); ++k) terms[k] = 2 / double(2 * k + 3);
    return terms;
  }();

  // Fits to log(erfc(x)) / x from 0 to kErfEnd that minimise the largest relative error in erf.
  static constexpr T kErfEnd = kSingle ? 4 : 6;
  static constexpr auto kErfFit = [] {
    if constexpr (kSingle)
      return std::array{-1.1283792070358762,     -0.636616497712284,     -0.1028143997151981,   0.019321669475054523,
                        -0.00020562470593311089, -0.0012518348969106049, 0.0003810410575229721, -4.071487336403105e-05};
    else
      return std::array{
          -1.1283791670955123,    -0.6366197723676543,     -0.10277260329764257,   0.019128446908876197,
          0.00020919586759311957, -0.0016962150711626607,  0.0005901681879465302,  -2.602554837356764e-05,
          -6.41216543267647e-05,  2.90220924522427e-05,    -2.383786963859386e-06, -4.0009986496838884e-06,
          2.791101692213544e-06,  -1.0890097461471678e-06, 2.94799920992096e-07,   -5.703145841081473e-08,
          7.523498180317789e-09,  -5.546376179466624e-10,  -4.114454770433601e-12, 5.516273051553003e-12,
          -5.200377865217834e-13, 1.751879810820295e-14};
  }();

  // The coefficients rise in power. Even and odd powers are summed apart, which halves the wait for the result.
  template <std::size_t N>
  static SW_INLINE V polynomial(V x, const std::array<double, N>& coefficients) {
    static_assert(N % 2 == 0);
    const V square = x * x;
    V even = splat(T(coefficients[N - 2])), odd = splat(T(coefficients[N - 1]));
    unroll<N / 2 - 1>([&](auto i) SW_LAMBDA {
      even = even * square + T(coefficients[N - 4 - 2 * i]), odd = odd * square + T(coefficients[N - 3 - 2 * i]);
    });
    return odd * x + even;
  }

  static SW_INLINE V with_sign(V size, V x) { return V(Bits(magnitude<T>(size)) | (Bits(x) & Bits(splat(T(-0.0))))); }
  static SW_INLINE V power_of_two(V rounded) { return V(Bits(rounded) << kFraction); }

  // exp(x) = 2^n * (1 + rest), where `rounded` is n + kRounder.
  struct Split {
    V rounded, n, rest;
  };
  static SW_INLINE Split split_exp(V x) {
    const V rounded = x * std::numbers::log2e_v<T> + kRounder, n = rounded - kRounder;
    const V r = x - n * kLn2High - n * kLn2Low;
    return {rounded, n, r * r * polynomial(r, kExpSeries) + r};
  }

  static SW_INLINE V exp(V x) {
    const auto [rounded, n, rest] =
        split_exp(at_most(at_least(x, splat<T>(kSingle ? -105 : -747)), splat<T>(kSingle ? 89 : 710)));
    // 2^n comes in two halves, since it may itself be out of range.
    const V half = n * T(0.5) + kRounder, first = power_of_two(half);
    return (rest * first + first) * power_of_two(rounded - (half - kRounder));
  }

  // For x of modest size.
  static SW_INLINE V expm1(V x) {
    const Split parts = split_exp(x);
    const V scale = power_of_two(parts.rounded);
    return scale * parts.rest + (scale - 1);
  }

  static SW_INLINE V tanh(V x) {
    const V size = at_most(magnitude<T>(x), splat<T>(20)), grown = expm1(size + size);
    return with_sign(grown / (grown + 2), x);
  }

  static SW_INLINE V erf(V x) {
    const V size = at_most(magnitude<T>(x), splat(kErfEnd));
    return with_sign(expm1(size * polynomial(size, kErfFit)), x);
  }

  static SW_INLINE V log(V x) {
    // x = 2^n * (1 + f), with 1 + f between the roots of a half and of two; log(1 + f) is 2 artanh(s).
    const auto subnormal = x < Limits::min();
    const Bits bits = Bits(subnormal ? x * kWhole : x), one = Bits(splat(T(1)));
    const Bits exponent = (bits + (one - Bits(splat(std::numbers::sqrt2_v<T> / 2)))) >> kFraction;
    const V n =
        V(exponent | Bits(splat(kWhole))) - (subnormal ? splat(kWhole + kBias + kFraction) : splat(kWhole + kBias));
    const V f = V(bits + one - (exponent << kFraction)) - 1, s = f / (f + 2);
    const V result = n * kLn2High + (f - (s * (f - s * s * polynomial(s * s, kLogSeries)) - n * kLn2Low));
    const V at_zero_or_below = x == 0 ? splat(-Limits::infinity()) : splat(Limits::quiet_NaN());
    return x > 0 ? (x < Limits::infinity() ? result : x) : at_zero_or_below;
  }

  static SW_INLINE V rint(V x) {
    const V size = magnitude<T>(x);
    return size < kWhole ? with_sign(size + kWhole - kWhole, x) : x;
  }

  static SW_INLINE V floor(V x) {
    const V nearest = rint(x);
    return nearest > x ? nearest - 1 : nearest;
  }
};

}  // namespace

template <class T>
void apply_function(Opcode function, T* values, Index count) {
  using F = Functions<T>;
  using V = Vec<T>;
  const auto map = [&](auto&& of) SW_LAMBDA {
    for (Index i = 0; i < count; i += kLanes<T>) store(values + i, of(load(values + i)));
  };
  switch (function) {
    case Opcode::sign:
      return map([](V x) SW_LAMBDA { return x > 0 ? splat(T(1)) : x < 0 ? splat(T(-1)) : magnitude<T>(x); });
    case Opcode::sqrt: return map([](V x) SW_LAMBDA { return square_root<T>(x); });
    case Opcode::exp: return map([](V x) SW_LAMBDA { return F::exp(x); });
    case Opcode::log: return map([](V x) SW_LAMBDA { return F::log(x); });
    case Opcode::tanh: return map([](V x) SW_LAMBDA { return F::tanh(x); });
    case Opcode::sigmoid: return map([](V x) SW_LAMBDA { return 1 / (1 + F::exp(-x)); });
    case Opcode::erf: return map([](V x) SW_LAMBDA { return F::erf(x); });
    case Opcode::floor: return map([](V x) SW_LAMBDA { return F::floor(x); });
    case Opcode::ceil: return map([](V x) SW_LAMBDA { return -F::floor(-x); });
    case Opcode::rint: return map([](V x) SW_LAMBDA { return F::rint(x); });
    default: __builtin_unreachable();
  }
}

template void apply_function(Opcode, float*, Index);
template void apply_function(Opcode, double*, Index);

}  // namespace stridewise

#include "fused/functions.h"

#include <array>
#include <limits>
#include <numbers>
#include <stdexcept>

namespace stridewise {
namespace {

template <class T>
struct Functions {
  using V = Vec<T>;
  using B = Bundle<T>;
  using Limits = std::numeric_limits<T>;
  using Bits = Vec<std::make_unsigned_t<IntLike<T>>>;

  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kFraction = Limits::digits - 1, kBias = Limits::max_exponent - 1;
  // From here on every number is whole, so adding it rounds, and leaves the whole number in the lowest bits.
  static constexpr T kWhole = T(std::int64_t(1) << kFraction), kRounder = 1.5 * kWhole + kBias;
  // The first part is short enough for its product with any exponent to be exact.
  static constexpr T kLn2High = kSingle ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  static constexpr T kLn2Low = kSingle ? 1.4286068203094173e-06 : 1.9082149292705877e-10;

  // exp(r) for |r| up to ln(2) / 2. The short one is a fit that minimises the largest relative error in exp(r) - 1.
  static constexpr auto kExpSeries = [] {
    if constexpr (kSingle) {
      return std::array{
          1.0, 1.0, 0.49999997019768, 0.16666546463966, 0.04166743531823, 0.00836626067758, 0.00138706702273};
    } else {
      std::array<double, 14> terms{1};
      for (std::size_t k = 1; k < terms.size(); ++k) terms[k] = terms[k - 1] / double(k);
      return terms;
    }
  }();

  // 2^r for |r| up to a half.
  static constexpr auto kExp2Series = [] {
    auto terms = kExpSeries;
    double power = 1;
    for (double& term : terms) term *= power, power *= std::numbers::ln2;
    return terms;
  }();

  // 2/3, 2/5 and so on.
  static constexpr auto kLogSeries = [] {
    std::array<double, kSingle ? 4 : 10> terms{};
    for (std::size_t k = 0; k < terms.size(); ++k) terms[k] = 2 / double(2 * k + 3);
    return terms;
  }();

  // Fits to log2(erfc(x)) / x from 0 to kErfEnd, weighted by the relative error that they cause in erf.
  static constexpr T kErfEnd = kSingle ? 4 : 6;
  static constexpr auto kErfFit = [] {
    if constexpr (kSingle)
      return std::array{-1.62790709,     -0.918443464, -0.148329825,   0.0278752767,
                        -0.000296653744, -0.001806016, 0.000549726044, -5.87391459e-05};
    else
      return std::array{
          -1.627907028611115,     -0.9184481885265674,    -0.14826952512297703,    0.027596515638364988,
          0.000301804105673813,   -0.002447108261236716,  0.0008513699669107267,   -3.733097330534022e-05,
          -9.305149032130812e-05, 4.289977802059979e-05,  -4.939691354199706e-06,  -4.0634631851021775e-06,
          2.488739319798623e-06,  -4.683126295348757e-07, -2.0766005140156082e-07, 2.0904064568828172e-07,
          -9.652230194182932e-08, 3.07481000541993e-08,   -7.330165444052816e-09,  1.3325608723794826e-09,
          -1.832645303872058e-10, 1.852339110765331e-11,  -1.2999952711707754e-12, 5.661864025554106e-14,
          -1.1524620554984031e-15};
  }();

  static SW_INLINE V with_sign(V size, V x) { return V(Bits(magnitude<T>(size)) | (Bits(x) & Bits(splat(T(-0.0))))); }
  static SW_INLINE B with_sign(const B& size, const B& x) {
    return size.map([](V own, V other) SW_LAMBDA { return with_sign(own, other); }, x);
  }
  static SW_INLINE B power_of_two(const B& rounded) {
    return rounded.map([](V v) SW_LAMBDA { return V(Bits(v) << kFraction); });
  }
  static SW_INLINE B clamped(const B& x, T low, T high) {
    return x.map([=](V v) SW_LAMBDA { return at_most(at_least(v, opaque(low)), opaque(high)); });
  }
  static SW_INLINE B size_up_to(const B& x, T high) {
    return x.map([=](V v) SW_LAMBDA { return at_most(magnitude<T>(v), opaque(high)); });
  }

  // With a bound that it can see, GCC compares and blends, where one maximum or minimum would do.
  static SW_INLINE V opaque(T bound) { return in_register(splat(bound)); }

  // exp(x) = 2^n * exp(r), where `rounded` is n + `rounder`.
  struct Split {
    B rounded, r;
  };
  static SW_INLINE Split split_exp(const B& x, T rounder = kRounder) {
    const B rounded = x * std::numbers::log2e_v<T> + rounder, n = rounded - rounder;
    return {rounded, x - n * kLn2High - n * kLn2Low};
  }

  static SW_INLINE B exp(const B& x) {
    const auto [rounded, r] = split_exp(clamped(x, kSingle ? -105 : -747, kSingle ? 89 : 710));
    // 2^n comes in two halves, since it may itself be out of range.
    const B half = (rounded - kRounder) * T(0.5) + kRounder;
    return polynomial(r, kExpSeries) * power_of_two(half) * power_of_two(rounded - (half - kRounder));
  }

  // 1 / (1 + exp(-x)), with both sides halved, so that the power of two is out of range only when exp(-x) is.
  static SW_INLINE B sigmoid(const B& x) {
    const auto [rounded, r] = split_exp(clamped(x, kSingle ? -89.5 : -710.5, 50) * -1, kRounder - 1);
    return T(0.5) / (polynomial(r, kExpSeries) * power_of_two(rounded) + T(0.5));
  }

  // 2^n * (1 + rest) - 1, which keeps its digits near 0.
  static SW_INLINE B less_one(const B& rounded, const B& rest) {
    const B scale = power_of_two(rounded);
    return scale * rest + (scale - 1);
  }

  // Halved, as the sigmoid is. Past the upper bound, the power of two would overflow before its product does.
  static SW_INLINE B expm1(const B& x) {
    const auto [rounded, r] = split_exp(clamped(x, -50, kSingle ? 88.8 : 709.9), kRounder - 1);
    const B half = power_of_two(rounded);
    return with_sign((half * (r * r * polynomial<2>(r, kExpSeries) + r) + (half - T(0.5))) * 2, x);
  }

  static SW_INLINE B tanh(const B& x) {
    const B size = size_up_to(x, 20);
    const auto [rounded, r] = split_exp(size + size);
    const B grown = less_one(rounded, r * r * polynomial<2>(r, kExpSeries) + r);
    return with_sign(grown / (grown + 2), x);
  }

  // The exponent is no more exact than its polynomial, so it needs no careful split.
  static SW_INLINE B erf(const B& x) {
    const B size = size_up_to(x, kErfEnd), slope = polynomial(size, kErfFit);
    const B rounded = size * slope + kRounder, r = size * slope - (rounded - kRounder);
    return with_sign(less_one(rounded, r * polynomial<1>(r, kExp2Series)), x);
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

  // The second term makes up for what 1 + x lost in rounding.
  static SW_INLINE V log1p(V x) {
    const V sum = x + 1, lost = x - (sum - 1);
    return with_sign(log(sum) + (magnitude<T>(lost) > 0 ? lost / sum : V{}), x);
  }

  static SW_INLINE V rint(V x) {
    const V size = magnitude<T>(x);
    return size < kWhole ? with_sign(size + kWhole - kWhole, x) : x;
  }

  static SW_INLINE V floor(V x) {
    const V nearest = rint(x);
    return nearest > x ? nearest - 1 : nearest;
  }

  // sin(x), or cos(x), which is sin(x + pi / 2). The C library has float64, and angles too large to reduce in that type.
  template <bool Cosine>
  static SW_INLINE V sine(V x) {
    const Mask<T> is_far = ~(magnitude<T>(x) < T(kSingle ? 0x1p17 : 0));
    V result{};
    if constexpr (kSingle) {
      constexpr double kPiHigh = 0x1.921fb544p+1, kPiLow = 0x1.0b4611a626331p-33;  // Products with the first are exact.
      constexpr std::array kSeries{1.0, -1.0 / 6, 1.0 / 120, -1.0 / 5040, 1.0 / 362880, -1.0 / 39916800, 1.0 / 6227020800};
      using Wide = Vec<double, 2 * kVectorBytes>;
      const V rounded = (x * std::numbers::inv_pi_v<T> + T(Cosine ? 0.5 : 0)) + T(1.5 * kWhole);
      const Wide turns = __builtin_convertvector(rounded - T(1.5 * kWhole) - T(Cosine ? 0.5 : 0), Wide);
      const V r = __builtin_convertvector(__builtin_convertvector(x, Wide) - turns * kPiHigh - turns * kPiLow, V);
      result = V(Bits(r * polynomial(r * r, kSeries)) ^ (Bits(rounded) << 31));
    }
    if (any(is_far))
      for (Index l = 0; l < kLanes<T>; ++l)
        if (is_far[l]) result[l] = Cosine ? std::cos(x[l]) : std::sin(x[l]);
    return result;
  }

  static SW_INLINE V ceil(V x) { return -floor(-x); }
  static SW_INLINE V sqrt(V x) { return square_root<T>(x); }
};

template <class T, auto Function>
void map_vectors(T* values, Index count) {
  for (Index i = 0; i < count; i += kLanes<T>) store(values + i, Function(load(values + i)));
}

template <class T, auto Function>
void map_bundles(T* values, Index count) {
  for (Index i = 0; i < count; i += Bundle<T>::kSize) Function(Bundle<T>::from(values + i)).to(values + i);
}

}  // namespace

template <class T>
VectorFunction<T>* find_function(std::string_view name) {
  using F = Functions<T>;
  if (name == "sqrt") return map_vectors<T, F::sqrt>;
  if (name == "exp") return map_bundles<T, F::exp>;
  if (name == "expm1") return map_bundles<T, F::expm1>;
  if (name == "log") return map_vectors<T, F::log>;
  if (name == "log1p") return map_vectors<T, F::log1p>;
  if (name == "sin") return map_vectors<T, F::template sine<false>>;
  if (name == "cos") return map_vectors<T, F::template sine<true>>;
  if (name == "tanh") return map_bundles<T, F::tanh>;
  if (name == "sigmoid") return map_bundles<T, F::sigmoid>;
  if (name == "erf") return map_bundles<T, F::erf>;
  if (name == "floor") return map_vectors<T, F::floor>;
  if (name == "ceil") return map_vectors<T, F::ceil>;
  if (name == "rint") return map_vectors<T, F::rint>;
  throw std::invalid_argument("the native core has no function " + std::string(name));
}

template VectorFunction<float>* find_function<float>(std::string_view);
template VectorFunction<double>* find_function<double>(std::string_view);

}  // namespace stridewise

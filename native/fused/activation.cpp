// SiLU and GELU as the end of a float32 convolution, where an error counts against the size of the input.
// That allows shorter polynomials than the machine's functions have, and one loop in place of its steps.
#include <numbers>

#include "fused/functions.h"

namespace stridewise {
namespace {

using Floats = Vec<float>;
using FloatBundle = Bundle<float>;

template <class Function>
SW_INLINE void map_runs(float* values, const Runs& runs, Function&& of) {
  constexpr Index V = kLanes<float>, kSize = FloatBundle::kSize;
  const Index whole = runs.count / kSize * kSize;
  float* const first = values + runs.first;
  for (Index row = 0; whole && row < runs.rows; ++row)
    for (float *at = first + row * runs.pitch, *const end = at + whole; at < end; at += kSize)
      of(FloatBundle::from(at)).to(at);
  // What remains of the rows makes up bundles together.
  float spare[kSize] = {}, *places[4];
  Index counts[4], held = 0;
  for (Index row = 0; whole < runs.count && row < runs.rows; ++row)
    for (Index i = whole; i < runs.count; i += V) {
      float* const at = places[held] = first + row * runs.pitch + i;
      counts[held] = runs.count - i;
      store(spare + held * V, load_some(at, counts[held], at + counts[held]));
      if (++held < 4 && (row + 1 < runs.rows || i + V < runs.count)) continue;
      of(FloatBundle::from(spare)).to(spare);
      for (; held; --held) store_some(places[held - 1], load(spare + (held - 1) * V), counts[held - 1]);
    }
}

}  // namespace

void apply_smooth_activation(const Activation& activation, float* values, const Runs& runs) {
  const float gain = float(activation.gain), offset = float(activation.offset);
  if (activation.function == Activation::Function::sigmoid) {
    const float rate = float(-activation.scale * std::numbers::log2e);
    const Floats low = in_register(splat(-60.0f)), high = in_register(splat(128.0f));
    return map_runs(values, runs, [=](const FloatBundle& v) SW_LAMBDA {
      const auto [rest, power] =
          exp2_of((v * rate).map([=](Floats t) SW_LAMBDA { return at_most(at_least(t, low), high); }));
      return v / (rest * power + 1) * gain + offset;
    });
  }
  // log2 of the normal distribution's tail beyond s. The tail is then right to 3e-7, and falls all the way to 0.
  constexpr std::array kTail{-1.0, -1.15109135, -0.459254721, -0.0525611682, 0.00739746516, -0.000520448786};
  const float rate = float(activation.scale);
  const Floats low = in_register(splat(-127.0f));
  map_runs(values, runs, [=](const FloatBundle& v) SW_LAMBDA {
    const FloatBundle u = v * rate,
                      exponent = polynomial(u.map([](Floats x) SW_LAMBDA { return magnitude<float>(x); }), kTail);
    const auto [rest, power] = exp2_of(exponent.map([=](Floats t) SW_LAMBDA { return at_least(t, low); }));
    const auto side = [](Floats tail, Floats x) SW_LAMBDA { return select(Mask<float>(x), tail, 1 - tail); };
    return (rest * power).map(side, u) * v * gain + offset;
  });
}

}  // namespace stridewise

#include "pool/row_passes.h"

#include <limits>

#include "tiles/transpose.h"

namespace stridewise {
namespace {

// A sum of squares. It gives NaN where it is too small to be precise, so that the result's check fails.
template <class T>
struct Squares {
  Vec<T> value;
  Mask<T> bits;

  SW_INLINE explicit Squares(Vec<T> first) : value(first * first), bits(Mask<T>(first)) {}
  SW_INLINE void add(Vec<T> next) { next = in_register(next), value += next * next, bits |= Mask<T>(next); }
  SW_INLINE Vec<T> result() const {
    constexpr T least = std::numeric_limits<T>::min() * 64;
    return Vec<T>(Mask<T>(value) | ((value < least) & ((bits & std::numeric_limits<IntLike<T>>::max()) != 0)));
  }
};

// What is done to the source on its way into a reducer.
enum class Entry { plain, times_share, over_norm };

// Takes stripes from `first` on for as long as they have `Rows` rows, or with 0, one stripe of any number.
// Returns the one after them.
template <class T, class Reducer, Entry entry, int Rows>
__attribute__((noinline)) Index reduce_down(const DownPass<T>& pass, Index first) {
  const Index count = pass.count, end = Rows ? std::ssize(pass.stripes) : first + 1;
  const T *const source = pass.source, *const norms = pass.norms, *const shares = pass.shares;
  Ahead ahead{pass.ahead.base, pass.ahead.step, first * ceil_div(count, kLanes<T>) * pass.ahead.step};
  for (; first < end && (!Rows || pass.stripes[first].count == Rows); ++first) {
    const Stripe<T> stripe = pass.stripes[first];
    T* const target = pass.target + first * pass.pitch;
    const T* rows[Rows + 1];
    Vec<T> row_shares[Rows + 1];
    SW_EACH(j, Rows) {
      rows[j] = source + stripe.offsets[j];
      if (entry == Entry::times_share) row_shares[j] = splat(stripe.shares[j]);
    }
    const auto enter = [&](Index j, Index i) SW_LAMBDA {
      const Vec<T> value = load((Rows ? rows[j] : source + stripe.offsets[j]) + i);
      if (entry == Entry::times_share) return value * (Rows ? row_shares[j] : splat(stripe.shares[j]));
      if (entry == Entry::plain) return value;
      const Vec<T> norm = load(norms + stripe.offsets[j] + i), quotient = value / norm;
      return norm != 0 ? quotient : 0;
    };
    for_each_vector<T>(count, [&](Index i) SW_LAMBDA {
      ahead.fetch();
      Reducer result(enter(0, i));
      SW_EACH(j, Rows - 1) result.add(enter(j + 1, i));
      for (Index j = 1; !Rows && j < stripe.count; ++j) result.add(enter(j, i));
      store(target + i, entry == Entry::times_share ? result.result() * load(shares + i) : result.result());
    });
  }
  return first;
}

template <class T, class Reducer, Entry entry>
void reduce_stripes(const DownPass<T>& pass, T padding) {
  for (Index next = 0; next < std::ssize(pass.stripes);) {
    const Index rows = pass.stripes[next].count;
    if (rows == 0) std::fill_n(pass.target + next++ * pass.pitch, pass.count, padding);
    if (rows > kUnrolledTaps) next = reduce_down<T, Reducer, entry, 0>(pass, next);
    with_constant<kUnrolledTaps>(rows, [&](auto n) SW_LAMBDA { next = reduce_down<T, Reducer, entry, n>(pass, next); });
  }
}

// With `Taps` of 0, any number.
template <class T, class Reducer, int Stride, int Taps>
__attribute__((noinline)) void reduce_along(AlongPass<T> pass) {
  constexpr Index V = kLanes<T>;
  for (const Stripe<T>& stripe : pass.stripes) {
    const Vec<T> share = splat(stripe.share);
    const auto window = [&](Index i) SW_LAMBDA {
      Reducer result(load(pass.source + i));
      SW_EACH(t, Taps - 1) result.add(load(pass.source + (t + 1) * pass.gap + i));
      for (Index t = 1; !Taps && t < pass.taps; ++t) result.add(load(pass.source + t * pass.gap + i));
      return result.result();
    };
    for_each_vector<T>(pass.count, [&](Index i) SW_LAMBDA {
      SW_EACH(line, Stride) pass.ahead.fetch();
      Vec<T> value = window(i * Stride);
      if constexpr (Stride == 2) value = shuffle<V, alternate_lane<0>>(value, window(2 * i + V));
      if constexpr (std::is_same_v<Reducer, Sum<T>>) value *= share * load(pass.factors + i);
      store(pass.target + i, value);
    });
    pass.source += pass.source_pitch, pass.factors += pass.factor_pitch, pass.target += pass.pitch;
  }
}

}  // namespace

template <class T>
void DownPass<T>::run(Pooling kind, bool backward) const {
  if (kind == Pooling::max)
    return reduce_stripes<T, Maximum<T>, Entry::plain>(*this, -std::numeric_limits<T>::infinity());
  if (kind == Pooling::average)
    return (backward ? reduce_stripes<T, Sum<T>, Entry::times_share> : reduce_stripes<T, Sum<T>, Entry::plain>)(*this,
                                                                                                                0);
  (backward ? reduce_stripes<T, Sum<T>, Entry::over_norm> : reduce_stripes<T, Squares<T>, Entry::plain>)(*this, 0);
}

template <class T>
void AlongPass<T>::run(Pooling kind) const {
  with_constant<2>(stride, [&](auto s) SW_LAMBDA {
    with_constant<kUnrolledTaps + 1>(taps > kUnrolledTaps ? 1 : taps + 1, [&](auto n) SW_LAMBDA {
      (kind == Pooling::max ? reduce_along<T, Maximum<T>, s, n - 1> : reduce_along<T, Sum<T>, s, n - 1>)(*this);
    });
  });
}

template <class T>
void copy_cells(Cells<const T> from, Cells<T> to, Index rows, Index count, Index depth) {
  const auto for_each_row = [&](auto&& copy) SW_LAMBDA {
    for (Index r = 0; r < rows; ++r) copy(from.first + r * from.pitch, to.first + r * to.pitch);
  };
  const auto for_each_cell = [&](auto&& copy) SW_LAMBDA {
    for_each_row([&](const T* source, T* target) SW_LAMBDA {
      for (Index i = 0; i < count; ++i) copy(source + i * from.step, target + i * to.step);
    });
  };
  if (depth >= kLanes<T>)
    for_each_cell([=](const T* source, T* target) SW_LAMBDA {
      for_each_vector<T>(depth, [=](Index c) SW_LAMBDA { store(target + c, load(source + c)); });
    });
  else if (depth > 1)
    for_each_cell([=](const T* source, T* target) SW_LAMBDA { copy_short<T>(target, source, depth); });
  else if (from.step == 1 && to.step == 2 && count >= kLanes<T>)
    for_each_row([=](const T* source, T* target) SW_LAMBDA {
      for_each_vector<T>(count, [=](Index i) SW_LAMBDA { store_woven(target + 2 * i, load(source + i), Vec<T>{}); });
    });
  else
    for_each_cell([](const T* source, T* target) SW_LAMBDA { *target = *source; });
}

template <class T>
bool finish_norms(T* first, Index pitch, Index rows, Index count, bool take_roots) {
  FiniteCheck<T> finite;
  for (T* row = first; rows > 0; --rows, row += pitch) {
    const Vec<T> last = load(row + count - kLanes<T>);  // It overlaps the one before it.
    for_each_vector<T>(count, [&](Index i) SW_LAMBDA {
      const Vec<T> sum = i == count - kLanes<T> ? last : load(row + i);
      finite(sum);
      if (take_roots) store(row + i, square_root<T>(sum));
    });
  }
  return finite.passed();
}

template struct DownPass<float>;
template struct DownPass<double>;
template struct AlongPass<float>;
template struct AlongPass<double>;
template void copy_cells(Cells<const float>, Cells<float>, Index, Index, Index);
template void copy_cells(Cells<const double>, Cells<double>, Index, Index, Index);
template bool finish_norms(float*, Index, Index, Index, bool);
template bool finish_norms(double*, Index, Index, Index, bool);

}  // namespace stridewise

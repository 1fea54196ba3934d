// The maximum of x plus a height over each window. A minimum is that of -x, or for integers of ~x, turned back.
//
// The sums are SciPy's: the first tap's is exact, and the others are in the element's type, where integers wrap round.
#include <limits>

#include "ranks/heights.h"
#include "tuning.h"

namespace stridewise::ranks {
namespace {

// Integers add as unsigned ones, which may wrap.
template <class T>
using Summand = typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>, std::type_identity<T>>::type;

template <class T>
Summand<T> narrowed(double value) {
  if constexpr (std::is_integral_v<T>) return Summand<T>(std::abs(value) < 0x1p63 ? std::int64_t(value) : 0);
  return Summand<T>(value);
}

template <class T>
struct Lift {
  Index offset;
  Summand<T> height;
};

template <class T>
void raised_maximum(T* target, const T* keys, std::span<const Lift<T>> lifts, Index count) {
  constexpr Index lanes = kLanes<T>;
  constexpr bool is_float = std::is_floating_point_v<T>;
  constexpr T lowest = is_float ? -std::numeric_limits<T>::infinity() : std::numeric_limits<T>::lowest();
  using Flags = decltype(Vec<T>{} < Vec<T>{});
  for (Index start = 0; start < count; start += 4 * lanes) {
    const Index i = std::min(start, count - 4 * lanes);
    Vec<T> best[4];
    Flags is_nan[4] = {};
    SW_EACH(v, 4) best[v] = splat(lowest);
    for (const Lift<T>& lift : lifts) {
      const T* const source = opaque(keys + i + lift.offset);
      SW_EACH(v, 4) {
        const auto sum = Vec<T>(Vec<Summand<T>>(load(source + v * lanes)) + lift.height);
        best[v] = larger(best[v], sum);
        if constexpr (is_float) is_nan[v] |= sum != sum;
      }
    }
    SW_EACH(v, 4) store(target + i + v * lanes, Vec<T>(Flags(best[v]) | is_nan[v]));
  }
}

// Takes in one more tap, summed exactly. `zero` is the key of 0, towards which an integer's fraction is cut.
template <class T>
void add_exact_tap(T* best, const T* keys, double height, bool is_alone, T zero, Index count) {
  using Exact = std::conditional_t<std::is_integral_v<T> && sizeof(T) == 8, long double, double>;
  using Whole = std::conditional_t<sizeof(T) == 8, __int128, std::int64_t>;
  if (std::is_integral_v<T>) height = std::abs(height) < 0x1p62 ? height : 0;
  for (Index i = 0; i < count; ++i) {
    const Exact sum = (Exact(keys[i]) - zero) + height, others = is_alone ? sum : Exact(best[i]) - zero;
    if constexpr (std::is_integral_v<T>)
      best[i] = T(Whole(larger(sum, others)) + zero);
    else
      best[i] = T(sum != sum ? sum : larger(sum, others));
  }
}

// Whether the first tap's sum could differ from one in the element's type, somewhere in this tile.
template <class T>
bool needs_exact_sum(double height, const Tile& tile, Index row_keys) {
  if constexpr (std::is_floating_point_v<T>) {
    return T(height) != height;
  } else {
    if (height == 0) return false;
    if (height != std::trunc(height) || std::abs(height) > double(std::numeric_limits<T>::max() / 2)) return true;
    const Summand<T> step = narrowed<T>(height);
    decltype(Vec<T>{} < Vec<T>{}) wraps = {};
    for (const Index at : tile.staged_rows)
      for_each_vector<T>(std::max(row_keys, kLanes<T>), [&](Index i) SW_LAMBDA {
        const Vec<T> keys = load(tile.keys<T>() + at + i), sum = Vec<T>(Vec<Summand<T>>(keys) + step);
        wraps |= height > 0 ? sum < keys : sum > keys;
      });
    return any(wraps);
  }
}

template <class T>
void run_nonflat(const Tiling& tiling, const std::vector<std::vector<RaisedTap>>& channels, T zero) {
  tiling.run([&](Tile& tile, Scratch& scratch) {
    Index most = 0;
    for (const Row& row : tile.rows) most = std::max<Index>(most, std::ssize(channels[row.channel]));
    Lift<T>* const lifts = scratch.take<Lift<T>>(most);
    const Index row_keys = tile.width + tiling.axes.back().reach() * tiling.depth;
    Index channel = -1, exact = 0;
    for (const Row& row : tile.rows) {
      const std::vector<RaisedTap>& taps = channels[row.channel];
      if (channel != row.channel) {
        channel = row.channel;
        exact = !taps.empty() && needs_exact_sum<T>(taps[0].height, tile, row_keys);
        for (std::size_t t = 0; t < taps.size(); ++t) lifts[t] = {taps[t].offset, narrowed<T>(taps[t].height)};
      }
      const T* const keys = tile.keys<T>() + row.at;
      T* const result = tile.target<T>(row.y, 4 * kLanes<T>);
      raised_maximum<T>(result, keys, {lifts + exact, lifts + taps.size()}, std::max(tile.width, 4 * kLanes<T>));
      if (exact) add_exact_tap(result, keys + taps[0].offset, taps[0].height, taps.size() == 1, zero, tile.width);
      tile.deliver(result, row.y);
    }
  });
}

}  // namespace
}  // namespace stridewise::ranks

namespace stridewise {

void nonflat_filter(const OrderProblem& problem, bool minimum, const Heights& heights, const ArrayView& x,
                    const ArrayView& y, int threads) {
  using namespace ranks;
  const Element element = problem.element;
  const Index bytes = size_of(element);
  const bool is_float = element == Element::float32 || element == Element::float64;
  const KeyCode code = is_float ? KeyCode{.flipped = minimum ? sign_bit(element) : 0} : ordered_keys(element, minimum);
  const TileNeeds needs{.code = code,
                        .keys = tuning::order::tile_bytes() / bytes,
                        .cycles = (4.0 + problem.taps()) * bytes / kVectorBytes,
                        .channel_axis = heights.channel_axis};
  const Tiling tiling(problem, x, y, needs, threads);
  const auto channels = raised_taps(problem, heights, tiling);
  if (is_float)
    with_float(element, [&]<class T>(T zero) { run_nonflat(tiling, channels, zero); });
  else
    with_key(bytes, [&]<class Key>(Key) { run_nonflat(tiling, channels, Key(code.key_of(0, bytes))); });
}

}  // namespace stridewise

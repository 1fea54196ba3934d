// Which tap, and which cell of x, each result of an order filter came from. Gradients go back along these.
#include "ranks/heights.h"
#include "tuning.h"

namespace stridewise::ranks {
namespace {

template <class T>
using TapNumber = std::conditional_t<sizeof(T) == 8, std::int64_t, std::int32_t>;

// Gives the first tap whose value is the result, or else the first of all: that one's sum alone is not made in T.
template <class T>
void match_row(TapNumber<T>* found, const T* results, const T* keys, const std::vector<RaisedTap>& taps, double sign,
               Index count) {
  using Number = TapNumber<T>;
  using Value = std::conditional_t<std::is_integral_v<T>, Number, T>;
  constexpr Index lanes = kLanes<Number>;
  const auto read = [&](const T* source)
                        SW_LAMBDA { return __builtin_convertvector(load<lanes * sizeof(T)>(source), Vec<Value>); };
  for (Index i = 0; i < count; i += 4 * lanes) {
    Vec<Value> wanted[4];
    Vec<Number> winner[4];
    SW_EACH(v, 4) wanted[v] = read(results + i + v * lanes), winner[v] = splat(Number(taps[0].number));
    for (auto tap = taps.rbegin(); tap != taps.rend(); ++tap) {
      const Value height = Value(sign * tap->height);
      const Vec<Number> number = splat(Number(tap->number));
      SW_EACH(v, 4) {
        const Vec<Value> sum = read(keys + i + tap->offset + v * lanes) + height;
        const auto matches = (sum == wanted[v]) | ((sum != sum) & (wanted[v] != wanted[v]));
        winner[v] = select(matches, number, winner[v]);
      }
    }
    SW_EACH(v, 4) store(found + i + v * lanes, winner[v]);
  }
}

template <class T>
void find_taps(const Tiling& tiling, const std::vector<std::vector<RaisedTap>>& channels, double sign, const char* y,
               std::int64_t* taps) {
  using Number = TapNumber<T>;
  const TileAxis& last = tiling.axes.back();
  const Index depth = tiling.depth, y_step = last.y_step / Index(sizeof(T));
  tiling.run([&](Tile& tile, Scratch& scratch) {
    const Index cells = tile.outputs[tiling.axes.size() - 1], padded = round_up(tile.width, 4 * kLanes<Number>);
    T* const results = scratch.take<T>(padded);
    Number* const found = scratch.take<Number>(padded);
    std::fill_n(results, padded, 0);
    for (const Row& row : tile.rows) {
      for (Index d = 0; d < depth; ++d)
        copy_elements(row.y + d * sizeof(T), last.y_step, results + d, last.stride * depth * sizeof(T), cells,
                      sizeof(T), false);
      if (channels[row.channel].empty())
        std::fill_n(found, padded, -1);
      else
        match_row(found, results, tile.keys<T>() + row.at, channels[row.channel], sign, tile.width);
      std::int64_t* const target = taps + (row.y - y) / Index(sizeof(T));
      for (Index d = 0; d < depth; ++d)
        for (Index cell = 0; cell < cells; ++cell) target[cell * y_step + d] = found[cell * last.stride * depth + d];
    }
  });
}

// Turns taps into cells of x.
class CellFinder {
 public:
  CellFinder(const OrderProblem& problem, const Heights& heights, const Winners& winners)
      : problem_(problem), heights_(heights), winners_(winners), taps_(problem.taps()), offsets_(taps_) {
    for (Index tap = 0; tap < taps_; ++tap)
      for (Index a = rank() - 1, rest = tap; a >= 0; rest /= problem.axes[a--].kernel)
        offsets_[tap] += rest % problem.axes[a].kernel * problem.axes[a].dilation * winners.cell_steps[a];
  }

  // The outputs from `begin` to `end`, in row-major order.
  void run(Index begin, Index end) const {
    std::vector<Index> output(rank());
    const OrderAxis& last = problem_.axes.back();
    for (Index i = begin; i < end;) {
      bool is_inside = true;
      Index origin = 0;
      for (Index a = rank() - 1, rest = i; a >= 0; rest /= problem_.axes[a--].out) {
        const OrderAxis& axis = problem_.axes[a];
        output[a] = rest % axis.out;
        if (&axis == &last) continue;
        is_inside &= fits(axis, output[a]);
        origin += (output[a] * axis.stride - axis.before) * winners_.cell_steps[a];
      }
      for (Index& o = output.back(); o < last.out && i < end; ++o, ++i) {
        const Index tap = winners_.taps[i];
        if (tap >= 0 && is_inside && fits(last, o))
          winners_.cells[i] = origin + (o * last.stride - last.before) * winners_.cell_steps.back() + offsets_[tap];
        else
          resolve_at_border(output, i);
      }
    }
  }

 private:
  Index rank() const { return std::ssize(problem_.axes); }

  static bool fits(const OrderAxis& axis, Index output) {
    const Index start = output * axis.stride - axis.before;
    return start >= 0 && start + (axis.kernel - 1) * axis.dilation < axis.size;
  }

  Index cell_of(const std::vector<Index>& output, Index tap) const {
    Index flat = 0;
    for (Index a = rank() - 1; a >= 0; tap /= problem_.axes[a--].kernel) {
      const OrderAxis& axis = problem_.axes[a];
      const Index position = output[a] * axis.stride - axis.before + tap % axis.kernel * axis.dilation;
      const Index cell = source_cell(position, axis.size, axis.border);
      if (cell < 0) return -1;
      flat += cell * winners_.cell_steps[a];
    }
    return flat;
  }

  void resolve_at_border(const std::vector<Index>& output, Index i) const {
    Index tap = winners_.taps[i], cell = tap < 0 ? -1 : cell_of(output, tap);
    if (winners_.real_only) {
      // Padding holds the value that loses to all others, so if it won, every tap of the window ties with it.
      const Index channel_start = heights_.channel_axis < 0 ? 0 : output[heights_.channel_axis] * taps_;
      while (cell < 0 && ++tap < taps_)
        if (counts(problem_, heights_, channel_start, tap)) cell = cell_of(output, tap);
      winners_.taps[i] = cell < 0 ? -1 : tap;
    }
    winners_.cells[i] = cell;
  }

  const OrderProblem& problem_;
  const Heights& heights_;
  const Winners& winners_;
  Index taps_;
  std::vector<Index> offsets_;
};

}  // namespace
}  // namespace stridewise::ranks

namespace stridewise {

void find_winners(const OrderProblem& problem, bool minimum, const Heights& heights, const ArrayView& x,
                  const ArrayView& y, const Winners& winners, int threads) {
  using namespace ranks;
  const Index bytes = size_of(problem.element);
  const TileNeeds needs{.code = {},
                        .keys = tuning::order::tile_bytes() / bytes,
                        .cycles = 2 + problem.taps() / 4.0,
                        .channel_axis = heights.channel_axis};
  const Tiling tiling(problem, x, y, needs, threads);
  const auto find = bytes == 1   ? find_taps<std::uint8_t>
                    : bytes == 2 ? find_taps<std::uint16_t>
                    : bytes == 4 ? find_taps<float>
                                 : find_taps<double>;
  find(tiling, raised_taps(problem, heights, tiling), minimum ? -1 : 1, y.data, winners.taps);

  const CellFinder finder(problem, heights, winners);
  constexpr Index piece = tuning::threads::kTaskElements;
  Index outputs = 1;
  for (const OrderAxis& axis : problem.axes) outputs *= axis.out;
  parallel_for(ceil_div(outputs, piece), threads,
               [&](Index task) { finder.run(task * piece, std::min(outputs, (task + 1) * piece)); });
}

}  // namespace stridewise

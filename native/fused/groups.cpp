#include "fused/groups.h"

#include "fused/map.h"

namespace stridewise {
namespace {

constexpr Index kWide = kLanes<double>;
using Wide = Vec<double>;

constexpr bool is_pair(Summed what) { return what == Summed::moments || what == Summed::products; }

// One element, or a vector's worth of them, in float64.
template <class Number, class T>
SW_INLINE Number read(const T* source) {
  if constexpr (std::is_same_v<Number, double>)
    return *source;
  else
    return load_as<double>(source);
}

template <Summed What, class Number, class T>
SW_INLINE void accumulate(Number& first, Number& second, const T* x, const T* dy, Index at, Number center) {
  if constexpr (What == Summed::values) {
    first += read<Number>(x + at);
  } else if constexpr (What == Summed::dot) {
    first += read<Number>(x + at) * read<Number>(dy + at);
  } else {
    const Number u = read<Number>(x + at) - center, weight = What == Summed::moments ? u : read<Number>(dy + at);
    first += weight, second += weight * u;
  }
}

// Sums `rows` runs into one pair.
template <Summed What, class T>
SW_INLINE std::pair<double, double> sum_runs(const T* x, const T* dy, const Runs& runs, double center) {
  Wide firsts[4] = {}, seconds[4] = {};
  double first = 0, second = 0;
  for (Index row = 0; row < runs.rows; ++row) {
    Index i = runs.first + row * runs.pitch;
    const Index end = i + runs.count;
    for (; i + 4 * kWide <= end; i += 4 * kWide)
      unroll<4>([&](auto j)
                    SW_LAMBDA { accumulate<What>(firsts[j], seconds[j], x, dy, i + j * kWide, splat(center)); });
    for (; i + kWide <= end; i += kWide) accumulate<What>(firsts[0], seconds[0], x, dy, i, splat(center));
    for (const Index left = (end - i) % kWide, last = i + left; i < last; ++i)
      accumulate<What>(first, second, x, dy, i, center);
  }
  if (runs.count < kWide) return {first, second};
  const auto total = [](const Wide(&v)[4]) SW_LAMBDA { return sum_lanes<double>((v[0] + v[1]) + (v[2] + v[3])); };
  return {first + total(firsts), second + total(seconds)};
}

// Adds `Rows` runs to a pair for each position along them.
template <Summed What, int Rows, class T>
SW_INLINE void add_rows(const T* x, const T* dy, const Runs runs, const double* centers, double* firsts,
                        double* seconds) {
  const auto add = [&]<class Number>(Number, Index k) SW_LAMBDA {
    Number first = read<Number>(firsts + k), second{}, center{};
    if constexpr (is_pair(What)) second = read<Number>(seconds + k), center = read<Number>(centers + k);
    unroll<Rows>([&](auto row)
                     SW_LAMBDA { accumulate<What>(first, second, x, dy, runs.first + row * runs.pitch + k, center); });
    std::memcpy(firsts + k, &first, sizeof first);
    if constexpr (is_pair(What)) std::memcpy(seconds + k, &second, sizeof second);
  };
  const Index whole = runs.count / kWide * kWide;
  for (Index k = 0; k < whole; k += kWide) add(Wide{}, k);
  for (Index k = 0; k < runs.count % kWide; ++k) add(0.0, whole + k);
}

// The last three arrays are by group.
template <Summed What, class T>
void sum_tile(const Tiles& tiles, const Tile& tile, const T* x, const T* dy, const double* centers, double* firsts,
              double* seconds) {
  constexpr bool kPair = is_pair(What);
  const Index pitch = tiles.kept * tiles.run;
  if (tiles.run > 1) {
    for (Index k = tile.kept.begin; k < tile.kept.end; ++k) {
      const Index group = tiles.group(tile, k);
      const Runs runs{tiles.offset(tile, tile.rows.begin, k), tile.run.size(), tile.rows.size(), pitch};
      const auto [first, second] = sum_runs<What>(x, dy, runs, kPair ? centers[group] : 0);
      firsts[group] = first;
      if (kPair) seconds[group] = second;
    }
    return;
  }
  const Index group = tiles.group(tile, tile.kept.begin), count = tile.kept.size();
  std::fill_n(firsts += group, count, 0.0);
  if (kPair) std::fill_n(seconds += group, count, 0.0), centers += group;
  const auto runs = [&](Index row)
                        SW_LAMBDA { return Runs{tiles.offset(tile, row, tile.kept.begin), count, 0, pitch}; };
  Index row = tile.rows.begin;
  for (; row + 4 <= tile.rows.end; row += 4) add_rows<What, 4>(x, dy, runs(row), centers, firsts, seconds);
  for (; row < tile.rows.end; ++row) add_rows<What, 1>(x, dy, runs(row), centers, firsts, seconds);
}

template <class T>
class Sum final : public Kernel {
 public:
  Sum(const Grouping& grouping, bool mean, bool of_products, int threads)
      : tiles_(grouping, threads), divisor_(mean ? double(grouping.members()) : 1), of_products_(of_products) {
    algorithm = "group-sum";
    input_bytes.assign(1 + of_products, grouping.bytes()), output_bytes = {grouping.groups() * Index(sizeof(T))};
  }

  void run(void* const* buffers) const override {
    T* const* const arrays = reinterpret_cast<T* const*>(buffers);
    const GroupSums sums(tiles_, of_products_ ? Summed::dot : Summed::values, arrays[0], arrays[of_products_]);
    for (Index g = 0; g < tiles_.groups(); ++g) arrays[1 + of_products_][g] = T(sums.first[g] / divisor_);
  }

 private:
  Tiles tiles_;
  double divisor_;
  bool of_products_;
};

}  // namespace

Tiles::Tiles(const Grouping& grouping, int threads, bool whole_groups) : Grouping(grouping), threads_(threads) {
  using namespace tuning::groups;
  run_piece_ = whole_groups ? run : even_piece(run, kTileElements);
  if (run > 1) {
    row_piece_ = even_piece(rows, kTileElements / run_piece_);
    kept_piece_ = even_piece(kept, kTileElements / (row_piece_ * run_piece_));
  } else {
    const Index most = whole_groups ? std::clamp(kTileElements / rows, kFewestGroups, kMostGroups) : kMostGroups;
    kept_piece_ = std::min(kept, round_up(even_piece(kept, most), tuning::kCacheLineBytes / sizeof(float)));
    row_piece_ =
        whole_groups ? rows : even_piece(rows, std::clamp(kTileElements / kept_piece_, kFewestRows, kMostRows));
  }
  row_pieces_ = ceil_div(rows, row_piece_), kept_pieces_ = ceil_div(kept, kept_piece_),
  run_pieces_ = ceil_div(run, run_piece_);
  tiles_ = outer * parts() * kept_pieces_;
  batch_ = ceil_div(kTileElements / 2, row_piece_ * kept_piece_ * run_piece_);
}

Tile Tiles::tile(Index number) const {
  const Index along = number % run_pieces_, across = number / run_pieces_ % kept_pieces_,
              rest = number / run_pieces_ / kept_pieces_;
  const Index down = rest % row_pieces_;
  return {rest / row_pieces_, down * run_pieces_ + along, piece(down, row_piece_, rows),
          piece(across, kept_piece_, kept), piece(along, run_piece_, run)};
}

template <class T>
GroupSums::GroupSums(const Tiles& tiles, Summed what, const T* x, const T* dy, const double* centers) {
  const Index groups = round_up(tiles.groups(), 8), width = (is_pair(what) ? 2 : 1) * groups;
  block_ = Block(tiles.parts() * width * Index(sizeof(double)));
  double* const sums = block_.data<double>();
  const auto sum = what == Summed::values    ? sum_tile<Summed::values, T>
                   : what == Summed::dot     ? sum_tile<Summed::dot, T>
                   : what == Summed::moments ? sum_tile<Summed::moments, T>
                                             : sum_tile<Summed::products, T>;
  tiles.for_each(tuning::groups::kPassCycles, [&](const Tile& tile) {
    sum(tiles, tile, x, dy, centers, sums + tile.part * width, sums + tile.part * width + groups);
  });
  // Pairwise, so that float64 does not drift either.
  for (Index parts = tiles.parts(); parts > 1; parts = ceil_div(parts, 2))
    for (Index start = 0; start < parts / 2 * width; start += groups)
      add_run(sums + start, sums + ceil_div(parts, 2) * width + start, tiles.groups());
  first = sums, second = sums + groups;
}

template <class T>
void sum_moments(const Tiles& tiles, const Tile& tile, const T* x, const double* centers, double* firsts,
                 double* seconds) {
  sum_tile<Summed::moments>(tiles, tile, x, x, centers, firsts, seconds);
}

template <class T>
void sum_products(const Tiles& tiles, const Tile& tile, const T* x, const T* dy, const double* centers, double* firsts,
                  double* seconds) {
  sum_tile<Summed::products>(tiles, tile, x, dy, centers, firsts, seconds);
}

template <class T>
double sum_run(const T* x, Index count) {
  return sum_runs<Summed::values>(x, x, {0, count}, 0).first;
}

template GroupSums::GroupSums(const Tiles&, Summed, const float*, const float*, const double*);
template GroupSums::GroupSums(const Tiles&, Summed, const double*, const double*, const double*);
template void sum_moments(const Tiles&, const Tile&, const float*, const double*, double*, double*);
template void sum_moments(const Tiles&, const Tile&, const double*, const double*, double*, double*);
template void sum_products(const Tiles&, const Tile&, const float*, const float*, const double*, double*, double*);
template void sum_products(const Tiles&, const Tile&, const double*, const double*, const double*, double*, double*);
template double sum_run(const float*, Index);
template double sum_run(const double*, Index);

KernelPtr plan_sum_of_products(const Grouping& grouping, bool mean, const Options& options) {
  return with_float(grouping.element, [&]<class T>(T) -> KernelPtr {
    return arithmetic(std::make_shared<Sum<T>>(grouping, mean, true, options.threads), options);
  });
}

KernelPtr plan_sum(const Grouping& grouping, bool mean, const Options& options) {
  return with_float(grouping.element, [&]<class T>(T) -> KernelPtr {
    return arithmetic(std::make_shared<Sum<T>>(grouping, mean, false, options.threads), options);
  });
}

}  // namespace stridewise

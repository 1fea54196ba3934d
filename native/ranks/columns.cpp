// Ranks of large rectangles, at a nearly constant cost, from a histogram of each column (Perreault and Hébert, 2007).
//
// Bytes are their own bins. Wider keys are sorted and dealt into bins of equal size: the window's histogram then names
// a bin, and the answer is found among that bin's cells by testing which of them lie in the window.
#include "ranks/method.h"
#include "ranks/ordinals.h"
#include "tuning.h"

namespace stridewise::ranks {
namespace {

using Count = std::uint16_t;

constexpr Index kMostBins = 256;
constexpr Index kCountLanes = kLanes<Count>;

// The histograms are cumulative: a cell counts in its own bin and in all above it.
class Histograms {
 public:
  Histograms(const std::uint8_t* cell_bins, Index pitch, Index columns, Index bins, Scratch& scratch)
      : cell_bins_(cell_bins), pitch_(pitch), columns_(columns), bins_(round_up(bins, kCountLanes)) {
    counts_ = scratch.take<Count>((columns + 1) * bins_);
    std::fill_n(counts_, (columns + 1) * bins_, 0);
    counts_ += bins_;  // Column -1 stays empty.
    window_ = scratch.take<Count>(kCountLanes + bins_) + kCountLanes;
    window_[-1] = 0;
    Count* const ramp = scratch.take<Count>(3 * kMostBins);
    std::fill_n(ramp, 2 * kMostBins, 0), std::fill_n(ramp + 2 * kMostBins, kMostBins, 1);
    nothing_ = ramp, ones_ = ramp + 2 * kMostBins;
  }

  // Adds a row to every column.
  void add_row(Index row) {
    for (Index column = 0; column < columns_; ++column) {
      Count* const counts = counts_ + column * bins_;
      const Count* const added = one_cell(row, column);
      for (Index b = 0, bins = bins_; b < bins; b += kCountLanes) store(counts + b, load(counts + b) + load(added + b));
    }
  }

  // Moves the columns down to end at `row`, and slides a window along them. For each place, `found(column, bin, below)`
  // gets the bin that holds the rank, and how many of the window's cells lie in lower ones.
  template <class Found>
  SW_INLINE void sweep(Index row, Index height, Index width, Count rank, const Found& found) {
    const Index bins = bins_;
    Count* const window = window_;
    std::fill_n(window, bins, 0);
    for (Index column = 0; column < columns_; ++column) {
      Count* const counts = counts_ + column * bins;
      const Count* const left = counts_ + std::max<Index>(column - width, -1) * bins;
      const Count* const added = one_cell(row, column);
      const Count* const removed = row >= height ? one_cell(row - height, column) : nothing_;
      Vec<Count> passed = {};
      for (Index b = 0; b < bins; b += kCountLanes) {
        const Vec<Count> entering = load(counts + b) + load(added + b) - load(removed + b);
        const Vec<Count> total = load(window + b) + entering - load(left + b);
        store(counts + b, entering), store(window + b, total);
        passed -= Vec<Count>(total <= rank);
      }
      if (column + 1 < width) continue;
      std::uint64_t sums = 0;
      SW_EACH(w, kVectorBytes / 8) sums += Vec<std::uint64_t>(passed)[w];
      const Index bin = sums * 0x0001000100010001 >> 48;
      found(column + 1 - width, bin, window[bin - 1]);
    }
  }

 private:
  SW_INLINE const Count* one_cell(Index row, Index column) const { return ones_ - cell_bins_[row * pitch_ + column]; }

  const std::uint8_t* cell_bins_;
  Index pitch_, columns_, bins_;
  Count *counts_, *window_;
  const Count *nothing_, *ones_;
};

class Columns final : public RankMethod {
 public:
  Columns(const OrderProblem& problem, Index rank, Index height, Index width)
      : RankMethod(problem, rank), height_(height), width_(width) {
    algorithm = "rank-columns";
    const double wide = tuning::rank::kColumnCycles + tuning::rank::kColumnGrowth * std::sqrt(height * width);
    cycles = size_of(problem.element) == 1 ? tuning::rank::kByteColumnCycles : wide;
  }

  void run(const ArrayView& x, const ArrayView& y, int threads) const override {
    const bool has_bytes = size_of(problem.element) == 1;
    const double growth = tuning::rank::kTileGrowth * (has_bytes ? 3 : 1);
    const TileNeeds needs{.code = ordered_keys(problem.element, false),
                          .keys = std::clamp(Index(problem.taps() * growth * growth), tuning::rank::kLeastKeys,
                                             tuning::rank::kMostKeys),
                          .cycles = cycles,
                          .one_image = true};
    const Tiling tiling(problem, x, y, needs, threads);
    tiling.run([&](Tile& tile, Scratch& scratch) {
      has_bytes ? count_bytes(tiling, tile, scratch) : count_ordinals(tiling, tile, scratch);
    });
  }

 private:
  void count_bytes(const Tiling& tiling, Tile& tile, Scratch& scratch) const {
    const Index pitch = tiling.axes.end()[-2].pitch, columns = tile.width + width_ - 1;
    std::uint8_t *const keys = tile.keys<std::uint8_t>(), least = 255, most = 0;
    for (const Index at : tile.staged_rows)
      for (const std::uint8_t key : std::span(keys + at, columns))
        least = smaller(least, key), most = larger(most, key);
    for (Index i = 0; i < tile.size; i += kVectorBytes) store(keys + i, load(keys + i) - least);

    Histograms histograms(keys, pitch, columns, most - least + 1, scratch);
    Index last_row = 0;
    while (last_row + 1 < height_) histograms.add_row(last_row++);
    for (const Row& row : tile.rows) {
      std::uint8_t* const result = tile.target<std::uint8_t>(row.y, 1);
      histograms.sweep(last_row++, height_, width_, rank,
                       [&](Index column, Index bin, Index) SW_LAMBDA { result[column] = least + bin; });
      tile.deliver(result, row.y);
    }
  }

  void count_ordinals(const Tiling& tiling, Tile& tile, Scratch& scratch) const {
    const std::span<const std::uint32_t> cells = sorted_cells(tiling, tile, scratch);
    const Index pitch = tiling.axes.end()[-2].pitch, count = cells.size();
    const Index wanted_bins = std::min(kMostBins, round_up(std::sqrt(count * tuning::rank::kBinShare) + 1, kCountLanes));
    const Index bin_size = round_up(ceil_div(count, wanted_bins), 32), bins = ceil_div(count, bin_size);

    std::uint8_t* const cell_bins = scratch.take<std::uint8_t>(tile.size);
    Count *const rows = scratch.take<Count>(bins * bin_size), *const columns = scratch.take<Count>(bins * bin_size);
    const double per_pitch = 1.0 / pitch;
    for (Index bin = 0; bin < bins; ++bin) {
      for (Index i = bin * bin_size, end = std::min(count, i + bin_size); i < end; ++i) {
        const Index row = (cells[i] + 0.5) * per_pitch;
        cell_bins[cells[i]] = bin, rows[i] = row, columns[i] = cells[i] - row * pitch;
      }
    }

    Histograms histograms(cell_bins, pitch, tile.width + width_ - 1, bins, scratch);
    for (Index row = 0; row + 1 < height_; ++row) histograms.add_row(row);
    std::uint32_t* const chosen = scratch.take<std::uint32_t>(tile.size);
    struct Search {
      std::uint32_t start, lower;
    };
    Search* const searches = scratch.take<Search>(tile.width);
    const Count last_row = height_ - 1, last_column = width_ - 1;
    for (Index top = 0; top < std::ssize(tile.rows); ++top) {
      histograms.sweep(top + last_row, height_, width_, rank, [&](Index left, Index bin, Index below) SW_LAMBDA {
        searches[left] = {std::uint32_t(bin * bin_size), std::uint32_t(rank - below)};
      });
      for (Index left = 0; left < tile.width; ++left) {
        // Each cell has two bits of the mask.
        const auto in_window = [&](Index i) SW_LAMBDA {
          const auto inside = (load<32>(rows + i) - Count(top) <= last_row) &
                              (load<32>(columns + i) - Count(left) <= last_column);
          return top_bits(&inside);
        };
        for (Index i = searches[left].start, lower = 2 * searches[left].lower;; i += 32) {
          const std::uint64_t bits = in_window(i) | in_window(i + 16) << 32;
          if (lower < std::popcount(bits)) {
            chosen[top * pitch + left] = cells[i + nth_set_bit(bits, lower) / 2];
            break;
          }
          lower -= std::popcount(bits);
        }
      }
    }
    deliver_chosen(tiling, tile, chosen);
  }

  Index height_, width_;
};

}  // namespace

RankMethodPtr plan_rank_columns(const OrderProblem& problem, Index rank) {
  const std::vector<int> axes = filtered_axes(problem);
  if (axes.size() != 2 || !problem.footprint.empty()) return nullptr;
  // A count, and a coordinate in a tile, must fit 16 bits.
  const Index height = problem.axes[axes[0]].kernel, width = problem.axes[axes[1]].kernel;
  if (height * width >= 1 << 16 || std::max(height, width) > 1 << 12) return nullptr;
  return std::make_shared<Columns>(problem, rank, height, width);
}

}  // namespace stridewise::ranks

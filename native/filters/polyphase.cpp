// A signal is cut into segments of whole periods, and each lane takes one. All lanes then meet the same taps together.
#include "filters/polyphase.h"

#include <numeric>

#include "runtime/threads.h"
#include "tiles/grid.h"
#include "tiles/transpose.h"

namespace stridewise {
namespace {

template <class T>
class Polyphase final : public Kernel {
  static constexpr Index V = kLanes<T>, kVectors = 4, kLines = kVectors * V, kTapsSummedTogether = 256;

 public:
  Polyphase(const PolyphaseProblem& problem, int threads) : p_(problem), reach_(ceil_div(p_.taps, p_.up)) {
    using namespace tuning::polyphase;
    const Index period = p_.up / std::gcd(p_.up, p_.down), periods = ceil_div(p_.out, period);
    const Index signals = p_.outer * p_.inner;
    const double cells = std::max(kTileCells, kTileOverHalo * reach_);
    chunk_ = Index(std::clamp(cells * p_.up / p_.down, 1.0, cells));
    segment_ = period * even_piece(periods, std::min(ceil_div(chunk_, period), ceil_div(periods * signals, kLines)));
    chunk_ = even_piece(std::min(segment_, p_.out), 2 * chunk_);
    segments_ = ceil_div(p_.out, segment_), lines_ = signals * segments_;
    threads_ = threads_for(double(signals) * p_.out * (reach_ + kMoveTaps) / V, threads);
    constexpr Index bytes = sizeof(T);
    algorithm = "polyphase";
    input_bytes = {signals * p_.size * bytes, p_.taps * bytes}, output_bytes = {signals * p_.out * bytes};
  }

  void run(void* const* buffers) const override {
    const Index length = std::min(segment_, p_.out), chunks = ceil_div(length, chunk_);
    parallel_for(ceil_div(lines_, kLines) * chunks, threads_, [&](Index task) {
      run_task(static_cast<const T*>(buffers[0]), static_cast<const T*>(buffers[1]), static_cast<T*>(buffers[2]),
               piece(task / chunks, kLines, lines_), piece(task % chunks, chunk_, length));
    });
  }

 private:
  // Some cells of a vector's worth of segments. Surplus lanes repeat the last.
  struct Lanes {
    Index offsets[V];  // Of each one's first cell, which may lie outside its signal.
    Span inside[V], common;
    bool are_adjacent = true;

    Lanes(const Polyphase& plan, Span lines, Index size, Index segment, Span cells) : common{0, cells.size()} {
      const Index inner = plan.p_.inner;
      for (Index l = 0; l < V; ++l) {
        const Index line = std::min(lines.begin + l, lines.end - 1), row = line / inner;
        const Index first = row % plan.segments_ * segment + cells.begin;
        offsets[l] = (row / plan.segments_ * size + first) * inner + line % inner;
        inside[l] = Span::inside(first, 1, cells.size(), size);
        common = {std::max(common.begin, inside[l].begin), std::min(common.end, inside[l].end)};
        are_adjacent &= offsets[l] == offsets[0] + l;
      }
      if (common.size() <= 0) common = {0, 0};
    }

    // Visits the cells that only some lanes have, as (place in the tile, in the array).
    template <class Visit>
    void for_each_other(Index step, Visit&& visit) const {
      for (Index l = 0; l < V; ++l) {
        const auto [begin, end] = inside[l];
        for (const Span part : {Span{begin, common.begin}, {std::max(common.end, begin), end}})
          for (Index i = part.begin; i < part.end; ++i) visit(i * kLines + l, offsets[l] + i * step);
      }
    }
  };

  Index newest_cell(Index output) const { return floor_div(output * p_.down + p_.offset, p_.up); }

  void run_task(const T* x, const T* h, T* y, Span lines, Span outputs) const {
    const Span cells{newest_cell(outputs.begin) - (reach_ - 1), newest_cell(outputs.end - 1) + 1};
    Scratch scratch;
    T *const tile = scratch.take<T>(cells.size() * kLines), *const sums = scratch.take<T>(outputs.size() * kLines);
    const Index cells_apart = segment_ / (p_.up / std::gcd(p_.up, p_.down)) * (p_.down / std::gcd(p_.up, p_.down));
    for (Index l = 0; l < kLines; l += V)
      stage(x, Lanes(*this, {lines.begin + l, lines.end}, p_.size, cells_apart, cells), cells.size(), tile + l);
    const T* newest = tile + (reach_ - 1) * kLines;
    Index phase = outputs.begin * p_.down + p_.offset - newest_cell(outputs.begin) * p_.up;
    const Index whole_cells = p_.down / p_.up, more_phases = p_.down % p_.up;
    for (Index m = 0; m < outputs.size(); ++m) {
      sum(newest, h, phase, sums + m * kLines);
      const bool carries = (phase += more_phases) >= p_.up;
      phase -= carries * p_.up, newest += (whole_cells + carries) * kLines;
    }
    for (Index l = 0; l < lines.size(); l += V)
      unstage(sums + l, Lanes(*this, {lines.begin + l, lines.end}, p_.out, segment_, outputs), y);
  }

  SW_INLINE void sum(const T* cell, const T* h, Index tap, T* target) const {
    const Index taps = p_.taps, up = p_.up;
    Vec<T> totals[kVectors] = {};
    while (tap < taps) {
      Vec<T> sums[kVectors] = {};
      for (const Index end = std::min(taps, tap + kTapsSummedTogether * up); tap < end; tap += up, cell -= kLines)
        SW_EACH(v, kVectors) sums[v] += h[tap] * load(cell + v * V);
      SW_EACH(v, kVectors) totals[v] += sums[v];
    }
    SW_EACH(v, kVectors) store(target + v * V, totals[v]);
  }

  void stage(const T* x, const Lanes& lanes, Index count, T* tile) const {
    const auto [begin, end] = lanes.common;
    for (const Span part : {Span{0, begin}, {end, count}})
      for (Index i = part.begin; i < part.end; ++i) store(tile + i * kLines, Vec<T>{});
    lanes.for_each_other(p_.inner, [&](Index at, Index offset) { tile[at] = x[offset]; });
    if (lanes.are_adjacent) {
      for (Index i = begin; i < end; ++i) store(tile + i * kLines, load(x + (lanes.offsets[0] + i * p_.inner)));
    } else if (begin < end) {
      const T* rows[V];
      for (Index l = 0; l < V; ++l) rows[l] = x + (lanes.offsets[l] + begin * p_.inner);
      rows_to_lanes(rows, 0, p_.inner, end - begin, 0, tile + begin * kLines, kLines);
    }
  }

  void unstage(const T* sums, const Lanes& lanes, T* y) const {
    const Index count = lanes.common.end;
    lanes.for_each_other(p_.inner, [&](Index at, Index offset) { y[offset] = sums[at]; });
    if (lanes.are_adjacent) {
      for (Index i = 0; i < count; ++i) store(y + lanes.offsets[0] + i * p_.inner, load(sums + i * kLines));
    } else if (count) {
      T* rows[V];
      for (Index l = 0; l < V; ++l) rows[l] = y + lanes.offsets[l];
      lanes_to_rows(sums, kLines, count, rows, V, 0, p_.inner);
    }
  }

  PolyphaseProblem p_;
  Index reach_;            // The most cells that an output reads.
  Index segment_, chunk_;  // The outputs in a segment, and those of them in a task.
  Index segments_, lines_;
  int threads_;
};

}  // namespace

KernelPtr plan_polyphase(const PolyphaseProblem& problem, const Options& options) {
  return with_float(problem.element, [&]<class T>(T) -> KernelPtr {
    return arithmetic(std::make_shared<Polyphase<T>>(problem, options.threads), options);
  });
}

}  // namespace stridewise

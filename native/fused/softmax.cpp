// The softmax and its logarithm. A tile's exponentials are taken together, so short groups fill vectors too.
#include "fused/functions.h"
#include "fused/groups.h"
#include "fused/map.h"

namespace stridewise {
namespace {

// A NaN need not win, since it reaches the whole group through the sum.
template <class T>
T largest(const T* x, Index count) {
  constexpr Index V = kLanes<T>;
  T lanes[V], most = x[0];
  if (count >= V) {
    Vec<T> even = load(x + count - V), odd = load(x + std::max<Index>(count - 2 * V, 0));
    for (Index i = 0; i + 2 * V <= count; i += 2 * V)
      even = at_least(even, load(x + i)), odd = at_least(odd, load(x + i + V));
    store(lanes, at_least(even, odd));
    x = lanes, count = V;
  }
  for (Index i = 0; i < count % (2 * V); ++i) most = at_least(most, x[i]);
  return most;
}

template <class T>
class Softmax final : public Kernel {
 public:
  Softmax(const Grouping& grouping, bool log, int threads) : tiles_(grouping, threads, true), log_(log) {
    algorithm = "group-softmax";
    input_bytes = output_bytes = {grouping.bytes()};
  }

  void run(void* const* buffers) const override {
    tiles_.for_each(tuning::groups::kSoftmaxCycles, [&](const Tile& tile) {
      const Index start = tiles_.offset(tile, 0, tile.kept.begin), groups = tile.kept.size();
      const Index padded = round_up(groups * tiles_.members(), Bundle<T>::kSize);
      Scratch scratch;
      const Work work{static_cast<const T*>(buffers[0]) + start,
                      static_cast<T*>(buffers[1]) + start,
                      groups,
                      padded,
                      scratch.take<T>(padded),
                      scratch.take<T>(groups),
                      scratch.take<T>(groups),
                      scratch.take<double>(groups)};
      Bundle<T>(0).to(work.powers + padded - Bundle<T>::kSize);
      tiles_.run > 1 ? along_runs(work) : down_rows(work);
    });
  }

 private:
  struct Work {
    const T* x;
    T* y;
    Index groups, padded;
    T *powers, *peaks, *factors;
    double* totals;
  };

  T factor(double total) const { return T(log_ ? std::log(total) : 1 / total); }

  void along_runs(const Work& work) const {
    const Index n = tiles_.run;
    for (Index g = 0; g < work.groups; ++g) {
      const T *const x = work.x + g * n, peak = work.peaks[g] = largest(x, n);
      map_run(work.powers + g * n, n, [&](auto at) SW_LAMBDA { return at(x) - peak; });
    }
    // The memory would rest meanwhile, so it fetches this tile's result and the next one's input.
    constexpr Index kPiece = 512 / sizeof(T);
    for (Index i = 0; i < work.padded; i += kPiece) {
      SW_EACH(line, 8) prefetch(work.y + i, 64 * line), prefetch(work.x + i, work.groups * n * sizeof(T) + 64 * line);
      exp_(work.powers + i, std::min(kPiece, work.padded - i));
    }
    for (Index g = 0; g < work.groups; ++g) {
      const T *const x = work.x + g * n, *const powers = work.powers + g * n, peak = work.peaks[g],
                     by = factor(sum_run(powers, n));
      if (log_)
        map_run(work.y + g * n, n, [&](auto at) SW_LAMBDA { return at(x) - peak - by; });
      else
        map_run(work.y + g * n, n, [&](auto at) SW_LAMBDA { return at(powers) * by; });
    }
  }

  void down_rows(const Work work) const {
    const Index n = work.groups, rows = tiles_.rows, pitch = tiles_.kept;
    std::copy_n(work.x, n, work.peaks);
    for (Index row = 1; row < rows; ++row)
      map_run(work.peaks, n, [&](auto at) SW_LAMBDA { return at_least(at(work.peaks), at(work.x + row * pitch)); });
    for (Index row = 0; row < rows; ++row)
      map_run(work.powers + row * n, n, [&](auto at) SW_LAMBDA { return at(work.x + row * pitch) - at(work.peaks); });
    exp_(work.powers, work.padded);
    std::fill_n(work.totals, n, 0.0);
    for (Index row = 0; row < rows; ++row) add_run(work.totals, work.powers + row * n, n);
    for (Index g = 0; g < n; ++g) work.factors[g] = factor(work.totals[g]);
    for (Index row = 0; row < rows; ++row) {
      T* const y = work.y + row * pitch;
      if (log_)
        map_run(y, n, [&](auto at) SW_LAMBDA { return at(work.x + row * pitch) - at(work.peaks) - at(work.factors); });
      else
        map_run(y, n, [&](auto at) SW_LAMBDA { return at(work.powers + row * n) * at(work.factors); });
    }
  }

  VectorFunction<T>* const exp_ = find_function<T>("exp");
  Tiles tiles_;
  bool log_;
};

}  // namespace

KernelPtr plan_softmax(const Grouping& grouping, bool log, const Options& options) {
  return with_float(grouping.element, [&]<class T>(T) -> KernelPtr {
    return arithmetic(std::make_shared<Softmax<T>>(grouping, log, options.threads), options);
  });
}

}  // namespace stridewise

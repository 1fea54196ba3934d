// The largest or smallest of each group, and where it lies.
#include "runtime/threads.h"
#include "select/select.h"
#include "tiles/grid.h"

namespace stridewise {
namespace {

// The smallest is found as the largest of the negatives, by flipping the sign bits that are set in `flip`.
template <class T>
class Extremes final : public Kernel {
 public:
  Extremes(const Grouping& grouping, bool largest, bool gives_places, int threads)
      : g_(grouping), flip_(largest ? T(0.0) : T(-0.0)), gives_places_(gives_places) {
    algorithm = "group-extreme";
    input_bytes = {g_.bytes()}, output_bytes = {g_.groups() * Index(gives_places ? sizeof(Index) : sizeof(T))};
    block_ = round_up(ceil_div(tuning::threads::kTaskElements, g_.members()), g_.run == 1 ? kLanes<T> : 1);
    threads_ = threads_for(double(g_.bytes()) / tuning::copies::kBytesPerCycle, threads);
  }

  void run(void* const* buffers) const override {
    const T *const x = static_cast<const T*>(buffers[0]), *const end = x + g_.groups() * g_.members();
    const Index across = ceil_div(g_.kept, block_), height = ceil_div(block_, g_.kept);
    parallel_for(across * ceil_div(g_.outer, height), threads_, [&](Index task) {
      const Span outers = piece(task / across, height, g_.outer), kept = piece(task % across, block_, g_.kept);
      for (Index outer = outers.begin; outer < outers.end; ++outer)
        for (Index k = kept.begin; k < kept.end; k += g_.run == 1 ? kLanes<T> : 1) {
          const T* const first = x + (outer * g_.rows * g_.kept + k) * g_.run;
          const Index group = outer * g_.kept + k;
          g_.run == 1 ? in_lanes(first, end, std::min(kLanes<T>, kept.end - k), buffers[1], group)
                      : along_runs(first, buffers[1], group);
        }
    });
  }

 private:
  SW_INLINE Vec<T> flipped(Vec<T> v) const { return Vec<T>(Mask<T>(v) ^ Mask<T>(splat(flip_))); }

  // Neighbouring groups, one in each lane.
  void in_lanes(const T* x, const T* end, Index count, void* result, Index group) const {
    Vec<T> best = flipped(load_some(x, count, end));
    Mask<T> place{};
    for (Index row = 1; row < g_.rows; ++row) {
      const Vec<T> v = flipped(load_some(x + row * g_.kept, count, end));
      const Mask<T> wins = (best == best) & ~(v <= best);
      best = wins ? v : best, place = wins ? splat(IntLike<T>(row)) : place;
    }
    if (!gives_places_) return store_some(static_cast<T*>(result) + group, flipped(best), count);
    for (Index l = 0; l < count; ++l) static_cast<Index*>(result)[group + l] = place[l];
  }

  void along_runs(const T* x, void* result, Index group) const {
    const T sign = std::copysign(T(1), flip_);
    const auto larger = [](auto best, auto v) SW_LAMBDA { return ((best < v) | (v != v)) ? v : best; };
    T best = *x * sign;
    Vec<T> lanes = splat(best);
    for (const T* row = x; row < x + g_.rows * g_.kept * g_.run; row += g_.kept * g_.run) {
      if (g_.run >= kLanes<T>)
        for_each_vector<T>(g_.run, [&](Index i) SW_LAMBDA { lanes = larger(lanes, flipped(load(row + i))); });
      else
        for (Index i = 0; i < g_.run; ++i) best = larger(best, row[i] * sign);
    }
    if (g_.run >= kLanes<T>)
      for (Index l = 0; l < kLanes<T>; ++l) best = larger(best, T(lanes[l]));
    best *= sign;
    if (!gives_places_) return void(static_cast<T*>(result)[group] = best);
    const auto is_best = [&](auto v) SW_LAMBDA { return (v == best) | (v != v); };
    Index place = 0;
    while (place + kLanes<T> < g_.run && !any(is_best(load(x + place)))) place += kLanes<T>;
    while (place + 1 < g_.run && !is_best(x[place])) ++place;
    static_cast<Index*>(result)[group] = place;
  }

  Grouping g_;
  T flip_;
  bool gives_places_;
  Index block_;
  int threads_;
};

}  // namespace

KernelPtr plan_extremes(const Grouping& grouping, bool largest, bool places, const Options& options) {
  return with_float(grouping.element, [&]<class T>(T) -> KernelPtr {
    return std::make_shared<Extremes<T>>(grouping, largest, places, options.threads);
  });
}

}  // namespace stridewise

// Pooling over staged tiles, forward and backward.
#include <atomic>
#include <cmath>
#include <limits>

#include "pool/method.h"
#include "pool/passes.h"
#include "runtime/threads.h"

namespace stridewise {
namespace {

template <class T>
SW_INLINE Vec<T> magnitude(Vec<T> v) {
  return Vec<T>(Mask<T>(v) & std::numeric_limits<IntLike<T>>::max());
}

// `base` is not negative.
template <class T>
SW_INLINE Vec<T> raise(Vec<T> base, double exponent) {
  if (exponent == 1) return base;
  if (exponent == 2) return base * base;
  if (exponent == 3) return base * base * base;
  if (exponent == 0) return splat(T(1));
  if (exponent == 0.5) return square_root<T>(base);
  for (Index l = 0; l < kLanes<T>; ++l) base[l] = T(std::pow(double(base[l]), exponent));
  return base;
}

// Notices a power of a nonzero number that is too small to keep its precision, or that is not finite.
template <class T>
struct RangeCheck {
  Mask<T> seen = {};

  SW_INLINE Vec<T> operator()(Vec<T> base, Vec<T> power) {
    seen |= (base != 0) & ~((power >= std::numeric_limits<T>::min()) & (power <= std::numeric_limits<T>::max()));
    return power;
  }
};

template <class T>
class Tiled final : public PoolMethod<T> {
  static constexpr Index V = kLanes<T>;
  using Int = IntLike<T>;

 public:
  Tiled(const PoolJob& job, Lanes lanes, int threads)
      : job_(job),
        sweep_((job.backward ? Sweep::adjoint(job.axes) : Sweep::forward(job.axes)).without_wide_dilation()),
        slots_{lanes, V, job.channels, 1},
        threads_(useful(threads)),
        stack_(lanes == Lanes::boxes ? V : 1),
        staged_(job.x.planar
                    ? 1
                    : even_piece(slots_.units(), lanes == Lanes::boxes ? tuning::tiled_pool::kBoxChannels
                                                                       : tuning::staging::kCellBytes / kVectorBytes)),
        // The cells in a box decide whether a norm is computed again, and the passes decide the order of a sum.
        // So neither may depend on the threads.
        tiling_(cut(job.kind == Pooling::norm ? useful(tuning::tiled_pool::kNormThreads) : threads_)),
        passes_(sweep_, tiling_, is_max(), is_faster_by_axes(sweep_, is_max() ? tiling_ : cut(1))),
        source_{job.source(), tiling_.source, slots_},
        target_{job.target(), tiling_.target, slots_},
        source_slot_(odd_lines<T>(tiling_.source.volume() * V)),
        target_slot_(odd_lines<T>(tiling_.target.volume() * V)) {
    // Several rounds share a task, and with it the indices or divisors of its boxes.
    const Index rounds = ceil_div(slots_.units(), staged_),
                spare = ceil_div(tiling_.boxes, stack_) * rounds / (tuning::threads::kSomeTasks * threads_);
    task_slots_ = staged_ * even_piece(rounds, std::min<Index>(spare, tuning::tiled_pool::kTaskRounds));
  }

  bool run(const PoolBuffers<T>& buffers) const override {
    const Index stacks = ceil_div(tiling_.boxes, stack_), blocks = ceil_div(slots_.units(), task_slots_);
    std::atomic<bool> in_range = true;
    parallel_for(stacks * blocks, threads_, [&](Index task) {
      const Index stack = job_.x.planar ? task % stacks : task / blocks,
                  block = job_.x.planar ? task / stacks : task % blocks;
      if (!run_task(buffers, piece(stack, stack_, tiling_.boxes), piece(block, task_slots_, slots_.units())))
        in_range = false;
    });
    return in_range;
  }

 private:
  bool is_max() const { return job_.kind == Pooling::max || job_.kind == Pooling::indexed_max; }

  int useful(int threads) const {
    return threads_for(tuning::tiled_pool::kCellCycles * (job_.x.elements + job_.y.elements) / V, threads);
  }

  Tiling cut(int threads) const {
    Tiling tiling(sweep_, job_.batch);
    using namespace tuning::staging;
    const Index cache = (job_.x.planar ? light_box_bytes() : box_bytes()) / kVectorBytes / staged_;
    const Index budget = std::max(cache, tuning::tiled_pool::kBoxWindows * Index(job_.window_cells()));
    tiling.shrink(job_.x.planar ? tuning::tiled_pool::kPlanarRowSteps : kRowSteps, [&](const Tiling& t) {
      const bool lanes_full = t.boxes % stack_ == 0 || t.boxes >= kFullLanesStacks * stack_;
      const bool spread = balanced(ceil_div(t.boxes, stack_) * ceil_div(slots_.units(), staged_), threads);
      return t.source.volume() + t.target.volume() <= budget &&
             ((lanes_full && spread) || t.box_steps() <= kSmallestBoxSteps);
    });
    return tiling;
  }

  // Fills a tile with a vector per cell, combined from one factor per axis: `factor(axis, coordinate)`.
  template <class U, class Factor, class Combine>
  void fill_by_axes(const Frame& frame, std::span<const Place> places, U* tile, Vec<U> start, Factor&& factor,
                    Combine&& combine) const {
    Index count = 1;
    store(tile, start);
    for (int a = frame.rank - 1; a >= 0; count *= frame.cells[a--])
      for (Index i = frame.cells[a] - 1; i >= 0; --i) {
        Vec<U> value = splat(U(factor(a, places[0].origin[a] + i * frame.step[a])));
        for (Index l = 1; l < std::ssize(places); ++l) value[l] = U(factor(a, places[l].origin[a] + i * frame.step[a]));
        for (Index j = 0; j < count; ++j) store(tile + (i * count + j) * V, combine(load(tile + j * V), value));
      }
  }

  Int* list_indices(const Stack& stack, Scratch& scratch) const {
    Int* const tile = scratch.take<Int>(source_slot_);
    const Coord strides = dense_strides(job_.rank(), job_.x.size, 1);
    fill_by_axes(
        source_.frame, stack.source_places(), tile, Mask<T>{},
        [&](int a, Index i) { return 0 <= i && i < job_.x.size[a] ? i * strides[a] : -1; },
        [](Mask<T> a, Mask<T> b) { return (a + b) | ((a | b) < 0); });
    return tile;
  }

  T* list_divisors(const Stack& stack, Scratch& scratch) const {
    T* const tile = scratch.take<T>(job_.backward ? source_slot_ : target_slot_);
    fill_by_axes(
        job_.backward ? source_.frame : target_.frame, job_.backward ? stack.source_places() : stack.target_places(),
        tile, splat(T(job_.divisor.constant)),
        [&](int a, Index o) { return job_.counted(a, std::clamp<Index>(o, 0, job_.axes[a].out - 1)); },
        [](Vec<T> a, Vec<T> b) { return a * b; });
    for (Index i = 0, end = (job_.backward ? source_ : target_).frame.volume() * V; i < end; i += V)
      store(tile + i, 1 / load(tile + i));
    return tile;
  }

  template <class Map>
  SW_INLINE static void update(T* tile, const Frame& frame, Map&& map) {
    for (Index i = 0, end = frame.volume() * V; i < end; i += V) store(tile + i, map(load(tile + i), i));
  }

  bool run_task(const PoolBuffers<T>& buffers, Span boxes, Span slots) const {
    Scratch scratch;
    Stack stack(boxes.size(), scratch);
    stack.locate(tiling_, boxes);
    const bool indexed = job_.kind == Pooling::indexed_max, norm = job_.kind == Pooling::norm, backward = job_.backward;
    T* const in = scratch.take<T>(staged_ * source_slot_);
    T* const out = scratch.take<T>(staged_ * target_slot_ + V);
    T* const between = scratch.take<T>(2 * passes_.between * V);
    const Int* const in_indices = indexed ? list_indices(stack, scratch) : nullptr;
    Int* const out_indices = indexed ? scratch.take<Int>(staged_ * target_slot_ + V) : nullptr;
    Int* const between_indices = indexed ? scratch.take<Int>(2 * passes_.between * V) : nullptr;
    const T* const shares = job_.kind == Pooling::average ? list_divisors(stack, scratch) : nullptr;
    T* const y = norm && backward ? scratch.take<T>(staged_ * source_slot_) : nullptr;
    T* const x = norm && backward ? scratch.take<T>(staged_ * target_slot_) : nullptr;
    RangeCheck<T> range;
    FiniteCheck<T> finite;
    for (Index first = slots.begin; first < slots.end; first += staged_) {
      const Span round{first, std::min(first + staged_, slots.end)};
      source_.load(buffers.source, stack.source_places(), round, in, source_slot_,
                   is_max() ? -std::numeric_limits<T>::infinity() : 0);
      if (y) source_.load(buffers.y, stack.source_places(), round, y, source_slot_, 0);
      if (x) target_.load(buffers.x, stack.target_places(), round, x, target_slot_, 0);
      for (Index s = 0; s < round.size(); ++s) {
        T *const from = in + s * source_slot_, *const to = out + s * target_slot_;
        const auto share = [=](Vec<T> v, Index i) SW_LAMBDA { return v * load(shares + i); };
        if (shares && backward) update(from, source_.frame, share);
        if (norm) enter_norm(from, y ? y + s * source_slot_ : nullptr, range);
        reduce(from, in_indices, between, between_indices, to, indexed ? out_indices + s * target_slot_ : nullptr);
        if (shares && !backward) update(to, target_.frame, share);
        if (norm) leave_norm(to, x ? x + s * target_slot_ : nullptr, finite);
      }
      target_.store(buffers.target, stack.target_places(), round, out, target_slot_);
      // Staging only moves bits, so indices of the same width go the same way.
      if (indexed)
        target_.store(reinterpret_cast<T*>(buffers.indices), stack.target_places(), round,
                      reinterpret_cast<T*>(out_indices), target_slot_);
    }
    return !any(range.seen) && finite.passed();
  }

  void reduce(const T* from, const Int* from_indices, T* between, Int* between_indices, T* out,
              Int* out_indices) const {
    for (std::size_t s = 0; s < passes_.stages.size(); ++s) {
      const bool last = s + 1 == passes_.stages.size();
      const Index half = s % 2 * passes_.between * V;
      T* const to = last ? out : between + half;
      Int* const to_indices = last || !out_indices ? out_indices : between_indices + half;
      for (const PoolPass& pass : passes_.stages[s]) {
        if (out_indices)
          indexed_max_pass(pass, from, from_indices, to, to_indices);
        else if (is_max())
          max_pass(pass, from, to);
        else
          sum_pass(pass, from, to);
      }
      from = to, from_indices = to_indices;
    }
  }

  // Calls `body` with p, which is a constant where it is 2, so that the loops within have no branch.
  template <class Body>
  SW_INLINE void with_power(Body&& body) const {
    if (job_.p == 2)
      body(std::integral_constant<int, 2>{});
    else
      body(job_.p);
  }

  // Forward, |x|^p; backward, dy / y^(p - 1).
  void enter_norm(T* tile, const T* y, RangeCheck<T>& checked) const {
    RangeCheck<T> range = checked;
    with_power([&](auto p) SW_LAMBDA {
      if (!y)
        return update(tile, source_.frame,
                      [&](Vec<T> v, Index) SW_LAMBDA { return range(v, raise<T>(magnitude<T>(v), p)); });
      update(tile, source_.frame, [&](Vec<T> dy, Index i) SW_LAMBDA {
        const Vec<T> norm = load(y + i), scaled = dy / range(norm, raise<T>(norm, p - 1));
        return norm != 0 ? scaled : 0;
      });
    });
    checked = range;
  }

  // Forward, the root; backward, the product with sign(x) |x|^(p - 1).
  void leave_norm(T* tile, const T* x, FiniteCheck<T>& checked) const {
    FiniteCheck<T> finite = checked;
    with_power([&](auto p) SW_LAMBDA {
      if (!x)
        return update(tile, target_.frame,
                      [&](Vec<T> sum, Index) SW_LAMBDA { return finite(sum), raise<T>(sum, 1.0 / p); });
      update(tile, target_.frame, [&](Vec<T> sum, Index i) SW_LAMBDA {
        Vec<T> slope = load(x + i);
        if (p != 2) {
          const Vec<T> size = raise<T>(magnitude<T>(slope), p - 1);
          slope = slope > 0 ? size : slope < 0 ? -size : slope;
        }
        return finite(sum * slope), sum * slope;
      });
    });
    checked = finite;
  }

  PoolJob job_;
  Sweep sweep_;
  Slots slots_;
  int threads_;
  Index stack_, staged_, task_slots_;  // Boxes in a task; slots staged at once, and in a task.
  Tiling tiling_;
  PoolPasses passes_;
  Stage<T> source_, target_;
  Index source_slot_, target_slot_;
};

}  // namespace

template <class T>
std::unique_ptr<PoolMethod<T>> plan_tiled_pool(const PoolJob& job, Lanes lanes, int threads) {
  return std::make_unique<Tiled<T>>(job, lanes, threads);
}

template std::unique_ptr<PoolMethod<float>> plan_tiled_pool(const PoolJob&, Lanes, int);
template std::unique_ptr<PoolMethod<double>> plan_tiled_pool(const PoolJob&, Lanes, int);

}  // namespace stridewise

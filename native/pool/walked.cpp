// Walked pooling one channel at a time, with vectors along the row where that is contiguous. It takes any window.
#include <cmath>

#include "pool/walk.h"

namespace stridewise {
namespace {

template <class T>
class Walked final : public PoolMethod<T> {
  static constexpr Index V = kLanes<T>;
  static constexpr bool kFloat = std::is_floating_point_v<T>;
  using Buffers = PoolBuffers<T>;

 public:
  Walked(const PoolJob& job, int threads) : job_(job), walk_(job_, false, threads) {}

  bool run(const Buffers& buffers) const override {
    walk_.run(buffers, [&](auto&& walk_with, Span channels) {
      walk_with([&](const Buffers& at, const Reach<T>& reach) { reduce_channels(at, reach, channels); });
    });
    return true;
  }

 private:
  void reduce_channels(const Buffers& at, const Reach<T>& reach, Span channels) const {
    const int last = job_.rank() - 1;
    const Index stride = job_.source().stride[last], to_stride = job_.target().stride[last];
    for (Index c = channels.begin; c < channels.end; ++c) {
      const Index from = c * job_.source().channel_stride, to = c * job_.target().channel_stride;
      const T* const source = at.source + from;
      if (job_.kind == Pooling::max || job_.kind == Pooling::indexed_max) {
        at.target[to] = maximum(source, stride, reach, at.indices ? at.indices + to : nullptr);
      } else if constexpr (kFloat) {
        if (job_.kind == Pooling::norm) {
          at.target[to] =
              job_.backward ? norm_gradient(source, at.y + from, at.x[to], stride, reach) : norm(source, stride, reach);
        } else if (job_.backward) {
          double sum = 0;
          reach.for_each_cell([&](Index cell, Index r, Index i) {
            sum += double(source[cell * stride]) * reach.row_shares[r] * reach.run_shares[i];
          });
          if (to_stride == 1)
            std::fill_n(at.target + to, reach.repeats, T(sum));
          else
            for (Index copy = 0; copy < reach.repeats; ++copy) at.target[to + copy * to_stride] = T(sum);
        } else {
          at.target[to] = T(total(source, stride, reach) / reach.divisor);
        }
      }
    }
  }

  static T maximum(const T* source, Index stride, const Reach<T>& reach, IntLike<T>* index) {
    T best = kLowest<T>;
    Index where = reach.cells() ? reach.rows[0] + reach.run.first : -1;
    const auto offer = [&](T next, Index cell) SW_LAMBDA {
      if (!(next <= best) && best == best) best = next, where = cell;
    };
    if (stride * reach.run.step == 1 && reach.run.count >= V && !index) {
      Maximum<T> lanes(splat(best));
      for (Index r = 0; r < reach.row_count; ++r)
        for (Index i = 0; i < reach.run.count; i += V)
          lanes.add(load(source + reach.rows[r] + reach.run.first + std::min(i, reach.run.count - V)));
      for (Index l = 0; l < V; ++l) offer(lanes.result()[l], 0);
    } else {
      reach.for_each_cell([&](Index cell, Index, Index) SW_LAMBDA { offer(source[cell * stride], cell); });
    }
    if (index) *index = IntLike<T>(where);
    return best;
  }

  static double total(const T* source, Index stride, const Reach<T>& reach) {
    const Index step = stride * reach.run.step, count = reach.run.count;
    double sum = 0;
    for (Index r = 0; r < reach.row_count; ++r)
      for (Index first = 0; first < count; first += kShortSum * V) {
        const T* const cells = source + (reach.rows[r] + reach.run.first) * stride;
        const Index end = std::min(count, first + kShortSum * V);
        Index i = first;
        double part = 0;
        if (step == 1 && end - i >= V) {
          Vec<T> lanes[4] = {};
          for (; i + 4 * V <= end; i += 4 * V)
            SW_EACH(j, 4) lanes[j] += load(cells + i + j * V);
          for (; i + V <= end; i += V) lanes[0] += load(cells + i);
          part = sum_lanes<T>(lanes[0] + lanes[1] + (lanes[2] + lanes[3]));
        }
        for (; i < end; ++i) part += cells[i * step];
        sum += part;
      }
    return sum;
  }

  double raise(double base, double exponent) const {
    return exponent == 1 ? base : exponent == 2 ? base * base : std::pow(base, exponent);
  }

  // Dividing by the largest magnitude first keeps every power within range.
  T norm(const T* source, Index stride, const Reach<T>& reach) const {
    double largest = 0, sum = 0;
    reach.for_each_cell([&](Index cell, Index, Index) {
      if (const double next = std::abs(source[cell * stride]); !(next <= largest) && largest == largest) largest = next;
    });
    if (largest == 0 || !std::isfinite(largest) || std::isinf(job_.p)) return T(largest);
    reach.for_each_cell(
        [&](Index cell, Index, Index) { sum += raise(std::abs(source[cell * stride]) / largest, job_.p); });
    return T(largest * raise(sum, 1 / job_.p));
  }

  T norm_gradient(const T* dy, const T* y, T x, Index stride, const Reach<T>& reach) const {
    double sum = 0;
    if (x != 0)
      reach.for_each_cell([&](Index cell, Index, Index) {
        sum += dy[cell * stride] * raise(std::abs(double(x)) / y[cell * stride], job_.p - 1);
      });
    return T(x < 0 ? -sum : x == x || !reach.cells() ? sum : x);
  }

  PoolJob job_;
  WindowWalk<T> walk_;
};

}  // namespace

template <class T>
std::unique_ptr<PoolMethod<T>> plan_walked_pool(const PoolJob& job, int threads) {
  if (job.has_channel_vectors(kLanes<T>) && job.kind != Pooling::norm) return plan_walk_by_vectors<T>(job, threads);
  return std::make_unique<Walked<T>>(job, threads);
}

template std::unique_ptr<PoolMethod<float>> plan_walked_pool(const PoolJob&, int);
template std::unique_ptr<PoolMethod<double>> plan_walked_pool(const PoolJob&, int);
template std::unique_ptr<PoolMethod<std::int64_t>> plan_walked_pool(const PoolJob&, int);

}  // namespace stridewise

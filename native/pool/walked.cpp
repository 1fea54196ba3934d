// Pooling that walks each window where it lies, clipped to the image, so that it needs no tile.
#include <cmath>
#include <limits>

#include "pool/method.h"
#include "runtime/threads.h"

namespace stridewise {
namespace {

// Sums are carried in T over this many terms at most, and in double beyond.
constexpr Index kShortSum = 64;

// A gradient this large would only push its inputs out of the cache.
constexpr Index kStreamedBytes = 8 << 20;

// The source cells of one target cell: a run in each of several rows. Offsets count cells, not elements.
template <class T>
struct Reach {
  const Index* rows;
  Index row_count;
  Run run;
  const T *row_shares, *run_shares;  // Backward, the two factors of one over each window's divisor.
  double divisor;
  Index repeats;  // Backward, how many neighbouring target cells have this reach.
  Index target;

  Index cells() const { return row_count * run.count; }

  template <class Visit>
  SW_INLINE void for_each_cell(Visit&& visit) const {
    for (Index r = 0; r < row_count; ++r)
      for (Index i = 0, cell = rows[r] + run.first; i < run.count; ++i, cell += run.step) visit(cell, r, i);
  }
};

template <int N>
using Count = std::integral_constant<int, N>;

template <class T>
constexpr T kLowest =
    std::numeric_limits<T>::has_infinity ? -std::numeric_limits<T>::infinity() : std::numeric_limits<T>::min();

template <class T>
class Walked final : public PoolMethod<T> {
  static constexpr Index V = kLanes<T>;
  static constexpr bool kFloat = std::is_floating_point_v<T>;
  using Buffers = PoolBuffers<T>;

 public:
  Walked(const PoolJob& job, int threads) : job_(job), last_(job.rank() - 1) {
    const Layout& target = job.target();
    const double per_cell = 2 + job.window_cells() * job.y.elements / target.elements;
    vectors_ = job.has_channel_vectors(V) && job.kind != Pooling::norm;
    const double per_channel = per_cell * (vectors_ ? 1.0 / V : job.kind == Pooling::norm ? 20 : 0.5);
    threads_ = threads_for(per_channel * target.elements, threads);
    // A task of some 30,000 cycles takes channels first, as far as they share cache lines, then cells, then rows.
    double wanted = 30000 / per_channel;
    const auto take = [&](Index total, double least, double most) {
      const Index taken = even_piece(total, Index(std::clamp(wanted, least, most)));
      wanted /= taken;
      return taken;
    };
    rows_ = volume(last_, target.size);
    const Index cells = rows_ * target.size[last_];
    channels_ =
        job.x.planar ? take(job.channels, 1, cells == 1 ? 4096 : 16) : round_up(take(job.channels, 8 * V, 4096), V);
    width_ = take(target.size[last_], 1, 4096), height_ = take(rows_, 1, 4096);
  }

  bool run(const Buffers& buffers) const override {
    const Index width = job_.target().size[last_];
    const Index across = ceil_div(width, width_), down = ceil_div(rows_, height_),
                blocks = ceil_div(job_.channels, channels_);
    const bool streams = vectors_ && job_.backward && job_.x.elements * Index(sizeof(T)) >= kStreamedBytes &&
                         (reinterpret_cast<std::uintptr_t>(buffers.target) | job_.channels * sizeof(T)) % 64 == 0;
    parallel_for(job_.batch * blocks * down * across, threads_, [&](Index task) {
      Span channels = piece(task / across / down % blocks, channels_, job_.channels);
      const Index image = task / across / down / blocks;
      if (vectors_) {
        // A last block narrower than a vector joins the one before it.
        if (channels.size() < V) return;
        if (job_.channels - channels.end < V) channels.end = job_.channels;
      }
      const Span rows = piece(task / across % down, height_, rows_), cells = piece(task % across, width_, width);
      const auto walk_with = [&](auto&& reduce) { walk(buffers, image, rows, cells, reduce); };
      if (vectors_)
        walk_vectors(walk_with, channels, streams);
      else
        walk_with([&](const Buffers& at, const Reach<T>& reach) { reduce_channels(at, reach, channels); });
      if (streams) finish_streaming();
    });
    return true;
  }

 private:
  Run run_of(int axis, Index i) const {
    return job_.backward ? windows_of(job_.axes[axis], i) : cells_of(job_.axes[axis], i);
  }
  bool shares() const { return job_.backward && job_.kind == Pooling::average; }

  // Calls `reduce` for target cells, with the buffers moved to their image and cell.
  template <class Reduce>
  void walk(const Buffers& buffers, Index image, Span rows, Span cells, Reduce&& reduce) const {
    const Layout &source = job_.source(), &target = job_.target();
    const Coord strides = dense_strides(job_.rank(), source.size, 1);
    const bool averages = job_.kind == Pooling::average && !job_.backward;
    std::vector<Run> runs;
    std::vector<Index> offsets, counts, firsts;
    std::vector<T> row_shares, run_shares;
    runs.reserve(cells.size());
    for (Index i = cells.begin; i < cells.end; ++i) {
      runs.push_back(run_of(last_, i));
      if (averages) counts.push_back(job_.counted(last_, i));
      if (!shares()) continue;
      firsts.push_back(std::ssize(run_shares));
      for (Index j = 0; j < runs.back().count; ++j)
        run_shares.push_back(T(1) / T(job_.counted(last_, runs.back().first + j * runs.back().step)));
    }
    for (Index row = rows.begin; row < rows.end; ++row) {
      Run outer[kMaxRank];
      Coord extent, steps;
      Index base = 0;
      double divisor = job_.divisor.constant;
      for (Index a = last_ - 1, rest = row; a >= 0; rest /= target.size[a--]) {
        outer[a] = run_of(int(a), rest % target.size[a]);
        extent[a] = outer[a].count, steps[a] = outer[a].step * strides[a], base += outer[a].first * strides[a];
        if (averages) divisor *= job_.counted(int(a), rest % target.size[a]);
      }
      offsets.resize(volume(last_, extent));
      list_offsets(last_, extent, steps, base, offsets.data());
      row_shares.clear();
      if (shares())
        for_each_point(last_, extent, [&](const Coord& at) {
          double count = divisor;
          for (int a = 0; a < last_; ++a) count *= job_.counted(a, outer[a].first + at[a] * outer[a].step);
          row_shares.push_back(T(1 / count));
        });
      for (Index i = 0, repeats; i < cells.size(); i += repeats) {
        for (repeats = 1; shares() && i + repeats < cells.size() && runs[i + repeats] == runs[i];) ++repeats;
        const Index from = image * source.image_stride;
        const Index cell = row * target.size[last_] + cells.begin + i,
                    to = image * target.image_stride + cell * target.stride[last_];
        const auto moved = [](auto* pointer, Index offset) SW_LAMBDA { return pointer ? pointer + offset : pointer; };
        reduce(Buffers{buffers.source + from, buffers.target + to, moved(buffers.indices, to), moved(buffers.y, from),
                       moved(buffers.x, to), moved(buffers.winners, from)},
               Reach<T>{offsets.data(), std::ssize(offsets), runs[i], row_shares.data(),
                        shares() ? run_shares.data() + firsts[i] : nullptr, averages ? divisor * counts[i] : 1, repeats,
                        cell});
      }
    }
  }

  // Channels last: up to Most vectors of channels at once. The last vector overlaps the one before it.
  template <int Most, class Walk, class Reduce>
  static void walk_blocks(Walk&& walk_with, Span channels, Reduce&& reduce) {
    walk_with([&](const Buffers& at, const Reach<T>& reach) SW_LAMBDA {
      Index c = channels.begin;
      for (; c + Most * V <= channels.end; c += Most * V) reduce(Count<Most>{}, at, reach, c);
      for (; c + 2 * V <= channels.end; c += 2 * V) reduce(Count<2>{}, at, reach, c);
      for (; c < channels.end; c += V) reduce(Count<1>{}, at, reach, std::min(c, channels.end - V));
    });
  }

  template <class Walk>
  void walk_vectors(Walk&& walk_with, Span channels, bool streams) const {
    const Index stride = job_.channels;
    if (job_.kind == Pooling::max)
      return walk_blocks<4>(walk_with, channels,
                            [=]<int n>(Count<n>, const Buffers& at, const Reach<T>& reach, Index c) SW_LAMBDA {
                              Maximum<T> best[n];
                              SW_EACH(j, n) best[j] = Maximum<T>(splat(kLowest<T>));
                              reach.for_each_cell([&](Index cell, Index, Index) SW_LAMBDA {
                                SW_EACH(j, n) best[j].add(load(at.source + cell * stride + c + j * V));
                              });
                              SW_EACH(j, n) store(at.target + c + j * V, best[j].result());
                            });
    if (job_.kind == Pooling::indexed_max && job_.backward)
      return walk_blocks<8>(
          walk_with, channels, [=]<int n>(Count<n>, const Buffers& at, const Reach<T>& reach, Index c) SW_LAMBDA {
            Vec<T> sum[n];
            SW_EACH(j, n) sum[j] = Vec<T>{};
            reach.for_each_cell([&](Index cell, Index, Index) SW_LAMBDA {
              SW_EACH(j, n) {
                const Index i = cell * stride + c + j * V;
                sum[j] += Vec<T>((load(at.winners + i) == IntLike<T>(reach.target)) & Mask<T>(load(at.source + i)));
              }
            });
            SW_EACH(j, n) stream(at.target + c + j * V, sum[j], streams);
          });
    if (job_.kind == Pooling::indexed_max)
      return walk_blocks<4>(
          walk_with, channels, [=]<int n>(Count<n>, const Buffers& at, const Reach<T>& reach, Index c) SW_LAMBDA {
            Vec<T> best[n];
            Mask<T> where[n];
            const auto first = splat(IntLike<T>(reach.cells() ? reach.rows[0] + reach.run.first : -1));
            SW_EACH(j, n) best[j] = splat(kLowest<T>), where[j] = first;
            reach.for_each_cell([&](Index cell, Index, Index) SW_LAMBDA {
              SW_EACH(j, n) {
                const Vec<T> next = load(at.source + cell * stride + c + j * V);
                const auto wins = beats(next, best[j]);
                best[j] = select(wins, next, best[j]), where[j] = select(wins, splat(IntLike<T>(cell)), where[j]);
              }
            });
            SW_EACH(j, n) store(at.target + c + j * V, best[j]), store(at.indices + c + j * V, where[j]);
          });
    if constexpr (kFloat) {
      if (job_.backward)
        walk_sums<true>(walk_with, channels, streams);
      else
        walk_sums<false>(walk_with, channels, streams);
    }
  }

  template <bool Backward, class Walk>
  void walk_sums(Walk&& walk_with, Span channels, bool streams) const {
    const Index stride = job_.channels;
    walk_blocks<8>(walk_with, channels,
                   [=]<int n>(Count<n>, const Buffers& at, const Reach<T>& reach, Index c) SW_LAMBDA {
                     Vec<T> sum[n];
                     const auto clear = [&]() SW_LAMBDA {
                       SW_EACH(j, n) sum[j] = Vec<T>{};
                     };
                     const auto add = [&](Index cell, Index r, Index i) SW_LAMBDA {
                       const T share = Backward ? reach.row_shares[r] * reach.run_shares[i] : 1;
                       SW_EACH(j, n) sum[j] += share * load(at.source + cell * stride + c + j * V);
                     };
                     clear();
                     if (reach.cells() <= kShortSum) {
                       reach.for_each_cell(add);
                       if constexpr (!Backward) {
                         SW_EACH(j, n) sum[j] /= T(reach.divisor);
                       }
                     } else {
                       double totals[n * V] = {};
                       T lanes[n * V];
                       Index left = reach.cells();
                       reach.for_each_cell([&](Index cell, Index r, Index i) SW_LAMBDA {
                         add(cell, r, i);
                         if (--left % kShortSum) return;
                         SW_EACH(j, n) store(lanes + j * V, sum[j]);
                         for (Index l = 0; l < n * V; ++l) totals[l] += lanes[l];
                         clear();
                       });
                       for (Index l = 0; l < n * V; ++l) lanes[l] = T(totals[l] / reach.divisor);
                       SW_EACH(j, n) sum[j] = load(lanes + j * V);
                     }
                     for (Index copy = 0; copy < (Backward ? reach.repeats : 1); ++copy)
                       SW_EACH(j, n) stream(at.target + copy * stride + c + j * V, sum[j], Backward && streams);
                   });
  }

  // One channel at a time, with vectors along the row where that is contiguous.
  void reduce_channels(const Buffers& at, const Reach<T>& reach, Span channels) const {
    const Index stride = job_.source().stride[last_], to_stride = job_.target().stride[last_];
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
  int last_, threads_;
  bool vectors_;
  Index rows_;
  Index channels_, height_, width_;  // What one task takes.
};

}  // namespace

template <class T>
std::unique_ptr<PoolMethod<T>> plan_walked_pool(const PoolJob& job, int threads) {
  return std::make_unique<Walked<T>>(job, threads);
}

template std::unique_ptr<PoolMethod<float>> plan_walked_pool(const PoolJob&, int);
template std::unique_ptr<PoolMethod<double>> plan_walked_pool(const PoolJob&, int);
template std::unique_ptr<PoolMethod<std::int64_t>> plan_walked_pool(const PoolJob&, int);

}  // namespace stridewise

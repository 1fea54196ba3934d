// Walked pooling of channels-last arrays, several vectors of channels at a time.
#include "pool/walk.h"

namespace stridewise {
namespace {

template <class T>
class WalkedVectors final : public PoolMethod<T> {
  static constexpr Index V = kLanes<T>;
  static constexpr bool kFloat = std::is_floating_point_v<T>;
  using Buffers = PoolBuffers<T>;

 public:
  WalkedVectors(const PoolJob& job, int threads) : job_(job), walk_(job_, true, threads) {}

  bool run(const Buffers& buffers) const override {
    const bool streams = job_.backward && job_.x.elements * Index(sizeof(T)) >= tuning::walked_pool::kStreamedBytes &&
                         (reinterpret_cast<std::uintptr_t>(buffers.target) | job_.channels * sizeof(T)) % 64 == 0;
    walk_.run(buffers, [&](auto&& walk_with, Span channels) {
      walk_vectors(walk_with, channels, streams);
      if (streams) finish_streaming();
    });
    return true;
  }

 private:
  // The first channels of N vectors. The last may overlap the one before it.
  template <int N>
  struct Vectors {
    Index first, end;
    SW_INLINE Index operator[](int j) const { return j + 1 < N ? first + j * V : std::min(first + j * V, end - V); }
  };

  // Up to Most vectors of channels at once.
  template <int Most, class Walk, class Reduce>
  static void walk_blocks(Walk&& walk_with, Span channels, Reduce&& reduce) {
    walk_with([=](const Buffers& at, const Reach<T>& reach) SW_LAMBDA {
      Index c = channels.begin;
      const auto take = [&]<int n>() SW_LAMBDA {
        for (; c + (n - 1) * V < channels.end; c += n * V) reduce(at, reach, Vectors<n>{c, channels.end});
      };
      if constexpr (Most > 4) take.template operator()<Most>();
      take.template operator()<4>(), take.template operator()<2>(), take.template operator()<1>();
    });
  }

  template <class Walk>
  void walk_vectors(Walk&& walk_with, Span channels, bool streams) const {
    const Index stride = job_.channels;
    if (job_.kind == Pooling::max)
      return walk_blocks<4>(walk_with, channels,
                            [=]<int n>(const Buffers& at, const Reach<T>& reach, Vectors<n> c) SW_LAMBDA {
                              Maximum<T> best[n];
                              SW_EACH(j, n) best[j] = Maximum<T>(splat(kLowest<T>));
                              reach.for_each_cell([&](Index cell, Index, Index) SW_LAMBDA {
                                SW_EACH(j, n) best[j].add(load(at.source + cell * stride + c[j]));
                              });
                              SW_EACH(j, n) store(at.target + c[j], best[j].result());
                            });
    if (job_.kind == Pooling::indexed_max && job_.backward)
      return walk_blocks<8>(walk_with, channels,
                            [=]<int n>(const Buffers& at, const Reach<T>& reach, Vectors<n> c) SW_LAMBDA {
                              for (Index copy = 0; copy < reach.repeats; ++copy) {
                                const auto own = splat(IntLike<T>(reach.target + copy));
                                Vec<T> sum[n];
                                SW_EACH(j, n) sum[j] = Vec<T>{};
                                reach.for_each_cell([&](Index cell, Index, Index) SW_LAMBDA {
                                  SW_EACH(j, n) {
                                    const Index i = cell * stride + c[j];
                                    sum[j] += Vec<T>((load(at.winners + i) == own) & Mask<T>(load(at.source + i)));
                                  }
                                });
                                SW_EACH(j, n) stream(at.target + copy * stride + c[j], sum[j], streams);
                              }
                            });
    if (job_.kind == Pooling::indexed_max)
      return walk_blocks<4>(
          walk_with, channels, [=]<int n>(const Buffers& at, const Reach<T>& reach, Vectors<n> c) SW_LAMBDA {
            Vec<T> best[n];
            Mask<T> where[n];
            const auto first = splat(IntLike<T>(reach.cells() ? reach.rows[0] + reach.run.first : -1));
            const auto search = [&](auto&& offer) SW_LAMBDA {
              SW_EACH(j, n) best[j] = splat(kLowest<T>), where[j] = first;
              reach.for_each_cell([&](Index cell, Index, Index) SW_LAMBDA {
                SW_EACH(j, n) offer(j, in_register(load(at.source + cell * stride + c[j])), splat(IntLike<T>(cell)));
              });
            };
            // Here no comparison waits for the one before it. A NaN needs the slower rule.
            FiniteCheck<T> finite;
            search([&](int j, Vec<T> next, Mask<T> cell) SW_LAMBDA {
              const Vec<T> before = std::exchange(best[j], next > best[j] ? next : best[j]);
              where[j] = best[j] == before ? where[j] : cell;
              finite(next);
            });
            if (!finite.passed())
              search([&](int j, Vec<T> next, Mask<T> cell)
                         SW_LAMBDA { keep_greater<T>(best[j], where[j], next, cell); });
            SW_EACH(j, n) store(at.target + c[j], best[j]), store(at.indices + c[j], where[j]);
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
    const Index stride = job_.channels, lead = round_up(tuning::staging::kLeadBytes, stride * Index(sizeof(T)));
    walk_blocks<8>(walk_with, channels, [=]<int n>(const Buffers& at, const Reach<T>& reach, Vectors<n> c) SW_LAMBDA {
      Vec<T> sum[n];
      const auto clear = [&]() SW_LAMBDA {
        SW_EACH(j, n) sum[j] = Vec<T>{};
      };
      const auto add = [&](Index cell, Index r, Index i) SW_LAMBDA {
        const T share = Backward ? reach.row_shares[r] * reach.run_shares[i] : 1;
        SW_EACH(j, n) sum[j] += share * load(at.source + cell * stride + c[j]);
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
      for (Index copy = 0; copy < (Backward ? reach.repeats : 1); ++copy) {
        if (!streams) prefetch_vectors<n>(at.target + copy * stride + c.first, lead);
        SW_EACH(j, n) stream(at.target + copy * stride + c[j], sum[j], Backward && streams);
      }
    });
  }

  PoolJob job_;
  WindowWalk<T> walk_;
};

}  // namespace

template <class T>
std::unique_ptr<PoolMethod<T>> plan_walk_by_vectors(const PoolJob& job, int threads) {
  return std::make_unique<WalkedVectors<T>>(job, threads);
}

template std::unique_ptr<PoolMethod<float>> plan_walk_by_vectors(const PoolJob&, int);
template std::unique_ptr<PoolMethod<double>> plan_walk_by_vectors(const PoolJob&, int);
template std::unique_ptr<PoolMethod<std::int64_t>> plan_walk_by_vectors(const PoolJob&, int);

}  // namespace stridewise

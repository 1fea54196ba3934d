// Pooling of channels-first images with vectors along the row, which needs no transposition.
#include <limits>

#include "pool/method.h"
#include "runtime/threads.h"
#include "tiles/transpose.h"

namespace stridewise {
namespace {

template <class T, class Reducer>
class Rows final : public PoolMethod<T> {
  static constexpr Index V = kLanes<T>;
  static constexpr bool kAverages = std::is_same_v<Reducer, Sum<T>>;
  static constexpr T kPadding = kAverages ? 0 : -std::numeric_limits<T>::infinity();

 public:
  Rows(const PoolJob& job, int threads)
      : job_(job),
        last_(job.rank() - 1),
        row_(job.axes.back()),
        rows_(volume(last_, job.y.size)),
        threads_(threads_for(2.0 * job.x.elements / V, threads)) {
    width_ = even_piece(row_.out, 2048);
    pitch_ = round_up(cells_under(width_) + 1, V);
    height_ = even_piece(rows_, caches().l1 / 3 / Index(sizeof(T)) / pitch_);
    const Index planes = job.batch * job.channels;
    planes_ =
        even_piece(planes, std::min(planes * ceil_div(rows_, height_) / (4 * threads_), 65536 / (height_ * pitch_)));
  }

  bool run(const PoolBuffers<T>& buffers) const override {
    const Index planes = job_.batch * job_.channels, across = ceil_div(row_.out, width_),
                down = ceil_div(rows_, height_);
    parallel_for(ceil_div(planes, planes_) * down * across, threads_, [&](Index task) {
      run_task(buffers, piece(task / across / down, planes_, planes), piece(task / across % down, height_, rows_),
               {task % across * row_.out / across, (task % across + 1) * row_.out / across});
    });
    return true;
  }

 private:
  Index cells_under(Index outputs) const { return (outputs - 1) * row_.stride + (row_.kernel - 1) * row_.dilation + 1; }

  // The rows of x under a row of y, and their share in its averages.
  struct Stripe {
    const Index* offsets;
    Index count;
    T share;
  };

  Stripe stripe_of(Index row, Index* offsets) const {
    Coord extent, steps;
    Index base = 0;
    double divisor = job_.divisor.constant;
    for (int a = last_ - 1; a >= 0; row /= job_.y.size[a--]) {
      const Run run = cells_of(job_.axes[a], row % job_.y.size[a]);
      extent[a] = run.count, steps[a] = run.step * job_.x.stride[a], base += run.first * job_.x.stride[a];
      divisor *= job_.counted(a, row % job_.y.size[a]);
    }
    return {offsets, list_offsets(last_, extent, steps, base, offsets), T(1 / divisor)};
  }

  void run_task(const PoolBuffers<T>& buffers, Span planes, Span rows, Span outputs) const {
    Scratch scratch;
    const Index most = Index(job_.window_cells()) / std::min(row_.kernel, row_.size);
    Stripe* const stripes = scratch.take<Stripe>(rows.size());
    Index* const offsets = scratch.take<Index>(rows.size() * most);
    for (Index r = 0; r < rows.size(); ++r) stripes[r] = stripe_of(rows.begin + r, offsets + r * most);
    T* const shares = scratch.take<T>(outputs.size());
    for (Index o = 0; kAverages && o < outputs.size(); ++o)
      shares[o] = T(1) / T(job_.counted(last_, outputs.begin + o));

    // Reduced rows have a vector of margin on each side, so that a short stretch can be a whole vector.
    const Index origin = outputs.begin * row_.stride - row_.before, pitch = pitch_ + 2 * V;
    const Span inside = Span::inside(origin, 1, cells_under(outputs.size()), row_.size);
    const Index first = std::min(origin + inside.begin, row_.size - V),
                count = inside.size() ? std::max(V, inside.size()) : 0;
    T* const reduced = scratch.take<T>(rows.size() * pitch) + V;
    for (Index i = -V; i < rows.size() * pitch - V; i += V) store(reduced + i, splat(kPadding));
    for (Index plane = planes.begin; plane < planes.end; ++plane) {
      const T* const x = buffers.source + plane * volume(job_.rank(), job_.x.size) + first;
      T* const y = buffers.target + (plane * rows_ + rows.begin) * row_.out + outputs.begin;
      for (Index r = 0; count && r < rows.size(); ++r)
        reduce_down(x, stripes[r], count, reduced + r * pitch + first - origin);
      const auto along = [&](auto stride, auto taps) SW_LAMBDA {
        for (Index r = 0; r < rows.size(); ++r)
          reduce_along<stride>(reduced + r * pitch, taps, shares, stripes[r].share, outputs.size(), y + r * row_.out);
      };
      with_constant<2>(row_.stride, [&](auto stride) {
        if (row_.kernel > 5)
          along(stride, row_.kernel);
        else
          with_constant<5>(row_.kernel, [&](auto taps) { along(stride, taps); });
      });
    }
  }

  SW_INLINE static void reduce_down(const T* x, const Stripe& stripe, Index count, T* reduced) {
    const auto run = [&](const Index* offsets, auto rows) SW_LAMBDA {
      for_each_vector<T>(count, [&](Index i) SW_LAMBDA {
        Reducer result(load(x + offsets[0] + i));
        for (Index r = 1; r < rows; ++r) result.add(load(x + offsets[r] + i));
        store(reduced + i, result.result());
      });
    };
    if (stripe.count > 4) return run(stripe.offsets, stripe.count);
    with_constant<4>(stripe.count, [&](auto rows) SW_LAMBDA {
      Index offsets[rows];
      std::copy_n(stripe.offsets, int(rows), offsets);
      run(offsets, rows);
    });
  }

  template <int Stride, class Taps>
  SW_INLINE void reduce_along(const T* reduced, Taps taps, const T* shares, T share, Index count, T* y) const {
    const Index dilation = row_.dilation;
    const auto window = [&](const T* cells) SW_LAMBDA {
      Reducer result(load(cells));
      for (Index t = 1; t < taps; ++t) result.add(load(cells + t * dilation));
      return result.result();
    };
    for_each_vector<T>(count, [&](Index o) SW_LAMBDA {
      Vec<T> value = window(reduced + o * Stride);
      if constexpr (Stride == 2) value = shuffle<V, alternate_lane<0>>(value, window(reduced + 2 * o + V));
      store(y + o, kAverages ? value * (share * load(shares + o)) : value);
    });
  }

  PoolJob job_;
  int last_;
  Axis row_;
  Index rows_;
  int threads_;
  Index planes_, height_, width_;  // What one task takes.
  Index pitch_;
};

}  // namespace

template <class T>
std::unique_ptr<PoolMethod<T>> plan_row_pool(const PoolJob& job, int threads) {
  if (job.kind == Pooling::max) return std::make_unique<Rows<T, Maximum<T>>>(job, threads);
  return std::make_unique<Rows<T, Sum<T>>>(job, threads);
}

template std::unique_ptr<PoolMethod<float>> plan_row_pool(const PoolJob&, int);
template std::unique_ptr<PoolMethod<double>> plan_row_pool(const PoolJob&, int);

}  // namespace stridewise

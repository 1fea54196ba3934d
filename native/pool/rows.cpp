// Pooling with vectors along the row, in either layout, which needs no transposition.
//
// Rows are reduced down the outer axes, and then along themselves at every cell. Forward, a stride then
// picks among the results. Backward, it first spreads the reduced row out between zeros.
#include <atomic>
#include <limits>

#include "pool/row_passes.h"
#include "pool/source_rows.h"
#include "runtime/threads.h"

namespace stridewise {
namespace {

template <class T>
class Rows final : public PoolMethod<T> {
  static constexpr Index V = kLanes<T>;

 public:
  Rows(const PoolJob& job, int threads)
      : job_(job),
        last_(job.rank() - 1),
        row_(job.axes.back()),
        depth_(job.x.stride[last_]),
        source_width_(job.source().size[last_]),
        target_width_(job.target().size[last_]),
        rows_(volume(last_, job.target().size)),
        planes_(job.batch * job.channels / depth_),
        stride_(job.backward ? 1 : row_.stride),
        threads_(threads_for(tuning::row_pool::kCellCycles * job.x.elements / V, threads)),
        picks_later_(stride_ > (depth_ == 1 ? 2 : 1)) {
    using namespace tuning::row_pool;
    width_ = even_piece(target_width_, std::max({block_bytes() / Index(sizeof(T)) / depth_ / stride_,
                                                 kRowWindows * cells_under(1) / stride_, 2 * V}));
    pitch_ = round_up((cells_under(width_) + 1) * depth_, V) + 2 * kMargin;
    // Planes come first, since they share the stripes of their rows.
    const Index rows_in_task =
        std::max<Index>(std::min(kTaskElements / pitch_, rows_ * planes_ / (tuning::threads::kFewTasks * threads_)), 1);
    block_ = even_piece(rows_, block_bytes() / Index(sizeof(T)) / pitch_);
    task_planes_ = depth_ > 1 ? 1 : even_piece(planes_, rows_in_task / block_);
    height_ = even_piece(rows_, std::max(rows_in_task / task_planes_, depth_ > 1 ? 1 : block_));
  }

  bool run(const PoolBuffers<T>& buffers) const override {
    const Index across = ceil_div(target_width_, width_), down = ceil_div(rows_, height_);
    std::atomic<bool> in_range = true;
    parallel_for(ceil_div(planes_, task_planes_) * down * across, threads_, [&](Index task) {
      if (!run_task(buffers, piece(task / across / down, task_planes_, planes_),
                    piece(task / across % down, height_, rows_),
                    {task % across * target_width_ / across, (task % across + 1) * target_width_ / across}))
        in_range = false;
    });
    return in_range;
  }

 private:
  static constexpr Index kMargin = 2 * V;  // Beside a reduced row, so that a short stretch can be a whole vector.

  Index cells_under(Index targets) const { return (targets - 1) * stride_ + (row_.kernel - 1) * row_.dilation + 1; }

  Stripe<T> stripe_of(Index row, Scratch& scratch) const {
    const SourceRows sources(job_, row, job_.source().stride);
    const Index count = sources.count();
    Index* const offsets = scratch.take<Index>(count);
    T* const shares = job_.kind == Pooling::average && job_.backward ? scratch.take<T>(count) : nullptr;
    sources.write_offsets(offsets);
    if (shares) sources.write_shares(shares);
    return {offsets, shares, count, job_.backward ? 1 : T(1 / sources.divisor())};
  }

  // For each of `count` elements from `first` on, its window's share along the row. A window has `spacing` cells.
  const T* list_shares(Index first, Index count, Index spacing, Scratch& scratch) const {
    T* const shares = scratch.take<T>(count);
    const Index size = depth_ * spacing;
    for (Index window = first / size, i = 0; i < count; ++window) {
      const T share = T(1) / T(job_.counted(last_, std::min(window, row_.out - 1)));
      for (const Index end = std::min(count, (window + 1) * size - first); i < end; ++i) shares[i] = share;
    }
    return shares;
  }

  static T* filled(Index count, T value, Scratch& scratch) {
    T* const elements = scratch.take<T>(count + V);
    for (Index i = 0; i < count; i += V) store(elements + i, splat(value));
    return elements;
  }

  bool run_task(const PoolBuffers<T>& buffers, Span planes, Span rows, Span targets) const {
    // A reduced row starts at cell `origin` of x or, backward, of dy spread out by the stride.
    const bool backward = job_.backward, spreads = backward && row_.stride > 1;
    const Index spread = backward ? row_.stride : 1, spacing = picks_later_ ? stride_ : 1;
    const Index origin = backward ? targets.begin + row_.before - (row_.kernel - 1) * row_.dilation
                                  : targets.begin * stride_ - row_.before;
    const Span read = Span::inside(-origin, spread, source_width_, cells_under(targets.size()));
    // The elements that are reduced are at least a vector's worth, so they may start early.
    const Index early = std::max<Index>(0, V - (source_width_ - read.begin) * depth_);
    const Index first = read.begin * depth_ - early, count = std::max(V, read.size() * depth_);
    const Index results = std::max(V, ((targets.size() - 1) * spacing + 1) * depth_);
    const Index landing = (read.begin * spread - origin) * depth_, target_pitch = target_width_ * depth_;

    Scratch scratch;
    Stripe<T>* const stripes = scratch.take<Stripe<T>>(rows.size());
    for (Index r = 0; r < rows.size(); ++r) stripes[r] = stripe_of(rows.begin + r, scratch);
    const bool is_uniform = job_.divisor.counted == Divisor::Counted::none, is_max = job_.kind == Pooling::max;
    const T* const ones = filled(is_max ? 0 : std::max(count, results), 1, scratch);
    const T* const shares = is_uniform ? ones
                            : backward ? list_shares(first, count, 1, scratch)
                                       : list_shares(targets.begin * depth_ * spacing, results, spacing, scratch);
    T* const reduced = filled(block_ * pitch_, is_max ? -std::numeric_limits<T>::infinity() : 0, scratch) + kMargin;
    T* const spare = scratch.take<T>(spreads || picks_later_ ? block_ * pitch_ : 0);

    const Index target_step =
        std::min<Index>(targets.size() * depth_ * sizeof(T) / ceil_div(count, V) + 1, 2 * tuning::kCacheLineBytes);
    const Index source_step = std::min<Index>(
        job_.source().elements / planes_ / rows_ * sizeof(T) / ceil_div(results, V) * spacing / stride_ + 1,
        tuning::kCacheLineBytes);
    bool finite = true;
    for (Index plane = planes.begin; plane < planes.end; ++plane)
      for (Index top = 0; top < rows.size(); top += block_) {
        const Index height = std::min(block_, rows.size() - top),
                    from = plane * (job_.source().elements / planes_) + first;
        const Index to = (plane * rows_ + rows.begin + top) * target_pitch + targets.begin * depth_;
        const std::span<const Stripe<T>> block(stripes + top, height);
        const Stripe<T>& last = block.back();
        T* const target = buffers.target + to;
        if (read.size())
          DownPass<T>{block,
                      buffers.source + from,
                      buffers.y ? buffers.y + from : nullptr,
                      shares,
                      count,
                      spreads ? spare : reduced + landing - early,
                      pitch_,
                      {target, target_step}}
              .run(job_.kind, backward);
        if (read.size() && spreads)
          copy_cells<T>({spare + early, depth_, pitch_}, {reduced + landing, spread * depth_, pitch_}, height,
                        read.size(), depth_);
        AlongPass<T>{.stripes = block,
                     .source = reduced,
                     .source_pitch = pitch_,
                     .taps = row_.kernel,
                     .gap = row_.dilation * depth_,
                     .stride = stride_ / spacing,
                     .factors = buffers.x  ? buffers.x + to
                                : backward ? ones
                                           : shares,
                     .factor_pitch = buffers.x ? target_pitch : 0,
                     .count = results,
                     .target = picks_later_ ? spare : target,
                     .pitch = picks_later_ ? pitch_ : target_pitch,
                     .ahead = {buffers.source + from +
                                   (last.count ? last.offsets[last.count - 1] + source_width_ * depth_ - first : 0),
                               source_step}}
            .run(job_.kind);
        if (picks_later_)
          copy_cells<T>({spare, stride_ * depth_, pitch_}, {target, depth_, target_pitch}, height, targets.size(),
                        depth_);
        if (job_.kind == Pooling::norm)
          finite &= finish_norms(target, target_pitch, height, targets.size() * depth_, !backward);
      }
    return finite;
  }

  PoolJob job_;
  int last_;
  Axis row_;
  Index depth_;  // The elements of a cell.
  Index source_width_, target_width_, rows_, planes_;
  Index stride_;  // Between the windows of a reduced row.
  int threads_;
  bool picks_later_;                    // Whether the stride is applied by a copy, and not by a shuffle.
  Index task_planes_, height_, width_;  // What one task takes.
  Index block_, pitch_;                 // The reduced rows that it holds at once.
};

}  // namespace

bool suits_row_pool(const PoolJob& job, Index width) {
  const Axis& row = job.axes.back();
  const Index depth = job.x.stride[job.rank() - 1];
  using namespace tuning::row_pool;
  const bool has_kind =
      job.kind == Pooling::average || job.kind == Pooling::max || (job.kind == Pooling::norm && job.p == 2);
  return has_kind && job.x.planar == job.y.planar && std::min(row.out, row.size) * depth >= width && row.before >= 0 &&
         row.stride <= kMostStride && row.kernel <= kMostTaps && row.kernel * row.dilation <= kMostReach &&
         depth <= kMostChannels && job.window_cells() <= kMostWindowRows * std::min(row.kernel, row.size);
}

double row_pool_cycles(const PoolJob& job, Index width) {
  using namespace tuning::row_pool;
  const Axis& row = job.axes.back();
  const Index depth = job.x.stride[job.rank() - 1], cells = job.target().size[job.rank() - 1];
  const double rows = job.target().elements / cells / depth,
               per_tap = job.kind == Pooling::max ? kMaxTapCycles : kSumTapCycles;
  double stripe = job.window_cells() / std::min(row.kernel, row.size);
  if (job.backward) stripe *= double(job.y.elements / row.out) / double(job.x.elements / row.size);
  const double down = ceil_div((job.backward ? row.out : row.size) * depth, width) * (stripe * per_tap + 1);
  const double along = ceil_div(row.size * depth, width) * (row.kernel * per_tap + 1);
  const bool copies = row.stride > (depth == 1 ? 2 : 1);
  const double picking = row.out * (ceil_div(depth, width) + (depth > 1 ? kPickCellCycles : kPickElementCycles));
  return rows * (depth > 1 && copies ? kPickedCellsFactor : 1) *
         (down + along + (copies ? picking : 0) + (job.backward && row.stride > 1 ? kSpreadRowCycles : kRowCycles));
}

template <class T>
std::unique_ptr<PoolMethod<T>> plan_row_pool(const PoolJob& job, int threads) {
  return std::make_unique<Rows<T>>(job, threads);
}

template std::unique_ptr<PoolMethod<float>> plan_row_pool(const PoolJob&, int);
template std::unique_ptr<PoolMethod<double>> plan_row_pool(const PoolJob&, int);

}  // namespace stridewise

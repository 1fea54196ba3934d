// Scattering values to their indices: unpooling, and the gradient of a maximum.
//
// A task zeroes a part of x and fills it while it is in the cache. Each cell takes its values in the
// order of y, so the bits do not depend on how the work is split.
#include "pool/method.h"
#include "runtime/threads.h"

namespace stridewise {
namespace {

template <class T, class Int>
class Unpool final : public Kernel {
 public:
  Unpool(const PoolProblem& problem, bool accumulate, bool from_window, int threads)
      : outer_(problem.axes[0]), accumulate_(accumulate) {
    for (std::size_t a = 1; a < problem.axes.size(); ++a) x_row_ *= problem.axes[a].size, y_row_ *= problem.axes[a].out;
    depth_ = problem.channels_last ? problem.channels : 1, planes_ = problem.batch * problem.channels / depth_;
    const Index x = planes_ * depth_ * outer_.size * x_row_, y = planes_ * depth_ * outer_.out * y_row_;
    using namespace tuning::unpool;
    threads_ = threads_for(x * kClearCycles + y * kScatterCycles, threads);
    // Where each index lies in its own window, a band of rows of x is filled from a band of y.
    const Index wanted = (depth_ > 1 ? tuning::staging::box_bytes() : caches().l1) / Index(sizeof(T));
    const Index overlap = std::max<Index>(0, (outer_.kernel - 1) * outer_.dilation + 1 - outer_.stride);
    banded_ = from_window && outer_.kernel > 0;
    band_ = banded_ ? round_up(even_piece(outer_.size, std::max(wanted / (x_row_ * depth_), kBandOverlaps * overlap)),
                               outer_.stride)
                    : outer_.size;
    task_planes_ = even_piece(planes_, wanted / (std::min(band_, outer_.size) * x_row_ * depth_));
    algorithm = "scatter";
    input_bytes = {y * Index(sizeof(T)), y * Index(sizeof(Int))}, output_bytes = {x * Index(sizeof(T))};
  }

  void run(void* const* buffers) const override {
    const Index bands = ceil_div(outer_.size, band_);
    parallel_for(ceil_div(planes_, task_planes_) * bands, threads_, [&](Index task) {
      const Span planes = piece(task / bands, task_planes_, planes_), rows = piece(task % bands, band_, outer_.size);
      Span windows{0, outer_.out};
      if (banded_) {
        const Index reach = (outer_.kernel - 1) * outer_.dilation;
        windows = Span::inside(reach - outer_.before - rows.begin, outer_.stride, outer_.out, rows.size() + reach);
      }
      for (Index plane = planes.begin; plane < planes.end; ++plane) {
        const Index from = (plane * outer_.out + windows.begin) * y_row_ * depth_;
        T* const x = static_cast<T*>(buffers[2]) + (plane * outer_.size + rows.begin) * x_row_ * depth_;
        const Span cells{rows.begin * x_row_, rows.end * x_row_};
        std::fill_n(x, cells.size() * depth_, T(0));
        (accumulate_ ? scatter<true> : scatter<false>)(static_cast<const T*>(buffers[0]) + from,
                                                       static_cast<const Int*>(buffers[1]) + from,
                                                       windows.size() * y_row_, depth_, cells, x);
      }
    });
  }

 private:
  template <bool Accumulate>
  static void scatter(const T* y, const Int* indices, Index count, Index depth, Span cells, T* x) {
    const auto put = [=](Index i, Index channel, Index stride) SW_LAMBDA {
      const std::uint64_t cell = std::uint64_t(indices[i]) - std::uint64_t(cells.begin);
      if (cell < std::uint64_t(cells.size())) {
        T& target = x[cell * stride + channel];
        target = Accumulate ? target + y[i] : y[i];
      }
    };
    if (depth > 1) {
      for (Index i = 0; i < count; ++i)
        for (Index c = 0; c < depth; ++c) put(i * depth + c, c, depth);
      return;
    }
    // Meanwhile the next part of x is fetched, since clearing it would do nothing but wait.
    constexpr Index kLine = tuning::kCacheLineBytes, kRun = kLine / sizeof(T), kLead = tuning::staging::kLeadBytes;
    const Index bytes = std::max<Index>(cells.size(), 1) * Index(sizeof(T));
    const Index share = ceil_div(bytes, std::max<Index>(1, count / kRun));
    Index i = 0;
    for (Index fetched = round_up(kLead, bytes), due = fetched; i + kRun <= count; i += kRun) {
      prefetch_far(y + i, kLead), prefetch_far(indices + i, kLead);
      for (due += share; fetched < due; fetched += kLine) prefetch_far(x, fetched);
      SW_EACH(j, kRun) put(i + j, 0, 1);
    }
    for (; i < count; ++i) put(i, 0, 1);
  }

  Axis outer_;
  bool accumulate_, banded_;
  int threads_;
  Index x_row_ = 1, y_row_ = 1, depth_, planes_;
  Index band_, task_planes_;
};

}  // namespace

KernelPtr plan_scatter(const PoolProblem& problem, Element index, bool accumulate, bool from_window, int threads) {
  return with_float(problem.element, [&]<class T>(T) -> KernelPtr {
    if (index == Element::int32)
      return std::make_shared<Unpool<T, std::int32_t>>(problem, accumulate, from_window, threads);
    return std::make_shared<Unpool<T, std::int64_t>>(problem, accumulate, from_window, threads);
  });
}

}  // namespace stridewise

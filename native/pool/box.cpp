// Averages of long windows, by the box filter. It sums the window at every cell, and a stride then skips some.
#include "filters/elements.h"
#include "filters/filter.h"
#include "pool/method.h"
#include "runtime/threads.h"

namespace stridewise {
namespace {

// The cells at which windows start, with those between them.
Index starts_of(const Axis& axis) { return (axis.out - 1) * axis.stride + 1; }

template <class T>
class BoxPool final : public PoolMethod<T> {
 public:
  BoxPool(const PoolJob& job, const Options& options)
      : job_(job), options_(options), depth_(job.x.planar ? 1 : job.channels), divisors_(job.rank()) {
    filter_.kind = Filter::Kind::box, filter_.is_mean = false;
    x_shape_ = sums_shape_ = {job.batch * job.channels / depth_};
    for (int a = 0; a < job.rank(); ++a) {
      const Axis& axis = job.axes[a];
      const Index before = job.backward ? axis.kernel - 1 - axis.before : axis.before;
      if (axis.kernel > 1 || starts_of(axis) != axis.size || (filter_.axes.empty() && a + 1 == job.rank()))
        filter_.axes.push_back({a + 1, axis.kernel, before, Border::constant});
      x_shape_.push_back(axis.size), sums_shape_.push_back(starts_of(axis));
      for (Index o = 0; o < axis.out; ++o) divisors_[a].push_back(job.counted(a, o));
      skips_ |= starts_of(axis) != axis.out;
    }
    x_shape_.push_back(depth_), sums_shape_.push_back(depth_);
  }

  bool run(const PoolBuffers<T>& buffers) const override {
    Index count = 1;
    for (const Index size : sums_shape_) count *= size;
    const Block block = skips_ || job_.backward ? Block(count * sizeof(T)) : Block();
    T* sums = block.data() ? block.data<T>() : buffers.target;
    if (job_.backward) {
      if (skips_) std::fill_n(sums, count, T(0));
      divide(buffers.source, sums);
      apply_filter(filter_, view(sums, sums_shape_), view(buffers.target, x_shape_), options_);
    } else {
      apply_filter(filter_, view(buffers.source, x_shape_), view(sums, sums_shape_), options_);
      divide(sums, buffers.target);
    }
    return true;
  }

 private:
  static ArrayView view(const T* data, const std::vector<Index>& shape) {
    std::vector<Index> strides(shape.size(), sizeof(T));
    for (Index a = std::ssize(shape) - 1; a > 0; --a) strides[a - 1] = strides[a] * shape[a];
    return {reinterpret_cast<char*>(const_cast<T*>(data)), kElement<T>, false, shape, strides};
  }

  // From the sums to y, or backward, from dy to its places among the sums.
  void divide(const T* from, T* to) const {
    const Axis& last = job_.axes.back();
    const Index rows = job_.y.elements / (last.out * depth_);
    const Index together = ceil_div(tuning::threads::kTaskElements, last.out * depth_);
    parallel_for(ceil_div(rows, together), threads_for(job_.y.elements, options_.threads), [&](Index task) {
      for (Index row = task * together; row < std::min(rows, (task + 1) * together); ++row) {
        double divisor = job_.divisor.constant;
        Index rest = row, among_sums = 0, step = starts_of(last) * depth_;
        for (int a = job_.rank() - 2; a >= 0; --a) {
          const Axis& axis = job_.axes[a];
          divisor *= divisors_[a][rest % axis.out], among_sums += rest % axis.out * axis.stride * step;
          rest /= axis.out, step *= starts_of(axis);
        }
        among_sums += rest * step;
        const Index in_y = row * last.out * depth_, stride = last.stride * depth_;
        if (job_.backward)
          divide_row(from + in_y, depth_, to + among_sums, stride, divisor);
        else
          divide_row(from + among_sums, stride, to + in_y, depth_, divisor);
      }
    });
  }

  void divide_row(const T* from, Index from_step, T* to, Index to_step, T divisor) const {
    constexpr Index V = kLanes<T>;
    const T* counts = divisors_.back().data();
    const Index cells = job_.axes.back().out;
    Index o = 0;
    for (; from_step == 1 && to_step == 1 && o + V <= cells; o += V)
      store(to + o, load(from + o) / (load(counts + o) * divisor));
    for (; o < cells; ++o) {
      Index i = 0;
      for (; i + V <= depth_; i += V)
        store(to + o * to_step + i, load(from + o * from_step + i) / (counts[o] * divisor));
      for (; i < depth_; ++i) to[o * to_step + i] = from[o * from_step + i] / (counts[o] * divisor);
    }
  }

  PoolJob job_;
  Options options_;
  Index depth_;
  std::vector<std::vector<T>> divisors_;  // Each axis's factor, for each window.
  Filter filter_{};
  std::vector<Index> x_shape_, sums_shape_;
  bool skips_ = false;
};

}  // namespace

bool suits_box_pool(const PoolJob& job) {
  return job.kind == Pooling::average && std::all_of(job.axes.begin(), job.axes.end(), [](const Axis& axis) {
           const bool is_solid = axis.kernel == 1 || (axis.kernel > 1 && axis.dilation == 1);
           const Index reach = starts_of(axis) + axis.kernel;
           return is_solid && axis.before >= 0 && axis.before < axis.kernel &&
                  reach <= tuning::box_pool::kMostReachOverSize * axis.size;
         });
}

double box_pool_cycles(const PoolJob& job, Index width) {
  using namespace tuning::box_pool;
  double passes = 0;
  for (const Axis& axis : job.axes) passes += axis.kernel > 1;
  const double row = job.axes.back().size * (job.x.planar ? 1 : job.channels);
  return job.x.elements * (passes * (kPassCycles / width + kRowCycles / row) + kMoveCycles / width) + kSetupCycles;
}

template <class T>
std::unique_ptr<PoolMethod<T>> plan_box_pool(const PoolJob& job, const Options& options) {
  return std::make_unique<BoxPool<T>>(job, options);
}

template std::unique_ptr<PoolMethod<float>> plan_box_pool(const PoolJob&, const Options&);
template std::unique_ptr<PoolMethod<double>> plan_box_pool(const PoolJob&, const Options&);

}  // namespace stridewise

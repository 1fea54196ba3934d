// The geometry of clipped windows, the one chooser of pooling algorithms, and the kernel that runs its choice.
#include <cmath>
#include <numeric>
#include <optional>

#include "pool/method.h"

namespace stridewise {
namespace {

bool is_whole(const Axis& a) { return a.out == 1 && a.kernel == a.size && a.dilation == 1 && a.before == 0; }

// Global pooling is over one long row.
std::vector<Axis> merge_whole_axes(const std::vector<Axis>& axes) {
  std::vector<Axis> merged;
  for (const Axis& axis : merge_axes(axes)) {
    if (merged.empty() || !is_whole(axis) || !is_whole(merged.back())) {
      merged.push_back(axis);
      continue;
    }
    const Index cells = merged.back().size * axis.size;
    merged.back() = {cells, 1, cells, cells, 1, 0, 0};
  }
  return merged;
}

// Bin `i` of `bins` over `cells`. Read the other way round, it gives the bins that hold a cell.
Run adaptive_run(Index i, Index cells, Index bins) {
  __extension__ typedef __int128 Wide;
  const Index first = Index(Wide(i) * cells / bins), end = Index((Wide(i + 1) * cells + bins - 1) / bins);
  return {first, end - first, 1};
}

double walked_cycles(const PoolJob& job, Index width) {
  using namespace tuning::walked_pool;
  const double windows = job.y.elements, taps = windows * job.window_cells(), targets = job.target().elements;
  if (job.kind == Pooling::norm) return kPowerCycles * taps;
  const double per_tap = job.kind == Pooling::indexed_max ? kIndexedTapCycles
                         : job.kind == Pooling::max       ? kMaxTapCycles
                                                          : kSumTapCycles;
  const Axis& row = job.axes.back();
  // Backward, the cells of a row that only one window holds are computed once.
  const double shared =
      job.backward && job.kind == Pooling::average && row.stride >= row.kernel ? std::max<Index>(row.kernel, 1) : 1;
  if (job.has_channel_vectors(width))
    return (taps * per_tap / shared + targets * kStoreCycles) / width +
           (job.backward ? windows + taps / 2 / shared : windows) / job.channels * kWindowCycles;
  const bool along_row = job.x.planar && row.dilation == 1 && row.kernel >= width && job.kind != Pooling::indexed_max &&
                         (!job.backward || row.stride >= row.kernel);
  return along_row ? taps / width + taps / row.kernel * kRowCycles + kStoreCycles * job.backward * targets
                   : kScalarTapCycles * taps + kScalarStoreCycles * targets;
}

double tiled_cycles(const PoolJob& job, Lanes lanes, Index width) {
  using namespace tuning::tiled_pool;
  const Slots slots{lanes, width, job.channels, 1};
  const double per_tap = job.kind == Pooling::indexed_max ? kIndexedTapCycles : kTapCycles;
  const double staging = staging_cycles(job.x, lanes == Lanes::boxes ? Slots{lanes, width, 1, job.channels} : slots);
  double cells = job.x.elements, cycles = (job.x.elements + job.y.elements) * (staging + kPassCycles);
  for (auto axis = job.axes.rbegin(); axis != job.axes.rend(); ++axis) {
    cells = cells / axis->size * axis->out;
    cycles += cells * (std::min<double>(axis->kernel, kMostTapsPerStride * axis->stride) * per_tap + 1);
  }
  cycles /= job.channels;
  if (job.backward || job.kind == Pooling::indexed_max) cycles *= kScatteredFactor;
  if (lanes == Lanes::boxes && job.rank() > 2) cycles *= kScatteredFactor;
  if (lanes == Lanes::groups) return cycles * slots.units() + kGroupsSetupCycles;
  const double boxes = double(job.y.elements / job.channels) / tuning::staging::kSmallestBoxSteps;
  return cycles * job.channels / std::clamp<double>(boxes, 1, width) + kBoxesSetupCycles;
}

template <class T>
class Pool final : public Kernel {
 public:
  Pool(const PoolJob& job, const Options& options) : job_(job), walked_(plan_walked_pool<T>(job, options.threads)) {
    const Index x = job.x.elements * Index(sizeof(T)), y = job.y.elements * Index(sizeof(T));
    input_bytes = {job.backward ? y : x}, output_bytes = {job.backward ? x : y};
    if (job.kind == Pooling::indexed_max) (job.backward ? input_bytes : output_bytes).push_back(y);
    if (job.kind == Pooling::norm && job.backward) input_bytes = {y, y, x};
    algorithm = "walked";
    if constexpr (std::is_floating_point_v<T>) consider_faster(options);
  }

  void run(void* const* buffers) const override {
    const std::size_t inputs = input_bytes.size();
    PoolBuffers<T> typed{static_cast<const T*>(buffers[0]), static_cast<T*>(buffers[inputs])};
    if (output_bytes.size() == 2) typed.indices = static_cast<IntLike<T>*>(buffers[2]);
    if (inputs == 2) typed.winners = static_cast<const IntLike<T>*>(buffers[1]);
    if (inputs == 3) typed.y = static_cast<const T*>(buffers[1]), typed.x = static_cast<const T*>(buffers[2]);
    if (!fast_ || !fast_->run(typed)) walked_->run(typed);
  }

 private:
  bool fits_tiles() const {
    double cells = 1;
    for (const Axis& axis : job_.axes) {
      if (axis.kernel == 0 || axis.kernel > tuning::tiled_pool::kMostTaps) return false;
      // Backward, a tile holds every phase of the stride, and the whole span of a dilated window.
      cells *= job_.backward ? double(axis.stride + (axis.kernel - 1) * (axis.stride > 1 ? axis.dilation : 1))
                             : double(axis.kernel);
    }
    return cells <= tuning::tiled_pool::kMostCells;
  }

  void consider_faster(const Options& options) {
    if (std::isinf(job_.p) || options.algorithm == "walked") return;
    double least = walked_cycles(job_, kLanes<T>);
    const auto wins = [&](const std::string& name, double cycles) {
      if (options.algorithm == name) cycles = 0;
      if (cycles < least) algorithm = name;
      return cycles < least && (least = cycles, true);
    };
    std::optional<Lanes> tiled;
    for (const Lanes lanes : {Lanes::groups, Lanes::boxes})
      if (fits_tiles() && wins(std::string("tiled-") + name_of(lanes), tiled_cycles(job_, lanes, kLanes<T>)))
        tiled = lanes;
    const bool rows = fits_tiles() && suits_row_pool(job_, kLanes<T>) && wins("rows", row_pool_cycles(job_, kLanes<T>));
    const bool flat = suits_flat_pool(job_) && wins("flat", flat_pool_cycles(job_, kLanes<T>));
    if (suits_box_pool(job_) && wins("box", box_pool_cycles(job_, kLanes<T>)))
      fast_ = plan_box_pool<T>(job_, options);
    else if (flat)
      fast_ = plan_flat_pool<T>(job_, options.threads);
    else if (rows)
      fast_ = plan_row_pool<T>(job_, options.threads);
    else if (tiled)
      fast_ = plan_tiled_pool<T>(job_, *tiled, options.threads);
  }

  PoolJob job_;
  std::unique_ptr<PoolMethod<T>> walked_, fast_;
};

KernelPtr plan(const PoolJob& job, Element element, const Options& options) {
  if (element == Element::int64) return std::make_shared<Pool<std::int64_t>>(job, options);
  return with_float(element, [&]<class T>(T) -> KernelPtr { return std::make_shared<Pool<T>>(job, options); });
}

}  // namespace

PoolJob::PoolJob(const PoolProblem& problem, Pooling kind, bool backward)
    : kind(kind),
      backward(backward),
      batch(problem.batch),
      channels(problem.channels),
      axes(merge_whole_axes(problem.axes)),
      x(batch, channels, axes, &Axis::size, problem.channels_last),
      y(batch, channels, axes, &Axis::out, problem.channels_last) {}

Index PoolJob::counted(int a, Index o) const {
  const Axis& axis = axes[a];
  if (divisor.counted == Divisor::Counted::none) return 1;
  if (divisor.counted == Divisor::Counted::input || axis.kernel == 0)
    return std::max<Index>(cells_of(axis, o).count, 1);
  return std::max<Index>(
      Span::inside(o * axis.stride, axis.dilation, axis.kernel, axis.before + axis.size + axis.after).size(), 1);
}

double PoolJob::window_cells() const {
  double cells = 1;
  for (const Axis& axis : axes) cells *= axis.kernel ? std::min(axis.kernel, axis.size) : axis.size / axis.out + 1;
  return cells;
}

Run cells_of(const Axis& axis, Index o) {
  if (axis.kernel == 0) return adaptive_run(o, axis.size, axis.out);
  const Index origin = o * axis.stride - axis.before;
  const Span taps = Span::inside(origin, axis.dilation, axis.kernel, axis.size);
  return {taps.size() ? origin + taps.begin * axis.dilation : 0, taps.size(), axis.dilation};
}

Run windows_of(const Axis& axis, Index i) {
  if (axis.kernel == 0) return adaptive_run(i, axis.out, axis.size);
  const Index cell = i + axis.before, end = std::min(axis.out, floor_div(cell, axis.stride) + 1);
  Index first = std::max<Index>(0, ceil_div(cell - (axis.kernel - 1) * axis.dilation, axis.stride)), step = 1;
  if (axis.dilation > 1) {
    step = axis.dilation / std::gcd(axis.stride, axis.dilation);
    const Index limit = std::min(end, first + step);
    while (first < limit && (cell - first * axis.stride) % axis.dilation) ++first;
    if (first == limit) return {0, 0, 1};
  }
  return first < end ? Run{first, ceil_div(end - first, step), step} : Run{0, 0, 1};
}

KernelPtr plan_max_pool(const PoolProblem& problem, bool indexed, const Options& options) {
  return plan({problem, indexed ? Pooling::indexed_max : Pooling::max, false}, problem.element, options);
}

KernelPtr plan_avg_pool(const PoolProblem& problem, const Divisor& divisor, bool backward, const Options& options) {
  PoolJob job(problem, Pooling::average, backward);
  job.divisor = divisor;
  return arithmetic(plan(job, problem.element, options), options);
}

KernelPtr plan_lp_pool(const PoolProblem& problem, double p, bool backward, const Options& options) {
  PoolJob job(problem, Pooling::norm, backward);
  job.p = p;
  return arithmetic(plan(job, problem.element, options), options);
}

KernelPtr plan_unpool(const PoolProblem& problem, Element index, bool accumulate, bool from_window,
                      const Options& options) {
  // With channels last and little overlap, each cell can ask its few windows whether it won, a vector at a time.
  const PoolJob job(problem, Pooling::indexed_max, true);
  const Index bytes = size_of(problem.element), lanes = kVectorBytes / bytes;
  const bool gathers = from_window && accumulate && size_of(index) == bytes && job.has_channel_vectors(lanes);
  const double shrinkage = double(job.x.elements) / job.y.elements;
  const bool pays = job.window_cells() <= tuning::unpool::kGatherTapsPerLane * lanes + shrinkage &&
                    job.channels >= tuning::unpool::kLeastGatherValues * shrinkage;
  if (gathers && (pays || options.algorithm == "walked"))
    return plan(job, problem.element, {options.threads, options.exact, "walked"});
  return plan_scatter(problem, index, accumulate, from_window, options.threads);
}

}  // namespace stridewise

// The one chooser of convolution algorithms, and the kernels that run its choice.
#include <atomic>
#include <mutex>

#include "conv/winograd.h"
#include "fourier/fft.h"
#include "runtime/threads.h"

namespace stridewise {
namespace {

enum class Method { direct, clipped, rows, flat, depthwise, ring, winograd, fft };

struct Choice {
  Method method = Method::direct;
  Lanes lanes = Lanes::channels;  // For direct summation, which is also what a fast algorithm falls back on.
  std::optional<WinogradDesign> winograd;
  std::optional<FftDesign> fft;
  bool packs_each_run = false;  // Even if the weights could be packed ahead of time.
};

// The choice depends on the shapes, the vector width and the caches, so a call always gives the same bits.
Choice choose(const ConvJob& job, Index width, const Options& options, bool weight_grad, bool prepacked) {
  using namespace tuning::choice;
  const std::string& forced = options.algorithm;
  Choice choice;
  double least = HUGE_VAL;
  const auto wins = [&](Method method, double cycles, bool is_forced) {
    if (is_forced) cycles = -1;
    if (cycles >= least) return false;
    choice.method = method, least = cycles;
    return true;
  };
  for (const Lanes lanes : {Lanes::channels, Lanes::groups, Lanes::boxes})
    if (wins(Method::direct, direct_cycles(job, lanes, width, weight_grad),
             forced == std::string("direct-") + name_of(lanes) ||
                 (forced == "direct-blocks" && lanes == Lanes::channels)))
      choice.lanes = lanes;
  const bool is_light = weight_grad || job.taps <= kUnstagedTaps;
  if (least >= 0 && suits_depthwise(job, width))
    wins(Method::depthwise,
         choice.lanes == Lanes::groups && is_light && !crowds_cache_sets(job, width) ? kDepthwiseFactor * least
                                                                                     : HUGE_VAL,
         forced == "depthwise");
  if (least >= 0 && !weight_grad && suits_depthwise_ring(job, width))
    wins(Method::ring, choice.lanes == Lanes::groups ? kDepthwiseFactor * least : HUGE_VAL, forced == "depthwise-ring");
  if (least >= 0 && !weight_grad && suits_direct_rows(job))
    wins(Method::rows, direct_rows_cycles(job, width), forced == "direct-rows");
  if (least >= 0 && !weight_grad && suits_direct_flat(job))
    wins(Method::flat, direct_flat_cycles(job, width), forced == "direct-flat");
  if (least >= 0 && !weight_grad && suits_direct_clipped(job))
    wins(Method::clipped, direct_clipped_cycles(job, width), forced == "direct-clipped");
  if (options.exact || forced.starts_with("direct-") || forced.starts_with("depthwise")) return choice;
  // "winograd-6" allows at most 6 points on an axis.
  const bool wants_winograd = forced.starts_with("winograd-");
  const bool may_save = job.taps > 1 && (job.inputs * job.outputs > 1 || wants_winograd);  // Designing takes a while.
  if (may_save &&
      (choice.winograd = design_winograd(job, width, weight_grad, prepacked, wants_winograd ? forced.back() - '0' : 8)))
    wins(Method::winograd, kWinogradFactor * choice.winograd->cycles, wants_winograd);
  if ((job.taps >= kFewestFftTaps || forced == "fft") && (choice.fft = design_fft(job, width, weight_grad)))
    wins(Method::fft, kFftFactor * choice.fft->cycles, forced == "fft");
  return choice;
}

// Offsets for each tap of each input, or the FFT's roots of unity.
Index table_bytes_of(const ConvJob& job) { return job.taps * (job.inputs + 4) * Index(sizeof(Index)); }

// The same layer on one square image of `standard` windows.
ConvJob with_standard_size(ConvJob job, double standard) {
  const auto long_axes = std::count_if(job.axes.begin(), job.axes.end(), [](const Axis& axis) { return axis.out > 1; });
  job.blocks = Blocks::never;  // Whether they pay depends on the size, and they need no form of their own.
  if (long_axes == 0) return job;
  job.batch = 1;
  for (Axis& axis : job.axes) {
    const Index out = axis.out > 1 ? std::llround(std::pow(standard, 1.0 / double(long_axes))) : 1;
    axis.size = std::max<Index>(1, axis.size + (out - axis.out) * axis.stride), axis.out = out;
  }
  return job;
}

// `choice` with the algorithm that suits an image of `standard` windows.
Choice as_for_standard_size(Choice choice, const ConvJob& job, double standard, Index width, const Options& options) {
  const Choice other = choose(with_standard_size(job, standard), width, options, false, true);
  choice.method = other.method == Method::winograd || other.method == Method::clipped ? other.method : Method::direct;
  if (choice.method == Method::winograd) {
    choice.winograd = other.winograd;
    choice.winograd->sweep = winograd_sweep(job), choice.winograd->cycles = direct_cycles(job, choice.lanes, width) / 2;
  }
  return choice;
}

// The packed values for each pair of an input and an output.
Index packed_taps(const Choice& choice, const ConvJob& job) {
  if (choice.method != Method::winograd) return job.taps;
  return choice.winograd->count(&TileShape::points) * choice.winograd->parts();
}

// Packing many weights for another form of Winograd's algorithm takes several times as long as using them, and
// keeping it takes several times their memory. So where they are packed ahead of time, sizes share a choice.
Choice choose_for_packing(const ConvJob& job, Index width, const Options& options, bool any_size) {
  using namespace tuning::packing;
  const Choice own = choose(job, width, options, false, true);
  const Index tap_bytes = job.inputs * job.outputs * kVectorBytes / width, windows = job.windows();
  const bool is_heavy = tap_bytes * job.taps > heavy_bytes();
  const bool is_padded = std::ranges::any_of(job.axes, [](const Axis& axis) { return axis.before + axis.after > 0; });
  const bool has_one_form = any_size && tap_bytes * job.taps >= kOneFormBytes;
  if (own.method == Method::fft) return own;
  if (!is_heavy || (job.transposed && !has_one_form) || job.taps == 1 || own.lanes != Lanes::channels) return own;
  const double nearest = windows < kSmallFromWindows    ? kTinyWindows
                         : windows < kMediumFromWindows ? kSmallWindows
                         : windows < kLargeFromWindows  ? kMediumWindows
                                                        : kLargeWindows;
  const Choice similar = as_for_standard_size(own, job, nearest, width, options);
  if (!has_one_form) return similar;
  Choice kept = as_for_standard_size(own, job, kMediumWindows, width, options);
  if (tap_bytes * packed_taps(kept, job) > kLargeFormBytes)
    if (const Choice smaller = as_for_standard_size(own, job, kSmallWindows, width, options);
        smaller.method == Method::winograd)
      kept = smaller;
  const bool is_point = windows == job.batch && is_padded;  // No standard image is like it.
  const bool is_few =
      windows < kSmallFromWindows || (similar.method != Method::winograd && kept.method == Method::winograd);
  const bool suits = packed_taps(kept, job) == packed_taps(similar, job);
  // At either end, packing for each run costs about as much as a form meant for other sizes.
  if (!is_point && (suits || (!is_few && windows < kLargeWindows))) return kept;
  Choice on_the_fly = choose(job, width, options, false, false);
  on_the_fly.packs_each_run = true;
  return on_the_fly;
}

template <class T>
std::unique_ptr<ConvMethod<T>> plan_chosen(const ConvJob& job, const Choice& choice, int threads) {
  switch (choice.method) {
    case Method::clipped: return plan_direct_clipped<T>(job, threads);
    case Method::rows: return plan_direct_rows<T>(job, threads);
    case Method::flat: return plan_direct_flat<T>(job, threads);
    case Method::depthwise: return plan_depthwise<T>(job, threads);
    case Method::ring: return plan_depthwise_ring<T>(job, threads);
    case Method::winograd: return plan_winograd<T>(job, *choice.winograd, threads);
    case Method::fft: return plan_fft<T>(job, *choice.fft, threads);
    default: return plan_direct<T>(job, choice.lanes, threads);
  }
}

template <class T>
std::unique_ptr<WeightGradMethod<T>> plan_chosen_weight_grad(const ConvJob& job, const Choice& choice, int threads) {
  switch (choice.method) {
    case Method::depthwise: return plan_depthwise_weight_grad<T>(job, threads);
    case Method::winograd: return plan_winograd_weight_grad<T>(job, *choice.winograd, threads);
    case Method::fft: return plan_fft_weight_grad<T>(job, *choice.fft, threads);
    default: return plan_direct_weight_grad<T>(job, choice.lanes, threads);
  }
}

// A method that is planned only if it is ever needed.
template <class Method>
class Lazy {
 public:
  explicit Lazy(std::function<std::unique_ptr<Method>()> plan) : plan_(std::move(plan)) {}
  const Method& operator*() const {
    std::call_once(once_, [&] { method_ = plan_(); });
    return *method_;
  }

 private:
  std::function<std::unique_ptr<Method>()> plan_;
  mutable std::once_flag once_;
  mutable std::unique_ptr<Method> method_;
};

template <class T>
class Packer final : public Kernel {
 public:
  // Without a method there is nothing to pack.
  Packer(std::shared_ptr<const ConvMethod<T>> method, Index weight_bytes) : method_(std::move(method)) {
    algorithm = method_ ? method_->packing : "none";
    input_bytes = {weight_bytes}, output_bytes = {method_ ? method_->packed_size * Index(sizeof(T)) : 0};
  }
  void run(void* const* buffers) const override {
    if (method_) method_->pack(static_cast<const T*>(buffers[0]), static_cast<T*>(buffers[1]));
  }

 private:
  std::shared_ptr<const ConvMethod<T>> method_;
};

template <class T>
class Conv final : public ConvKernel {
 public:
  Conv(const ConvJob& job, const ConvForm& form, const Choice& choice, int threads)
      : form_(form),
        reads_packed_(form.prepacked && !choice.packs_each_run),
        target_(job.target),
        batch_(job.batch),
        groups_(job.groups),
        method_(plan_chosen<T>(job, choice, threads)),
        direct_([job, lanes = choice.lanes, threads] { return plan_direct<T>(job, lanes, threads); }) {
    constexpr Index bytes = sizeof(T);
    algorithm = method_->name, table_bytes = table_bytes_of(job);
    input_bytes = {job.source.elements * bytes, job.weights() * bytes}, output_bytes = {job.target.elements * bytes};
    if (form.biased) input_bytes.push_back(job.target.channels * bytes);
    if (form.prepacked) input_bytes.push_back(reads_packed_ ? method_->packed_size * bytes : 0);
    if (form.epilogue)
      input_bytes.insert(input_bytes.end(), form.epilogue->operand_bytes.begin(), form.epilogue->operand_bytes.end());
  }

  KernelPtr packer() const override {
    const KernelPtr packer = std::make_shared<Packer<T>>(reads_packed_ ? method_ : nullptr, input_bytes[1]);
    packer->flushes_subnormals = flushes_subnormals;
    return packer;
  }

  void run(void* const* buffers) const override {
    T* const target = static_cast<T*>(buffers[input_bytes.size()]);
    NonFiniteGroups non_finite(method_->may_spread_nan ? batch_ : 0, groups_);
    compute(*method_, buffers, reads_packed_, target, non_finite);
    const Index count = non_finite.count();
    if (count == 0) return;
    if (count == batch_ * groups_) return compute(*direct_, buffers, false, target, non_finite);
    const Block direct(output_bytes[0]);
    compute(*direct_, buffers, false, direct.data<T>(), non_finite);
    for (Index image = 0; image < batch_; ++image)
      for (Index group = 0; group < groups_; ++group)
        if (non_finite.has(image, group)) copy_group(direct.data<T>(), target, image, group);
  }

 private:
  void copy_group(const T* from, T* to, Index image, Index group) const {
    const Index pitch = target_.planar || groups_ == 1 ? target_.image_stride : target_.channels, run = pitch / groups_;
    for (Index at = image * target_.image_stride; at < (image + 1) * target_.image_stride; at += pitch)
      std::copy_n(from + at + group * run, run, to + at + group * run);
  }

  void compute(const ConvMethod<T>& method, void* const* buffers, bool prepacked, T* target,
               NonFiniteGroups& non_finite) const {
    const auto input = [&](Index i) { return static_cast<const T*>(buffers[i]); };
    Block packed;
    if (!prepacked && !method.packs_on_the_fly) {
      packed = Block(method.packed_size * Index(sizeof(T)));
      method.pack(input(1), packed.data<T>());
    }
    void* const* const operands = buffers + 2 + form_.biased + form_.prepacked;
    const PostOps post_ops{form_.epilogue.get(), operands, target};
    method.run({input(0), input(1), prepacked ? input(2 + form_.biased) : packed.data<T>(),
                form_.biased ? input(2) : nullptr, target, post_ops, non_finite});
  }

  ConvForm form_;
  bool reads_packed_;
  Layout target_;
  Index batch_, groups_;
  std::shared_ptr<const ConvMethod<T>> method_;
  Lazy<ConvMethod<T>> direct_;
};

template <class T>
class WeightGrad final : public Kernel {
 public:
  WeightGrad(const ConvJob& job, const Choice& choice, int threads)
      : size_(job.weights()),
        threads_(threads),
        method_(plan_chosen_weight_grad<T>(job, choice, threads)),
        direct_([job, lanes = choice.lanes == Lanes::groups ? Lanes::groups : Lanes::channels, threads] {
          return plan_direct_weight_grad<T>(job, lanes, threads);
        }) {
    constexpr Index bytes = sizeof(T);
    algorithm = method_->name, table_bytes = table_bytes_of(job);
    input_bytes = {job.source.elements * bytes, job.target.elements * bytes}, output_bytes = {size_ * bytes};
  }

  void run(void* const* buffers) const override {
    T* const dw = static_cast<T*>(buffers[2]);
    if (attempt(*method_, buffers, dw)) return;
    // What is finite was reached by no inf or NaN, and keeps its bits.
    const Block block(output_bytes[0]);
    T* const direct = block.data<T>();
    attempt(*direct_, buffers, direct);
    for (Index i = 0; i < size_; ++i)
      if (!std::isfinite(dw[i])) dw[i] = direct[i];
  }

 private:
  bool attempt(const WeightGradMethod<T>& method, void* const* buffers, T* dw) const {
    constexpr Index V = kLanes<T>, kPiece = tuning::weight_grad::kSumElements;
    const Block block(method.chunks > 1 ? method.chunks * size_ * Index(sizeof(T)) : 0);
    T* const partials = method.chunks > 1 ? block.data<T>() : dw;
    method.run(static_cast<const T*>(buffers[0]), static_cast<const T*>(buffers[1]), partials);
    if (method.chunks == 1 && !method.may_spread_nan) return true;
    std::atomic<bool> finite = true;
    parallel_for(ceil_div(size_, kPiece), threads_for(2.0 * method.chunks * size_ / V, threads_), [&](Index task) {
      const Span span = piece(task, kPiece, size_);
      FiniteCheck<T> check;
      for (Index i = span.begin; i < span.end; i += V) {
        Vec<T> sum = {};
        for (const T* part = partials; part < partials + method.chunks * size_; part += size_)
          sum += load_some(part + i, span.end - i, part + span.end);
        check(sum), store_some(dw + i, sum, span.end - i);
      }
      if (!check.passed()) finite = false;
    });
    return finite || !method.may_spread_nan;
  }

  Index size_;
  int threads_;
  std::unique_ptr<WeightGradMethod<T>> method_;
  Lazy<WeightGradMethod<T>> direct_;
};

}  // namespace

ConvJob::ConvJob(const ConvProblem& problem, bool transposed, const Options& options)
    : axes(merge_axes(problem.axes)),
      transposed(transposed),
      batch(problem.batch),
      groups(problem.groups),
      inputs(transposed ? problem.y_channels : problem.x_channels),
      outputs(transposed ? problem.x_channels : problem.y_channels),
      taps(1),
      source(batch, groups * problem.x_channels, axes, &Axis::size, problem.x_last),
      target(batch, groups * problem.y_channels, axes, &Axis::out, problem.y_last),
      blocks(allowed_blocks(problem.element, options)) {
  if (transposed) std::swap(source, target);
  for (const Axis& axis : axes) taps *= axis.kernel;
  w_input = transposed ? outputs * taps : taps, w_output = transposed ? taps : inputs * taps;
}

std::shared_ptr<ConvKernel> plan_conv(const ConvProblem& problem, const ConvForm& form, const Options& options) {
  const ConvJob job(problem, form.transposed, options);
  return with_float(problem.element, [&]<class T>(T) -> std::shared_ptr<ConvKernel> {
    const Choice choice = form.prepacked ? choose_for_packing(job, kLanes<T>, options, form.any_size)
                                         : choose(job, kLanes<T>, options, false, false);
    return arithmetic(std::make_shared<Conv<T>>(job, form, choice, options.threads), options);
  });
}

KernelPtr plan_conv_weight_grad(const ConvProblem& problem, const Options& options) {
  const ConvJob job(problem, false, options);
  return with_float(problem.element, [&]<class T>(T) -> KernelPtr {
    const Choice choice = choose(job, kLanes<T>, options, true, false);
    return arithmetic(std::make_shared<WeightGrad<T>>(job, choice, options.threads), options);
  });
}

}  // namespace stridewise

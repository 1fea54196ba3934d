// The one chooser of convolution algorithms, and the kernels that run its choice.
#include <atomic>
#include <mutex>

#include "conv/winograd.h"
#include "runtime/threads.h"

namespace stridewise {
namespace {

Layout layout_of(const ConvProblem& problem, const std::vector<Axis>& axes, bool is_x) {
  Coord size{};
  for (std::size_t a = 0; a < axes.size(); ++a) size[a] = is_x ? axes[a].size : axes[a].out;
  return {problem.batch, problem.groups * (is_x ? problem.x_channels : problem.y_channels), int(axes.size()), size,
          is_x ? problem.x_last : problem.y_last};
}

struct Choice {
  Lanes lanes;  // For direct summation, which is also what a fast algorithm falls back on.
  std::optional<WinogradDesign> winograd;
  bool depthwise = false, rows = false;
};

// The choice depends on the shapes, the vector width and the caches, so a call always gives the same bits.
Choice choose(const ConvJob& job, Index width, const Options& options, bool weight_grad, bool prepacked) {
  Choice choice{Lanes::channels, {}};
  double least = direct_cycles(job, choice.lanes, width);
  for (const Lanes lanes : {Lanes::channels, Lanes::groups, Lanes::boxes}) {
    if (options.algorithm == std::string("direct-") + name_of(lanes)) return {lanes, {}};
    if (const double cycles = direct_cycles(job, lanes, width); cycles < least) least = cycles, choice.lanes = lanes;
  }
  const bool wants_depthwise = options.algorithm == "depthwise";
  choice.depthwise = suits_depthwise(job, width) &&
                     (wants_depthwise || (choice.lanes == Lanes::groups && !crowds_cache_sets(job, width)));
  if (!weight_grad && suits_direct_rows(job)) {
    const double cycles = options.algorithm == "direct-rows" ? 0 : direct_rows_cycles(job, width);
    choice.rows = cycles < least, least = std::min(least, cycles);
  }
  if (options.exact || wants_depthwise) return choice;
  // "winograd-6" forces Winograd with at most 6 points on an axis.
  const bool forced = options.algorithm.starts_with("winograd-");
  choice.winograd = design_winograd(job, width, weight_grad, prepacked, forced ? options.algorithm.back() - '0' : 8);
  if (choice.winograd && !forced && choice.winograd->cycles > 0.92 * least) choice.winograd.reset();
  return choice;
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
  Packer(std::shared_ptr<const ConvMethod<T>> method, Index weight_bytes) : method_(std::move(method)) {
    algorithm = method_->packing;
    input_bytes = {weight_bytes}, output_bytes = {method_->packed_size * Index(sizeof(T))};
  }
  void run(void* const* buffers) const override {
    method_->pack(static_cast<const T*>(buffers[0]), static_cast<T*>(buffers[1]));
  }

 private:
  std::shared_ptr<const ConvMethod<T>> method_;
};

template <class T>
class Conv final : public ConvKernel {
 public:
  Conv(const ConvJob& job, const ConvForm& form, const Choice& choice, int threads)
      : form_(form),
        method_(choice.winograd    ? plan_winograd<T>(job, *choice.winograd, threads)
                : choice.depthwise ? plan_depthwise<T>(job, threads)
                : choice.rows      ? plan_direct_rows<T>(job, threads)
                                   : plan_direct<T>(job, choice.lanes, threads)),
        direct_([job, lanes = choice.lanes, threads] { return plan_direct<T>(job, lanes, threads); }) {
    constexpr Index bytes = sizeof(T);
    algorithm = method_->name;
    input_bytes = {job.source.elements * bytes, job.weights() * bytes}, output_bytes = {job.target.elements * bytes};
    if (form.biased) input_bytes.push_back(job.target.channels * bytes);
    if (form.prepacked) input_bytes.push_back(method_->packed_size * bytes);
    if (form.epilogue)
      input_bytes.insert(input_bytes.end(), form.epilogue->operand_bytes.begin(), form.epilogue->operand_bytes.end());
  }

  KernelPtr packer() const override { return std::make_shared<Packer<T>>(method_, input_bytes[1]); }

  void run(void* const* buffers) const override {
    if (!attempt(*method_, buffers, form_.prepacked)) attempt(*direct_, buffers, false);
  }

 private:
  bool attempt(const ConvMethod<T>& method, void* const* buffers, bool prepacked) const {
    const auto input = [&](Index i) { return static_cast<const T*>(buffers[i]); };
    T* const target = static_cast<T*>(buffers[input_bytes.size()]);
    Block packed;
    if (!prepacked && !method.packs_in_passing) {
      packed = Block(method.packed_size * Index(sizeof(T)));
      method.pack(input(1), packed.data<T>());
    }
    void* const* const operands = buffers + 2 + form_.biased + form_.prepacked;
    const Finish finish{form_.epilogue.get(), operands, target,
                        form_.epilogue ? form_.epilogue->gate(operands) : std::nullopt};
    return method.run({input(0), input(1), prepacked ? input(2 + form_.biased) : packed.data<T>(),
                       form_.biased ? input(2) : nullptr, target, finish});
  }

  ConvForm form_;
  std::shared_ptr<const ConvMethod<T>> method_;
  Lazy<ConvMethod<T>> direct_;
};

template <class T>
class WeightGrad final : public Kernel {
 public:
  WeightGrad(const ConvJob& job, const Choice& choice, int threads)
      : size_(job.weights()),
        threads_(threads),
        method_(choice.winograd    ? plan_winograd_weight_grad<T>(job, *choice.winograd, threads)
                : choice.depthwise ? plan_depthwise_weight_grad<T>(job, threads)
                                   : plan_direct_weight_grad<T>(job, choice.lanes, threads)),
        direct_([job, lanes = choice.lanes == Lanes::groups ? Lanes::groups : Lanes::channels, threads] {
          return plan_direct_weight_grad<T>(job, lanes, threads);
        }) {
    constexpr Index bytes = sizeof(T);
    algorithm = method_->name;
    input_bytes = {job.source.elements * bytes, job.target.elements * bytes}, output_bytes = {size_ * bytes};
  }

  void run(void* const* buffers) const override {
    if (!attempt(*method_, buffers)) attempt(*direct_, buffers);
  }

 private:
  bool attempt(const WeightGradMethod<T>& method, void* const* buffers) const {
    constexpr Index V = kLanes<T>, kPiece = 1024;
    T* const dw = static_cast<T*>(buffers[2]);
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

ConvJob::ConvJob(const ConvProblem& problem, bool transposed)
    : axes(merge_axes(problem.axes)),
      transposed(transposed),
      batch(problem.batch),
      groups(problem.groups),
      inputs(transposed ? problem.y_channels : problem.x_channels),
      outputs(transposed ? problem.x_channels : problem.y_channels),
      taps(1),
      source(layout_of(problem, axes, !transposed)),
      target(layout_of(problem, axes, transposed)) {
  for (const Axis& axis : axes) taps *= axis.kernel;
  w_input = transposed ? outputs * taps : taps, w_output = transposed ? taps : inputs * taps;
}

std::shared_ptr<ConvKernel> plan_conv(const ConvProblem& problem, const ConvForm& form, const Options& options) {
  const ConvJob job(problem, form.transposed);
  return with_float(problem.element, [&]<class T>(T) -> std::shared_ptr<ConvKernel> {
    return std::make_shared<Conv<T>>(job, form, choose(job, kLanes<T>, options, false, form.prepacked),
                                     options.threads);
  });
}

KernelPtr plan_conv_weight_grad(const ConvProblem& problem, const Options& options) {
  const ConvJob job(problem, false);
  return with_float(problem.element, [&]<class T>(T) -> KernelPtr {
    return std::make_shared<WeightGrad<T>>(job, choose(job, kLanes<T>, options, true, false), options.threads);
  });
}

}  // namespace stridewise

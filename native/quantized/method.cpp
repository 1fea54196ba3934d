#include "quantized/method.h"

#include "quantized/blocks.h"

namespace stridewise {
namespace {

// With the channels last, images that a window does not act on are only more cells.
std::vector<Axis> merged_axes(const ConvProblem& p, bool transposed, Index& batch) {
  std::vector<Axis> axes = merge_axes(p.axes);
  Axis& a = axes[0];
  const bool is_pointwise = axes.size() == 1 && a.kernel == 1 && a.stride == 1 && a.before == 0 && a.size == a.out;
  if (is_pointwise && (transposed ? p.y_last : p.x_last)) a.size = a.out *= std::exchange(batch, 1);
  return axes;
}

class IntegerConv final : public ConvKernel, public std::enable_shared_from_this<IntegerConv> {
 public:
  IntegerConv(const ConvProblem& problem, const IntegerConvForm& form, Dot dot, Blocks blocks, int threads)
      : job_(problem, form, dot) {
    const bool is_depthwise = job_.inputs == 1 && job_.outputs == 1 && job_.groups > 1;
    if (is_depthwise) method_ = plan_depthwise_integers(job_, threads);
    if (!method_ && blocks == Blocks::never) method_ = plan_winograd_integers(job_, threads);
    if (!method_) method_ = plan_dense_integers(job_, blocks, threads);
    algorithm = method_->name + (dot == Dot::bytes ? "-bytes" : "-pairs");
    const Index channels = job_.target.channels, elements = job_.target.elements;
    input_bytes = {job_.source.elements, channels * job_.inputs * job_.taps, 1};
    input_bytes.resize(3 + form.has_w_zero + 2 * form.scaled, 4 * channels);
    input_bytes.push_back(4 * method_->packed_size);
    if (form.residual) input_bytes.push_back(elements);
    if (form.epilogue)
      input_bytes.insert(input_bytes.end(), form.epilogue->operand_bytes.begin(), form.epilogue->operand_bytes.end());
    output_bytes = {form.rounding ? elements : 4 * elements};
  }

  void run(void* const* buffers) const override { method_->run(IntegerCall(job_, buffers)); }

  KernelPtr packer() const override {
    struct Packer final : Kernel {
      void run(void* const* buffers) const override {
        std::memset(buffers[1], 0, output_bytes[0]);
        conv->method_->pack(static_cast<const Byte*>(buffers[0]), static_cast<std::int32_t*>(buffers[1]));
      }
      std::shared_ptr<const IntegerConv> conv;
    };
    auto packer = std::make_shared<Packer>();
    packer->conv = shared_from_this();
    packer->input_bytes = {input_bytes[1]}, packer->output_bytes = {4 * method_->packed_size};
    // Which taps share a phase or a lane may follow from the padding, and that from the size.
    packer->algorithm = algorithm + (job_.form.has_w_zero ? " zero" : "");
    for (const SweepAxis& axis : job_.sweep.axes)
      for (const auto& taps : axis.kernel > 1 ? axis.phases : decltype(axis.phases){})
        for (const Tap& tap : taps)
          packer->algorithm += " " + std::to_string(tap.index) + ":" + std::to_string(axis.box_offset(tap));
    return packer;
  }

 private:
  IntegerJob job_;
  std::unique_ptr<IntegerMethod> method_;
};

}  // namespace

IntegerJob::IntegerJob(const ConvProblem& p, const IntegerConvForm& form, Dot dot)
    : form(form),
      dot(dot),
      batch(p.batch),
      groups(p.groups),
      inputs(form.transposed ? p.y_channels : p.x_channels),
      outputs(form.transposed ? p.x_channels : p.y_channels),
      axes(merged_axes(p, form.transposed, batch)),
      sweep((form.transposed ? Sweep::adjoint(axes) : Sweep::forward(axes))
                .without_wide_dilation(tuning::staging::kWidestOuterReach)),
      source(batch, groups * inputs, axes, form.transposed ? &Axis::out : &Axis::size,
             form.transposed ? p.y_last : p.x_last),
      target(batch, groups * outputs, axes, form.transposed ? &Axis::size : &Axis::out, true) {
  for (const Axis& axis : axes) taps *= axis.kernel;
}

std::vector<PhaseTaps> list_phases(const Sweep& sweep) {
  std::vector<PhaseTaps> phases;
  const int rank = sweep.rank();
  for_each_point(rank, sweep.phase_counts(), [&](const Coord& phase) {
    PhaseTaps& found = phases.emplace_back(PhaseTaps{phase, {}, {}});
    Coord counts{};
    for (int a = 0; a < rank; ++a) counts[a] = std::ssize(sweep.axes[a].phases[phase[a]]);
    for_each_point(rank, counts, [&](const Coord& at) {
      Index& index = found.taps.emplace_back(0);
      Coord& cell = found.cells.emplace_back();
      for (int a = 0; a < rank; ++a) {
        const Tap& tap = sweep.axes[a].phases[phase[a]][at[a]];
        index = index * sweep.axes[a].kernel + tap.index, cell[a] = sweep.axes[a].box_offset(tap);
      }
    });
  });
  return phases;
}

Index list_rows(const IntegerJob& job, const Coord& phase, const Place& target, Coord steps, const Coord& source_steps,
                Index source_start, Index* sources, Index* targets) {
  const int rank = job.sweep.rank();
  Coord first{}, target_steps{};
  for (int a = 0; a < rank; ++a) {
    const SweepAxis& axis = job.sweep.axes[a];
    const Index cells = axis.interleave * axis.pitch;
    first[a] = target.origin[a] + phase[a], target_steps[a] = cells * job.target.stride[a];
    steps[a] = std::clamp<Index>(ceil_div(axis.target - first[a], cells), 0, steps[a]);
  }
  list_offsets(rank, steps, source_steps, source_start, sources);
  return list_offsets(rank, steps, target_steps, job.target.offset(target.image, first), targets);
}

IntegerCall::IntegerCall(const IntegerJob& job, void* const* buffers) : job_(job) {
  const IntegerConvForm& form = job.form;
  source = static_cast<const Byte*>(buffers[0]);
  const Byte zero = *static_cast<const Byte*>(buffers[2]) ^ job.flip();
  x_zero = job.reads_signed() ? std::int8_t(zero) : zero;
  buffers += 3;
  if (form.has_w_zero) w_zero_ = static_cast<const std::int32_t*>(*buffers++);
  if (form.scaled) multiplier_ = static_cast<const float*>(*buffers++), bias_ = static_cast<const float*>(*buffers++);
  packed = static_cast<const std::int32_t*>(*buffers++);
  operands_ = buffers;
  target_ = buffers[form.epilogue ? form.epilogue->operand_bytes.size() : form.residual.has_value()];
}

IntegerCall::Channels IntegerCall::room_for(Index count, Scratch& scratch) {
  const Index size = round_up(count, kIntLanes);
  return {0, 0, scratch.take<std::int32_t>(size), scratch.take<float>(size), scratch.take<float>(size)};
}

void IntegerCall::select(Channels& channels, Index first, Index count) const {
  channels.first = first, channels.count = count;
  const Index end = job_.target.channels;
  for (Index i = 0; i < count; i += kIntLanes) {
    const auto some = [&](const auto* values) { return load_some(values + first + i, count - i, values + end); };
    store(channels.w_zero + i, w_zero_ ? some(w_zero_) - (job_.form.w_signed ? 0 : 128) : Ints{});
    if (multiplier_) store(channels.multiplier + i, some(multiplier_)), store(channels.bias + i, some(bias_));
  }
}

void IntegerCall::finish(const Channels& channels, const std::int32_t* sums, Index pitch, const Index* targets,
                         Index rows) const {
  const IntegerConvForm& form = job_.form;
  if (!form.rounding) return store_floats(channels, sums, pitch, targets, rows);
  const Rounder rounder(*form.rounding);
  const Index count = channels.count;
  const float *const multiplier = channels.multiplier, *const bias = channels.bias;
  Byte* const target = static_cast<Byte*>(target_) + channels.first;
  const auto each_row = [&](auto&& change) SW_LAMBDA {
    for (Index r = 0; r < rows; ++r, sums += pitch)
      rounder.store_all(target + targets[r], count, [&, at = targets[r]](Index i, Index lanes) SW_LAMBDA {
        return change(multiply_add(to_floats(load(sums + i)), load(multiplier + i), load(bias + i)), at + i, lanes);
      });
  };
  if (!form.residual) return each_row([](Floats v, Index, Index) SW_LAMBDA { return v; });
  const Decoder decoder(*form.residual);
  const Byte* const residual = static_cast<const Byte*>(operands_[0]) + channels.first;
  const auto add = [&](Floats v, Index at, Index lanes)
                       SW_LAMBDA { return multiply_add(decoder.steps(residual + at, lanes), decoder.scale, v); };
  if (!form.inner_rounding) return each_row(add);
  const Rounder inner(*form.inner_rounding);
  each_row([&, scale = splat(form.inner_scale)](Floats v, Index at, Index lanes)
               SW_LAMBDA { return add(inner.steps(v) * scale, at, lanes); });
}

void IntegerCall::store_floats(const Channels& channels, const std::int32_t* sums, Index pitch, const Index* targets,
                               Index rows) const {
  const Index count = channels.count;
  for (Index r = 0; r < rows; ++r, sums += pitch) {
    std::int32_t* const row = static_cast<std::int32_t*>(target_) + targets[r] + channels.first;
    for (Index i = 0; i < count; i += kIntLanes) {
      Ints v = load(sums + i);
      if (multiplier_) v = Ints(multiply_add(to_floats(v), load(channels.multiplier + i), load(channels.bias + i)));
      store_some(row + i, v, count - i);
    }
  }
  if (!job_.form.epilogue) return;
  const PostOps post_ops(job_.form.epilogue.get(), operands_, target_);
  for (Index r = 0, end; r < rows; r = end) {
    const Index step = r + 1 < rows ? targets[r + 1] - targets[r] : 0;
    for (end = r + 1; end < rows && targets[end] - targets[end - 1] == step;) ++end;
    post_ops(targets[r] + channels.first, count, end - r, step);
  }
}

std::shared_ptr<ConvKernel> plan_integer_conv(const ConvProblem& problem, const IntegerConvForm& form,
                                              const Options& options) {
  // Tests force each way of multiplying, where the processor or a plain twin can run it.
  const std::string& forced = options.algorithm;
  const bool bytes = forced.starts_with("int8") ? forced != "int8-pairs" && can_dot_bytes() : has_byte_dot();
  Blocks blocks = bytes && has_matrix_unit() && forced != "int8-bytes" ? Blocks::if_faster : Blocks::never;
  if (bytes && forced == "int8-blocks" && (has_matrix_unit() || !kNeedsMatrixUnit)) blocks = Blocks::always;
  const Dot dot = bytes ? Dot::bytes : Dot::pairs;
  return arithmetic(std::make_shared<IntegerConv>(problem, form, dot, blocks, options.threads), options);
}

}  // namespace stridewise

// Direct summation a tap at a time, each over just the steps at which it lies inside the image. Padding is neither
// staged nor multiplied, which pays for a wide dilation or a small image, if there are inputs enough for a product.
#include "conv/method.h"
#include "runtime/threads.h"
#include "tiles/boxes.h"
#include "tiles/product.h"

namespace stridewise {
namespace {

// A tap on all axes at once.
struct ClippedTap {
  Index position, phase_cell;  // In the kernel, and in a tile of the target.
  Coord offset;                // From the first source cell of a box.
};

template <class T>
class DirectClipped final : public ConvMethod<T> {
  static constexpr Index V = kLanes<T>;

 public:
  DirectClipped(const ConvJob& job, int threads)
      : job_(job),
        sweep_(job.sweep()),
        tiling_(sweep_, job.batch),
        target_{job.target, {}, job.target_slots(Lanes::channels, V)},
        threads_(threads_for(direct_cycles(job, Lanes::channels, V), threads)),
        block_(even_piece(job.inputs, kUnbrokenDepth)) {
    split_work();
    target_.frame = tiling_.target;
    list_taps();
    this->name = "direct-clipped";
    this->packing = this->name + (job.transposed ? " transposed" : "");
    this->packed_size = ceil_div(job.inputs, block_) * target_.slots.count() * slot_size();
    this->packs_on_the_fly = tiling_.boxes <= stack_;
  }

  // [block of inputs][slot]
  void pack(const T* w, T* packed) const override {
    const Index slots = target_.slots.count();
    parallel_for(this->packed_size / slot_size(),
                 threads_for(tuning::packing::kCycles * this->packed_size / V, threads_), [&](Index task) {
                   Scratch scratch;
                   pack_slot(w, task % slots, piece(task / slots, block_, job_.inputs), packed + task * slot_size(),
                             scratch.take<T>(packing_run() * job_.taps * V));
                 });
  }

  // Each thread keeps to its own part of the weights or of the source, whichever is larger.
  void run(const ConvBuffers<T>& buffers) const override {
    const Index stacks = ceil_div(tiling_.boxes, stack_), columns = target_.slots.per_unit();
    const Index pieces = ceil_div(columns, task_columns_), blocks = pieces * job_.groups;
    const bool by_weights = job_.weights() > job_.source.elements;
    parallel_for(stacks * blocks, threads_, [&](Index task) {
      const Index stack = by_weights ? task % stacks : task / blocks,
                  block = by_weights ? task / stacks : task % blocks;
      run_task(buffers, piece(stack, stack_, tiling_.boxes), block / pieces,
               piece(block % pieces, task_columns_, columns));
    });
  }

 private:
  Index slot_size() const { return job_.taps * block_ * V; }
  Index packing_run() const { return ceil_div(tuning::packing::kRunVectors, job_.taps); }

  // As [tap][input]. `taps` has room for a run of inputs.
  void pack_slot(const T* w, Index slot, Span inputs, T* packed, T* taps) const {
    const Index run = packing_run();
    for (Index first = 0; first < inputs.size(); first += run) {
      const Index count = std::min(run, inputs.size() - first);
      job_.gather_weights(w, target_.slots, slot, {inputs.begin + first, inputs.begin + first + count}, taps);
      for (Index t = 0; t < job_.taps; ++t)
        for (Index i = 0; i < count; ++i)
          store(packed + (t * block_ + first + i) * V, load(taps + (i * job_.taps + t) * V));
    }
  }

  void split_work() {
    using namespace tuning::direct_clipped;
    const Index columns = target_.slots.per_unit();
    tiling_.shrink(tuning::staging::kRowSteps, [&](const Tiling& t) {
      const bool is_shared = ceil_div(columns, kTileColumns) * job_.groups * t.boxes >= threads_;
      return t.target.volume() <= kMostCells && (is_shared || t.box_steps() <= kFewestSteps);
    });
    const Index fitting = std::min(kMostCells / tiling_.target.volume(),
                                   ceil_div(tiling_.boxes * job_.groups * ceil_div(columns, kTileColumns), threads_));
    stack_ = even_piece(tiling_.boxes, fitting);
    task_columns_ = round_up(even_piece(columns, tuning::product::kPanelBytes / kVectorBytes), kTileColumns);
    const Index stacks = ceil_div(tiling_.boxes, stack_) * job_.groups;
    if (stacks * ceil_div(columns, task_columns_) < tuning::threads::kFewTasks * threads_) task_columns_ = kTileColumns;
  }

  void list_taps() {
    const int rank = sweep_.rank();
    const Coord kernel_strides = dense_strides(rank, sweep_.of(&SweepAxis::kernel), 1);
    const Coord cell = dense_strides(rank, tiling_.target.cells, V);
    for (int a = 0; a < rank; ++a) {
      source_steps_[a] = sweep_.axes[a].stride * job_.source.stride[a];
      target_steps_[a] = std::ssize(sweep_.axes[a].phases) * cell[a];
    }
    for_each_point(rank, sweep_.phase_counts(), [&](const Coord& phase) {
      Coord counts{};
      for (int a = 0; a < rank; ++a) counts[a] = std::ssize(sweep_.axes[a].phases[phase[a]]);
      for_each_point(rank, counts, [&](const Coord& which) {
        ClippedTap& clipped = taps_.emplace_back(ClippedTap{0, dot(rank, phase, cell), {}});
        for (int a = 0; a < rank; ++a) {
          const Tap& tap = sweep_.axes[a].phases[phase[a]][which[a]];
          clipped.position += tap.index * kernel_strides[a], clipped.offset[a] = tap.offset - sweep_.axes[a].low;
        }
      });
    });
    for (Index i = 0; i < job_.inputs; ++i) inputs_.push_back(i * job_.source.channel_stride);
  }

  // Where a tap reads and what it adds to, at each step of a stack that it does not spend in the padding.
  Index list_steps(const Stack& stack, const ClippedTap& tap, Index* sources, Index* targets) const {
    const int rank = sweep_.rank();
    Index count = 0;
    for (Index b = 0; b < stack.size; ++b) {
      Coord counts;
      Index from = stack.sources[b].image * job_.source.image_stride;
      Index to = b * target_.frame.volume() * V + tap.phase_cell;
      for (int a = 0; a < rank; ++a) {
        const SweepAxis& axis = sweep_.axes[a];
        const Index origin = stack.sources[b].origin[a] + tap.offset[a];
        const Span steps = Span::inside(origin, axis.stride, stack.steps[b][a], axis.source);
        if ((counts[a] = steps.size()) == 0) continue;
        from += (origin + steps.begin * axis.stride) * job_.source.stride[a], to += steps.begin * target_steps_[a];
      }
      list_offsets(rank, counts, source_steps_, from, sources + count);
      count += list_offsets(rank, counts, target_steps_, to, targets + count);
    }
    return count;
  }

  void run_task(const ConvBuffers<T>& buffers, Span boxes, Index group, Span columns) const {
    const auto& [source, w, packed, bias, target, post_ops, non_finite] = buffers;
    const Span slots{group * target_.slots.per_unit() + columns.begin, group * target_.slots.per_unit() + columns.end};
    const Index cells = boxes.size() * target_.frame.volume(), slot_stride = odd_lines<T>(cells * V);
    Scratch scratch;
    Stack stack(boxes.size(), scratch);
    stack.locate(tiling_, boxes);
    Index *const sources = scratch.take<Index>(cells), *const targets = scratch.take<Index>(cells);
    T* const sums = scratch.take<T>(slots.size() * slot_stride + V);
    T* const biases = scratch.take<T>(slots.size() * V);
    T* const own_weights = scratch.take<T>(packed ? 0 : slots.size() * slot_size());
    T* const packing = scratch.take<T>(packed ? 0 : packing_run() * job_.taps * V);
    if (bias) gather_bias(bias, target_.slots, slots, biases);
    for (Index j = 0; j < slots.size(); ++j)
      fill_cells(sums + j * slot_stride, 0, slot_stride / V, bias ? load(biases + j * V) : Vec<T>{});
    LongSum<T> total(ceil_div(job_.inputs, block_) * std::ssize(taps_));
    for (Index block = 0, done = 0; block * block_ < job_.inputs; ++block) {
      const Span inputs = piece(block, block_, job_.inputs);
      for (Index j = 0; !packed && j < slots.size(); ++j)
        pack_slot(w, slots.begin + j, inputs, own_weights + j * slot_size(), packing);
      const T* const weights =
          packed ? packed + (block * target_.slots.count() + slots.begin) * slot_size() : own_weights;
      for (const ClippedTap& tap : taps_) {
        if (!total.accumulates(done++, sums, slots.size() * slot_stride) && done > 1)
          std::fill_n(sums, slots.size() * slot_stride, T(0));
        multiply<T>({.rows = list_steps(stack, tap, sources, targets),
                     .depth = inputs.size(),
                     .columns = slots.size(),
                     .a = source + group * job_.inputs * job_.source.channel_stride,
                     .a_rows = sources,
                     .a_depth = inputs_.data() + inputs.begin,
                     .b = weights + tap.position * block_ * V,
                     .b_depth = V,
                     .b_column = slot_size(),
                     .c = sums,
                     .c_rows = targets,
                     .c_column = slot_stride,
                     .accumulate = true,
                     .b_next = &tap == &taps_.back() ? nullptr : weights + (&tap)[1].position * block_ * V});
      }
    }
    target_.store(target, stack.target_places(), slots, sums, slot_stride);
    if (post_ops) target_.for_each_run(stack.target_places(), slots, post_ops);
  }

  ConvJob job_;
  Sweep sweep_;
  Tiling tiling_;
  Stage<T> target_;
  int threads_;
  Index block_;                 // The inputs that are multiplied at a time.
  Index stack_, task_columns_;  // What one task takes.
  Coord source_steps_{}, target_steps_{};
  std::vector<ClippedTap> taps_;
  std::vector<Index> inputs_;
};

}  // namespace

bool suits_direct_clipped(const ConvJob& job) {
  using namespace tuning::direct_clipped;
  constexpr double kLargestWindow =
      1 << 24;  // A tiling refuses windows that could not be staged, though these are not.
  double phases = 1, window = 1;
  for (const Axis& axis : job.axes)
    phases *= job.transposed ? double(axis.stride) : 1, window *= double(axis.dilation) * double(axis.kernel - 1) + 1;
  return job.taps > 1 && job.taps <= kMostTaps && phases <= kMostCells && window <= kLargestWindow;
}

double direct_clipped_cycles(const ConvJob& job, Index width) {
  using namespace tuning::direct_clipped;
  const Slots to = job.target_slots(Lanes::channels, width);
  double products = job.batch, share = 1;
  for (const Axis& axis : job.axes) {
    double inside = 0;
    for (Index t = 0; t < axis.kernel; ++t)
      inside += Span::inside(t * axis.dilation - axis.before, axis.stride, axis.out, axis.size).size();
    products *= inside, share *= inside / double(axis.kernel * axis.out);
  }
  if (share > kMostShare) return HUGE_VAL;
  const double targets = double(job.target.elements / job.target.channels);
  const double cycles = products * to.count() * (job.inputs + kStartInputs) / tuning::kMultiplyAddsPerCycle /
                            product_efficiency(to.per_unit()) * (job.source.planar ? kPlanarFactor : kFactor) +
                        targets * to.count() * (staging_cycles(job.target, to) + 2);
  return cycles + kWeightCycles * to.count() * job.inputs * job.taps;
}

template <class T>
std::unique_ptr<ConvMethod<T>> plan_direct_clipped(const ConvJob& job, int threads) {
  return std::make_unique<DirectClipped<T>>(job, threads);
}

template std::unique_ptr<ConvMethod<float>> plan_direct_clipped(const ConvJob&, int);
template std::unique_ptr<ConvMethod<double>> plan_direct_clipped(const ConvJob&, int);

}  // namespace stridewise

// Convolution by direct summation, forward or transposed, with any arrangement of lanes.
#include <numeric>

#include "conv/taps.h"
#include "conv/thin_tile.h"
#include "runtime/threads.h"

namespace stridewise {
namespace {

bool fills_whole_vectors(const Layout& layout, const Slots& slots) {
  return !layout.planar && slots.lane_step() == 1 &&
         (slots.lanes == Lanes::channels ? slots.channels : slots.groups) % slots.width == 0;
}

template <class T>
class Direct final : public ConvMethod<T> {
  static constexpr Index V = kLanes<T>;

 public:
  Direct(const ConvJob& job, Lanes lanes, int threads)
      : job_(job),
        lanes_(lanes),
        sweep_(job.plain_sweep(lanes, V)),
        tiling_(sweep_, job.batch),
        source_{job.source, {}, job.source_slots(lanes, V)},
        target_{job.target, {}, job.target_slots(lanes, V)},
        threads_(threads_for(direct_cycles(job, lanes, V), threads)),
        in_blocks_(direct_blocks_factor(job, lanes, V, false) < 1),
        sliding_(lanes != Lanes::channels && can_slide(job, sweep_.axes.back())) {
    const auto whole_steps = [](const SweepAxis& a) { return a.target % a.pitch == 0; };
    const bool read_in_place = !sliding_ && !sweep_.reads_padding() &&
                               (lanes == Lanes::channels ? !job.source.planar || job.inputs < V
                                                         : fills_whole_vectors(job.source, source_.slots));
    const bool can_overlap = lanes == Lanes::channels && !job.target.planar && job.outputs > V;
    const bool write_in_place = (can_overlap || fills_whole_vectors(job.target, target_.slots)) &&
                                std::all_of(sweep_.axes.begin(), sweep_.axes.end(), whole_steps);
    if (write_in_place && can_overlap) target_.slots.overlap = round_up(job.outputs, V) - job.outputs;
    in_blocks_ ? split_blocks() : split_work();
    source_.frame = tiling_.source, target_.frame = tiling_.target;
    const Index stacked = lanes == Lanes::boxes ? 1 : stack_;
    from_ = Addressing::of(source_, stacked, read_in_place), to_ = Addressing::of(target_, stacked, write_in_place);
    if (!read_in_place && has_thin_source(job, lanes, V))
      from_ = thin_.emplace(job.source, tiling_.source).addressing(stacked);
    for (int a = 0; a < sweep_.rank(); ++a) {
      source_steps_[a] = sweep_.axes[a].box_stride() * from_.cell[a];
      target_steps_[a] = std::ssize(sweep_.axes[a].phases) * to_.cell[a];
    }
    taps_ = {job,
             sweep_,
             target_.slots,
             sliding_ ? sweep_.rank() - 1 : -1,
             {[&](Index i) { return from_.channel(i, lanes == Lanes::channels ? V : 1); },
              [&](int axis, Index cell) { return cell * from_.cell[axis]; },
              [&](int axis, Index phase) { return phase * to_.cell[axis]; }}};
    this->name = std::string("direct-") + name_of(lanes);
    this->packing = this->name + (target_.slots.overlap ? " overlapped" : "") + taps_.packing;
    if (in_blocks_) this->name = "direct-blocks";
    this->packs_on_the_fly = lanes == Lanes::channels && units_ == 1 && tiling_.boxes <= 2 * stack_;
    this->packed_size = target_.slots.count() * taps_.depth * V;
  }

  void pack(const T* w, T* packed) const override { taps_.pack_all(job_, w, packed, threads_); }

  void run(const ConvBuffers<T>& buffers) const override {
    parallel_for(tasks(), threads_, [&](Index task) { run_task(buffers, task); });
  }

 private:
  struct Share {
    Span boxes, units, columns;
  };

  // A column that overlaps the one before it stays in the same tile, which reads both before it writes either.
  Span take_columns(Index first, Index most, Index end) const {
    const bool joins = target_.slots.overlap && first + most + 1 == target_.slots.per_unit() && first + most < end;
    return {first, std::min(first + most + joins, end)};
  }
  Index column_pieces() const {
    return ceil_div(target_.slots.per_unit() - (target_.slots.overlap > 0), task_columns_);
  }

  Index tasks() const {
    return ceil_div(tiling_.boxes, stack_) * ceil_div(source_.slots.units(), units_) * column_pieces();
  }

  // Consecutive tasks follow the order of memory.
  Share share_of(Index task) const {
    const Index stacks = ceil_div(tiling_.boxes, stack_), unit_blocks = ceil_div(source_.slots.units(), units_);
    const Index pieces = column_pieces(), within = task / pieces;
    const Index stack = job_.source.planar ? within % stacks : within / unit_blocks;
    const Index block = job_.source.planar ? within / stacks : within % unit_blocks;
    return {piece(stack, stack_, tiling_.boxes), piece(block, units_, source_.slots.units()),
            take_columns(task % pieces * task_columns_, task_columns_, target_.slots.per_unit())};
  }

  void split_work() {
    using namespace tuning::direct;
    using namespace tuning::staging;
    const Index inputs = source_.slots.per_unit(), columns = target_.slots.per_unit(), units = source_.slots.units();
    const bool planar = job_.source.planar && job_.target.planar;
    units_ = job_.units_per_task(lanes_, V);
    const bool whole_units = units_ > 1 || lanes_ == Lanes::groups;
    chunk_columns_ = whole_units
                         ? columns
                         : round_up(even_piece(columns, tuning::product::kPanelBytes / kVectorBytes), kTileColumns);
    const Index unit_blocks = ceil_div(units, units_);
    const bool light = job_.inputs * columns <= 2 && planar;
    Coord reach{};
    for (int a = 0; a < sweep_.rank(); ++a) reach[a] = sweep_.axes[a].box_reach();
    // Short rows of planes and the halos of large kernels both cost more in a small box.
    const bool wants_room = job_.source.planar || job_.target.planar || job_.taps > kLargeKernelTaps;
    const Index cache = light ? light_box_bytes() : wants_room ? roomy_box_bytes() : box_bytes();
    const Index halos = lanes_ == Lanes::channels
                            ? 0
                            : kHaloWindows * std::min(volume(sweep_.rank(), reach), job_.taps * kHaloWindows) * inputs;
    const Index budget = std::max(cache / kVectorBytes, halos);
    const auto footprint = [&](const Tiling& t) {
      return units_ * (t.source.volume() * inputs + t.target.volume() * std::min(chunk_columns_, columns));
    };
    const Index weight_bytes = job_.inputs * job_.taps * columns * kVectorBytes;
    const Index fewest = weight_bytes > roomy_box_bytes() ? kHeavyWeightsSteps
                         : weight_bytes > box_bytes()     ? kMediumWeightsSteps
                                                          : kLightWeightsSteps;
    const Index lanes = lanes_ == Lanes::boxes ? V : 1;
    tiling_.shrink(planar || sliding_ ? kPlanarRowSteps : kRowSteps, [&](const Tiling& t) {
      const bool fits = footprint(t) <= budget || (t.box_steps() <= fewest && footprint(t) <= kMostBudgets * budget);
      const bool lanes_full =
          t.boxes % lanes == 0 || t.boxes >= kFullLanesStacks * lanes || t.box_steps() <= kSmallestBoxSteps;
      return fits && lanes_full &&
             (balanced(ceil_div(t.boxes, lanes) * unit_blocks, threads_) || t.box_steps() <= 2 * fewest);
    });
    stack_ = lanes;
    if (lanes_ != Lanes::boxes) {
      const Index wanted =
          std::min(ceil_div(2 * fewest, tiling_.box_steps()), budget / std::max<Index>(footprint(tiling_), 1));
      stack_ = even_piece(tiling_.boxes, std::min(wanted, ceil_div(tiling_.boxes * unit_blocks, threads_)));
    }
    const Index tasks = ceil_div(tiling_.boxes, stack_) * unit_blocks;
    const bool splits = !whole_units && !balanced(tasks, threads_);
    task_columns_ =
        splits ? std::max<Index>(2, ceil_div(columns, threads_ / std::gcd<Index>(tasks, threads_))) : columns;
  }

  void split_blocks() {
    const Index columns = target_.slots.per_unit();
    const BlockShare share(job_.groups, tiling_.boxes * tiling_.box_steps(), columns, threads_);
    if (sweep_.rank() == 1) tiling_ = {sweep_, job_.batch, {V}, {sweep_.axes[0].box_reach()}};
    const auto fitting = [&](const Tiling& t) {
      const Index budget = tuning::direct::kMostBudgets * tuning::staging::box_bytes() / kVectorBytes;
      return std::min(share.rows / t.box_steps(), budget / source_.slots.per_unit() / t.source.volume());
    };
    tiling_.shrink(tuning::staging::kRowSteps, fitting);
    stack_ = even_piece(tiling_.boxes, fitting(tiling_));
    units_ = 1, task_columns_ = share.columns;
    chunk_columns_ = round_up(even_piece(share.columns, tuning::blocks::kColumns), 2);
  }

  void run_task(const ConvBuffers<T>& buffers, Index task) const {
    const auto& [source, w, packed, bias, target, post_ops, non_finite] = buffers;
    const auto [boxes, units, columns] = share_of(task);
    Scratch scratch;
    Stack stack(boxes.size(), scratch);
    stack.locate(tiling_, boxes);
    const Index inputs = source_.slots.per_unit(), outputs = target_.slots.per_unit();
    const Index column_size = taps_.depth * V;
    const Index cache = in_blocks_ ? tuning::staging::box_bytes() : caches().l1;
    const Index fitting = round_up(ceil_div(cache, std::max<Index>(column_size, 1) * sizeof(T)), kTileColumns);
    const Index chunk = std::min({chunk_columns_, columns.size(), packed ? chunk_columns_ : fitting});
    T* const own_weights = scratch.take<T>(packed ? 0 : (chunk + 1) * column_size);
    T* const tile_in = scratch.take<T>(from_.in_place ? 0 : units.size() * inputs * from_.slot);
    T* const tile_out = scratch.take<T>(to_.in_place ? 0 : units.size() * chunk * to_.slot + V);
    T* const biases = scratch.take<T>(units.size() * (chunk + 1) * V);
    if (thin_)
      thin_->load(source, stack.source_places(), tile_in, thin_->allocate(scratch));
    else if (!from_.in_place)
      source_.load(source, stack.source_places(), {units.begin * inputs, units.end * inputs}, tile_in, from_.slot, 0);
    const Steps steps = list_steps(stack, scratch);
    Prefetcher prefetcher(scratch);
    if (lanes_ == Lanes::channels) {
      const Span slots{units.begin * outputs + columns.begin, (units.end - 1) * outputs + columns.end};
      if (!to_.in_place) target_.list_lines(target, stack.target_places(), slots, prefetcher);
      if (task + 1 < tasks()) list_source_lines(source, share_of(task + 1), prefetcher, scratch);
      prefetcher.spread_over(units.size() * count_tiles(steps.count, taps_.depth, columns.size(), in_blocks_));
    }
    const bool is_far = job_.target.elements * Index(sizeof(T)) > tuning::direct::near_target_bytes();
    const bool is_deep = taps_.depth > tuning::product::kShallowDepth;
    const bool activates = post_ops.activation && !sliding_ && (to_.in_place || !post_ops.activation->residual);
    const ActivationVectors<T> activation(post_ops.activation.value_or(Activation{}));
    const T* const residual = activates ? static_cast<const T*>(post_ops.activation->residual) : nullptr;
    for (Index first = columns.begin, count; first < columns.end; first += count) {
      count = take_columns(first, chunk, columns.end).size();
      const Span slots{units.begin * outputs + first, (units.end - 1) * outputs + first + count};
      if (!packed) taps_.pack(job_, w, slots, {0, job_.inputs}, own_weights);
      if (bias) gather_bias(bias, target_.slots, slots, biases);
      for (Index u = 0; u < units.size(); ++u) {
        const Index slot = slots.begin + u * outputs;
        const Index next_slot = (slot + count) % target_.slots.count();
        taps_.sum({.columns = count,
                   .a = from_.in_place
                            ? source + source_.slots.at((units.begin + u) * inputs).channel * job_.source.channel_stride
                            : tile_in + u * inputs * from_.slot,
                   .b = packed ? packed + slot * column_size : own_weights,
                   .c = to_.in_place ? target + target_.slots.at(slot).channel : tile_out + u * count * to_.slot,
                   .c_column = to_.slot,
                   .overlap = first + count == outputs ? target_.slots.overlap : 0,
                   .bias = bias ? biases + u * count * V : nullptr,
                   .c_is_far = to_.in_place && (residual || is_far || is_deep),
                   .b_next = packed && in_blocks_ ? packed + next_slot * column_size : nullptr,
                   .prefetcher = &prefetcher,
                   .activation = activates ? &activation : nullptr,
                   .residual = residual ? residual + target_.slots.at(slot).channel : nullptr,
                   .blocks = Neighbours::in_depth(in_blocks_)},
                  steps);
      }
      if (!to_.in_place) target_.store(target, stack.target_places(), slots, tile_out, to_.slot);
      if (post_ops && !activates) target_.for_each_run(stack.target_places(), slots, post_ops);
    }
  }

  void list_source_lines(const T* source, const Share& share, Prefetcher& prefetcher, Scratch& scratch) const {
    const Index inputs = source_.slots.per_unit();
    Stack stack(share.boxes.size(), scratch);
    stack.locate(tiling_, share.boxes);
    source_.list_lines(source, stack.source_places(), {share.units.begin * inputs, share.units.end * inputs},
                       prefetcher);
  }

  Steps list_steps(const Stack& stack, Scratch& scratch) const {
    const int last = sweep_.rank() - 1, rank = last + !sliding_;
    const Index boxes = lanes_ == Lanes::boxes ? 1 : stack.size, most = boxes * volume(rank, tiling_.steps);
    Steps::Lines* const lines = scratch.take<Steps::Lines>(boxes);
    Steps steps{scratch.take<Index>(most), scratch.take<Index>(most), 0, {lines, lines + boxes}, V,
                target_steps_[last]};
    for (Index b = 0; b < boxes; ++b) {
      const Coord& taken = lanes_ == Lanes::boxes ? tiling_.steps : stack.steps[b];
      list_offsets(rank, taken, source_steps_, from_.start(job_.source, stack.sources[b], b),
                   steps.sources + steps.count);
      lines[b] = {list_offsets(rank, taken, target_steps_, to_.start(job_.target, stack.targets[b], b),
                               steps.targets + steps.count),
                  taken[last]};
      steps.count += lines[b].count;
    }
    return steps;
  }

  ConvJob job_;
  Lanes lanes_;
  Sweep sweep_;
  Tiling tiling_;
  Stage<T> source_, target_;
  int threads_;
  bool in_blocks_, sliding_;
  Index stack_, units_, task_columns_;  // What one task takes.
  Index chunk_columns_;                 // What it computes before it stores.
  Addressing from_, to_;
  std::optional<ThinTile<T>> thin_;
  Coord source_steps_{}, target_steps_{};
  TapTable<T> taps_;
};

}  // namespace

double direct_blocks_factor(const ConvJob& job, Lanes lanes, Index width, bool weight_grad) {
  if (job.blocks == Blocks::never || lanes != Lanes::channels || job.inputs < width) return 1;
  const Index columns = ceil_div(job.outputs, width);
  if (weight_grad)
    return blocks_factor(job.blocks, Neighbours::in_rows(true, job.taps), job.inputs, job.windows(), columns);
  Index taps = 1;  // Of the fullest phase.
  for (const Axis& axis : job.axes)
    taps *= job.transposed ? ceil_div(axis.kernel, axis.stride / std::gcd(axis.stride, axis.dilation)) : axis.kernel;
  return blocks_factor(job.blocks, Neighbours::in_depth(true, taps), job.windows(), job.inputs, columns);
}

double direct_cycles(const ConvJob& job, Lanes lanes, Index width, bool weight_grad) {
  using namespace tuning::direct;
  const Slots from = job.source_slots(lanes, width), to = job.target_slots(lanes, width);
  double sources = job.batch, targets = job.batch, windows = job.batch;
  for (const Axis& axis : job.axes) {
    windows *= axis.out;
    const double touched = std::min<double>(axis.size, double(axis.out) * (axis.kernel > 1 ? axis.stride : 1));
    sources *= job.transposed ? axis.out : touched, targets *= job.transposed ? axis.size : axis.out;
  }
  const double weights = double(to.count()) * job.inputs * job.taps;
  const Axis& row = job.axes.back();
  const bool is_gathered =
      job.source.planar && row.dilation > 1 && row.dilation * (row.kernel - 1) > job.widest_row_reach(lanes, width);
  const double gathered = is_gathered ? kGatherFactor : 1;
  const double staged =
      has_thin_source(job, lanes, width) ? kPlaneCopyCycles * job.inputs / width : staging_cycles(job.source, from);
  double cycles = direct_blocks_factor(job, lanes, width, weight_grad) * windows * weights /
                      tuning::kMultiplyAddsPerCycle / product_efficiency(lanes == Lanes::channels ? to.per_unit() : 2) +
                  sources * from.count() * staged * gathered +
                  targets * to.count() * (staging_cycles(job.target, to) * gathered + 1);
  const double unit_bytes = weights / to.units() * kVectorBytes;
  if (unit_bytes > caches().l2) cycles *= kFarWeightsFactor;
  if (lanes != Lanes::channels) cycles *= kVectorWeightsFactor + crowding(job.inputs + job.outputs, unit_bytes);
  if (lanes == Lanes::boxes)
    cycles = cycles / std::clamp<double>(windows / tuning::staging::kSmallestBoxSteps, 1, width) * kBoxesFactor +
             kBoxesSetupCycles * to.units();
  return cycles + tuning::packing::kCycles * weights;
}

template <class T>
std::unique_ptr<ConvMethod<T>> plan_direct(const ConvJob& job, Lanes lanes, int threads) {
  return std::make_unique<Direct<T>>(job, lanes, threads);
}

template std::unique_ptr<ConvMethod<float>> plan_direct(const ConvJob&, Lanes, int);
template std::unique_ptr<ConvMethod<double>> plan_direct(const ConvJob&, Lanes, int);

}  // namespace stridewise

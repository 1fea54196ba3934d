// The weight gradient by direct summation: the forward product, with steps and weights changing roles.
#include "conv/thin_tile.h"
#include "runtime/threads.h"
#include "tiles/product.h"

namespace stridewise {
namespace {

template <class T>
class DirectWeightGrad final : public WeightGradMethod<T> {
  static constexpr Index V = kLanes<T>;

 public:
  DirectWeightGrad(const ConvJob& job, Lanes lanes, int threads)
      : job_(job),
        lanes_(lanes),
        sweep_(job.plain_sweep(lanes, V)),
        tiling_(sweep_, job.batch),
        x_{job.source, {}, job.source_slots(lanes, V)},
        dy_{job.target, {}, job.target_slots(lanes, V)},
        slot_channels_(lanes == Lanes::channels ? V : 1),
        in_blocks_(direct_blocks_factor(job, lanes, V, true) < 1) {
    const double cycles = direct_cycles(job, lanes, V, true);
    threads_ = threads_for(cycles, threads);
    split_work(cycles);
    x_.frame = tiling_.source, dy_.frame = tiling_.target;
    const Index stacked = lanes == Lanes::boxes ? 1 : stack_;
    // The steps then run along memory. With channels last they would stride over whole cells.
    const bool in_place = lanes == Lanes::channels && !in_blocks_ && !sweep_.reads_padding() &&
                          (job.source.planar || job.source.channels < V);
    from_ = Addressing::of(x_, stacked, in_place), dy_slot_ = odd_lines<T>(stacked * tiling_.box_steps() * V);
    if (!in_place && has_thin_source(job, lanes, V))
      from_ = thin_.emplace(job.source, tiling_.source).addressing(stacked);
    list_rows();
    this->name = std::string("direct-") + (in_blocks_ ? "blocks" : name_of(lanes));
    // Boxes in neighbouring lanes end at different steps, and the surplus steps multiply x by zero.
    this->may_spread_nan = lanes == Lanes::boxes;
  }

  void run(const T* x, const T* dy, T* partials) const override {
    blocks().run(ceil_div(tiling_.boxes, stack_), this->chunks, threads_,
                 [&](Index chunk, auto... spans) { run_task(x, dy, partials + chunk * job_.weights(), spans...); });
  }

 private:
  GradientBlocks blocks() const {
    return {{x_.slots.units(), units_}, {x_.slots.per_unit(), inputs_}, {dy_.slots.per_unit(), columns_}};
  }

  void split_work(double cycles) {
    using namespace tuning::weight_grad;
    namespace staging = tuning::staging;
    const Index lanes = lanes_ == Lanes::boxes ? V : 1;
    const double steps = double(tiling_.boxes) * double(tiling_.box_steps()) / double(lanes);
    units_ = job_.units_per_task(lanes_, V), inputs_ = x_.slots.per_unit(), columns_ = dy_.slots.per_unit();
    if (units_ == 1) {
      columns_ =
          std::min(columns_, round_up(even_piece(columns_, in_blocks_ ? tuning::blocks::kGradientColumns
                                                                      : tuning::product::kPanelBytes / kVectorBytes),
                                      kTileColumns));
      inputs_ =
          even_piece(inputs_, std::min(kBlockWeights / (slot_channels_ * job_.taps), kBlockInputs / slot_channels_));
    }
    this->chunks =
        count_chunks(steps, std::max(kDirectSteps, steps * blocks().count() * kTaskCycles / cycles), blocks().count());
    const auto footprint = [&](const Tiling& t) {
      return units_ * (t.source.volume() * inputs_ + t.box_steps() * columns_);
    };
    const bool light = job_.inputs * columns_ <= 2 && units_ == 1;
    const Index cache = light ? staging::light_box_bytes() : staging::roomy_box_bytes();
    const Index budget = std::max(cache / kVectorBytes, tuning::direct::kHaloWindows * job_.taps * inputs_);
    tiling_.shrink(job_.source.planar ? staging::kPlanarRowSteps : staging::kRowSteps, [&](const Tiling& t) {
      const Index wanted = this->chunks * lanes;
      return footprint(t) <= budget &&
             (t.boxes % wanted == 0 || t.boxes >= kDirectChunkBoxes * wanted || t.box_steps() <= kSmallestBoxSteps);
    });
    const Index most =
        std::min({budget / footprint(tiling_), kStackSteps / tiling_.box_steps(), tiling_.boxes / this->chunks});
    stack_ = lanes_ == Lanes::boxes ? V : even_piece(tiling_.boxes, most);
    this->chunks = std::min(this->chunks, ceil_div(tiling_.boxes, stack_));
  }

  // A row of the product is one weight: an input at a tap.
  void list_rows() {
    const int rank = sweep_.rank();
    const Coord& cell = from_.cell;
    Coord tap_strides{};
    for (int a = 0; a < rank; ++a) {
      const SweepAxis& axis = sweep_.axes[a];
      step_strides_[a] = axis.box_stride() * cell[a], tap_strides[a] = axis.gap / axis.cell_step() * cell[a];
    }
    const Index channels = std::min(inputs_ * slot_channels_, job_.inputs);
    a_rows_.resize(channels * job_.taps), c_rows_.resize(a_rows_.size());
    for (Index i = 0; i < channels; ++i)
      list_offsets(rank, sweep_.of(&SweepAxis::kernel), tap_strides, from_.channel(i, slot_channels_),
                   &a_rows_[i * job_.taps]);
    for (Index row = 0; row < std::ssize(c_rows_); ++row) c_rows_[row] = row * V;
  }

  void run_task(const T* x, const T* dy, T* dw, Span stacks, Span units, Span inputs, Span columns) const {
    const auto slots_of = [&](const Slots& slots, Span within) {
      return Span{units.begin * slots.per_unit() + within.begin, (units.end - 1) * slots.per_unit() + within.end};
    };
    const Span x_slots = slots_of(x_.slots, inputs), dy_slots = slots_of(dy_.slots, columns);
    const Span channels{inputs.begin * slot_channels_, std::min(inputs.end * slot_channels_, job_.inputs)};
    const Index rows = channels.size() * job_.taps, sum_slot = odd_lines<T>(rows * V);
    Scratch scratch;
    T* const x_tile = scratch.take<T>(from_.in_place ? 0 : x_slots.size() * from_.slot);
    T* const dy_tile = scratch.take<T>(dy_slots.size() * dy_slot_);
    T* const sums = scratch.take<T>(dy_slots.size() * sum_slot);
    Index* const steps = scratch.take<Index>(dy_slot_ / V);
    const auto room = thin_ ? thin_->allocate(scratch) : typename ThinTile<T>::Room{};
    Stack stack(stack_, scratch);
    Prefetcher prefetcher(scratch);
    LongSum<T> total(stacks.size());
    for (Index s = stacks.begin; s < stacks.end; ++s) {
      const bool accumulates = total.accumulates(s - stacks.begin, sums, dy_slots.size() * sum_slot);
      stack.locate(tiling_, piece(s, stack_, tiling_.boxes));
      if (thin_)
        thin_->load(x, stack.source_places(), x_tile, room);
      else if (!from_.in_place)
        x_.load(x, stack.source_places(), x_slots, x_tile, from_.slot, 0);
      const Index depth = load_steps(dy, stack, dy_slots, dy_tile, steps);
      stack.locate(tiling_,
                   s + 1 < stacks.end && lanes_ == Lanes::channels ? piece(s + 1, stack_, tiling_.boxes) : Span{0, 0});
      prefetcher.clear();
      x_.list_lines(x, stack.source_places(), x_slots, prefetcher);
      dy_.list_lines(dy, stack.target_places(), dy_slots, prefetcher);
      prefetcher.spread_over(units.size() * count_tiles(rows, depth, columns.size(), in_blocks_));
      for (Index u = 0; u < units.size(); ++u) {
        const Product<T> p{.rows = rows,
                           .depth = depth,
                           .columns = columns.size(),
                           .a = from_.in_place ? x + x_.slots.at(x_slots.begin + u * inputs.size()).channel *
                                                         job_.source.channel_stride
                                               : x_tile + u * inputs.size() * from_.slot,
                           .a_rows = a_rows_.data(),
                           .a_depth = steps,
                           .b = dy_tile + u * columns.size() * dy_slot_,
                           .b_depth = V,
                           .b_column = dy_slot_,
                           .c = sums + u * columns.size() * sum_slot,
                           .c_rows = c_rows_.data(),
                           .c_column = sum_slot,
                           .accumulate = accumulates,
                           .prefetcher = &prefetcher,
                           .blocks = Neighbours::in_rows(in_blocks_, job_.taps)};
        lanes_ == Lanes::channels ? multiply(p) : multiply_lanes(p);
      }
    }
    for (Index slot = dy_slots.begin; slot < dy_slots.end; ++slot) {
      const T* const sum = sums + (slot - dy_slots.begin) * sum_slot;
      if (lanes_ != Lanes::boxes) {
        job_.scatter_weights(sum, dy_.slots, slot, channels, dw);
        continue;
      }
      T* const weights = job_.weight_rows(dw, dy_.slots, slot).rows[0] + channels.begin * job_.taps;
      for (Index row = 0; row < rows; ++row) weights[row] = sum_lanes<T>(load(sum + row * V));
    }
  }

  // Stages dy with no gap between steps, and lists where in the tile of x each step reads.
  Index load_steps(const T* dy, const Stack& stack, Span slots, T* tile, Index* steps) const {
    const int rank = sweep_.rank();
    if (lanes_ == Lanes::boxes) {
      dy_.load(dy, stack.target_places(), slots, tile, dy_slot_, 0);
      return list_offsets(rank, tiling_.steps, step_strides_, 0, steps);
    }
    Index depth = 0;
    Stage<T> clipped = dy_;
    for (Index b = 0; b < stack.size; ++b) {
      clipped.frame.cells = stack.steps[b];
      clipped.load(dy, stack.target_places().subspan(b, 1), slots, tile + depth * V, dy_slot_, 0);
      const Index start = from_.start(job_.source, stack.sources[b], b);
      depth += list_offsets(rank, stack.steps[b], step_strides_, start, steps + depth);
    }
    return depth;
  }

  ConvJob job_;
  Lanes lanes_;
  Sweep sweep_;
  Tiling tiling_;
  Stage<T> x_, dy_;
  Index slot_channels_;
  bool in_blocks_;
  int threads_;
  Index stack_, units_, inputs_, columns_;  // What one task takes at a time, the last two in slots.
  Addressing from_;
  std::optional<ThinTile<T>> thin_;
  Index dy_slot_;
  Coord step_strides_{};
  std::vector<Index> a_rows_, c_rows_;
};

}  // namespace

template <class T>
std::unique_ptr<WeightGradMethod<T>> plan_direct_weight_grad(const ConvJob& job, Lanes lanes, int threads) {
  return std::make_unique<DirectWeightGrad<T>>(job, lanes, threads);
}

template std::unique_ptr<WeightGradMethod<float>> plan_direct_weight_grad(const ConvJob&, Lanes, int);
template std::unique_ptr<WeightGradMethod<double>> plan_direct_weight_grad(const ConvJob&, Lanes, int);

}  // namespace stridewise

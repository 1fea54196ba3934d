// Winograd convolution, forward or transposed. A task transforms a few tiles, multiplies them at every
// point and transforms them back, so that nothing the size of the image is ever held.
#include "conv/winograd.h"

#include <numeric>

#include "runtime/threads.h"
#include "tiles/product.h"

namespace stridewise {
namespace {

template <class T>
class Winograd final : public ConvMethod<T> {
  static constexpr Index V = kLanes<T>;
  static constexpr Index kBlockOnTheFly = tuning::winograd::kInputsOnTheFly;
  static constexpr Index kItems = TransformChain<T>::kMaxItems;

 public:
  Winograd(const ConvJob& job, const WinogradDesign& design, int threads)
      : job_(job),
        tiling_(design.tiling(job.batch)),
        target_{job.target, {}, job.target_slots(Lanes::channels, V)},
        threads_(threads_for(design.cycles, threads)),
        inputs_(ceil_div(job.inputs, V)),
        points_(design.count(&TileShape::points)),
        parts_(design.parts()),
        part_taps_(design.count(&TileShape::taps)),
        block_(design.packs_on_the_fly ? even_piece(job.inputs, kBlockOnTheFly) : job.inputs),
        phases_(volume(design.sweep.rank(), design.sweep.phase_counts())),
        shared_(std::min(phases_, phases_per_vector(job, V))),
        slot_columns_(ceil_div(phases_, shared_)),
        tap_positions_(design.tap_positions()),
        live_parts_(design.live_parts(shared_)) {
    split_work(design);
    target_.frame = tiling_.target;
    input_ = {job, design, tiling_, stack_, inputs_};
    plan_transforms(design);
    this->name = design.name();
    this->packing = this->name + (job.transposed ? " transposed" : "") + describe_order(tap_positions_);
    this->packed_size = ceil_div(job.inputs, block_) * target_.slots.count() * slot_size();
    this->packs_on_the_fly = design.packs_on_the_fly;
    this->may_spread_nan = true;
  }

  // [block of inputs][slot]
  void pack(const T* w, T* packed) const override {
    const Index slots = target_.slots.count();
    parallel_for(this->packed_size / slot_size(),
                 threads_for(tuning::packing::kCycles * this->packed_size / V, threads_), [&](Index task) {
                   Scratch scratch;
                   pack_slot(w, task % slots, piece(task / slots, block_, job_.inputs), packed + task * slot_size(),
                             scratch.take<T>(packing_scratch()));
                 });
  }

  void run(const ConvBuffers<T>& buffers) const override {
    const Index stacks = ceil_div(tiling_.boxes, stack_), slots = target_.slots.per_unit();
    const Index blocks = ceil_div(slots, task_slots_);
    parallel_for(stacks * blocks * job_.groups, threads_, [&](Index task) {
      // With channels last, neighbouring groups are neighbours in memory.
      const bool is_last = !job_.source.planar;
      const Index group = is_last ? task % job_.groups : task / stacks / blocks;
      const Index within = is_last ? task / job_.groups : task;
      run_task(buffers, piece(within % stacks, stack_, tiling_.boxes), group,
               piece(within / stacks % blocks, task_slots_, slots));
    });
  }

 private:
  Index weight_point() const { return odd_lines<T>(parts_ * block_ * V); }
  Index column_size() const { return points_ * weight_point(); }
  Index slot_size() const { return slot_columns_ * column_size(); }

  Index packing_scratch() const { return kItems * (job_.taps + part_taps_) * V + weights_.scratch_size(); }

  // One block of inputs, as [vector of phases][point][part][input].
  void pack_slot(const T* w, Index slot, Span inputs, T* packed, T* scratch) const {
    T *const taps = scratch, *const grid = taps + kItems * job_.taps * V,
             *const between = grid + kItems * part_taps_ * V;
    const bool is_arranged = phases_ * parts_ == 1 && part_taps_ == job_.taps && !job_.transposed;
    for (Index first = 0; first < inputs.size(); first += kItems) {
      const Index items = std::min(kItems, inputs.size() - first);
      job_.gather_weights(w, target_.slots, slot, {inputs.begin + first, inputs.begin + first + items},
                          is_arranged ? grid : taps);
      for (Index column = 0; column < slot_columns_; ++column)
        for (Index part = 0; part < parts_; ++part) {
          if (!is_arranged) arrange_taps(taps, piece(column, shared_, phases_), part, items, grid);
          weights_.run(grid, packed + column * column_size() + (part * block_ + first) * V, items, between);
        }
    }
  }

  void split_work(const WinogradDesign& design) {
    using namespace tuning::winograd;
    const Index slots = target_.slots.per_unit(), outputs = design.count(&TileShape::outputs);
    chunk_slots_ = even_piece(slots, std::clamp<Index>(kChunkBytes / kVectorBytes / slot_columns_, 1, kItems));
    const bool sparse = std::any_of(live_parts_.begin(), live_parts_.end(), [&](Span s) { return s.size() < parts_; });
    if (design.packs_on_the_fly) chunk_slots_ = std::min<Index>(slots, kTileColumns);
    if (slot_columns_ == 1 || (sparse && slot_columns_ <= kSparseColumns))
      chunk_slots_ = std::min({round_up(chunk_slots_, kTileColumns), slots, kItems});
    // As many tiles as fit in L2 beside the weights; or where those do not fit, enough to repay fetching them.
    const Index tile_bytes = points_ * (parts_ * inputs_ + chunk_slots_ * slot_columns_) * kVectorBytes;
    const Index weight_bytes = column_size() * slots * slot_columns_ * Index(sizeof(T));
    const Index fitting = (task_bytes() - weight_bytes) / (tile_bytes * 3 / 2);
    const Index most = design.packs_on_the_fly   ? kMostTilesOnTheFly
                       : fitting >= kFewestTiles ? std::min<Index>(fitting, kMostTiles)
                                                 : std::clamp<Index>(tuning::staging::far_bytes() / tile_bytes,
                                                                     kFewestFarTiles, kMostFarTiles);
    // Threads that share out few tiles would each wait for all the weights. So they share out the outputs instead.
    const Index all_tiles = tiling_.boxes * tiling_.box_steps() / outputs * job_.groups;
    const bool is_fetching = weight_bytes > kSharedWeightBytes && all_tiles < kHidingTiles * threads_;
    const Index sharers = is_fetching ? std::gcd<Index>(threads_, std::max<Index>(slots / kTileColumns, 1)) : 1;
    const int threads = int(threads_ / sharers);
    tiling_.shrink(job_.source.planar || job_.target.planar ? kPlanarRowSteps : kRowSteps, [&](const Tiling& t) {
      const Index tiles = t.box_steps() / outputs;
      return tiles <= most &&
             (balanced(t.boxes * job_.groups, threads) || tiles < kTaskTiles || design.packs_on_the_fly);
    });
    const Index box_tiles = tiling_.box_steps() / outputs;
    stack_ = even_piece(tiling_.boxes, most / box_tiles);
    const auto tasks = [&] { return ceil_div(tiling_.boxes, stack_) * job_.groups; };
    while (!design.packs_on_the_fly && !balanced(tasks(), threads) && (stack_ - 1) * box_tiles >= kFewestTiles)
      stack_ = even_piece(tiling_.boxes, stack_ - 1);
    const Index blocks = sharers * (balanced(tasks(), threads) ? 1 : threads / std::gcd<Index>(tasks(), threads));
    task_slots_ = round_up(ceil_div(slots, blocks), kTileColumns);
  }

  void plan_transforms(const WinogradDesign& design) {
    const int rank = design.sweep.rank();
    const Coord points = design.of(&TileShape::points), phases = design.sweep.phase_counts();
    weights_ = {Transform::weight,
                design.shapes,
                {dense_strides(rank, design.of(&TileShape::taps), V), part_taps_ * V},
                {dense_strides(rank, points, weight_point()), V}};
    const Index sum_tile = chunk_slots_ * slot_columns_ * V;
    sum_point_ = odd_lines<T>(input_.most_tiles * sum_tile);
    target_slot_ = odd_lines<T>(stack_ * target_.frame.volume() * V);
    const Coord cell = dense_strides(rank, target_.frame.cells, V);
    Coord step{};
    for (int a = 0; a < rank; ++a) step[a] = phases[a] * cell[a], tile_steps_[a] = design.shapes[a].outputs * step[a];
    outputs_ = {Transform::output,
                design.shapes,
                {dense_strides(rank, points, sum_point_), slot_columns_ * V},
                {step, target_slot_}};
    writes_in_place_ = !job_.target.planar && job_.outputs % V == 0 && phases_ == 1;
    if (writes_in_place_) {
      for (int a = 0; a < rank; ++a)
        step[a] = target_.frame.step[a] * job_.target.stride[a], array_steps_[a] = design.shapes[a].outputs * step[a];
      outputs_in_place_ = {Transform::output, design.shapes, {dense_strides(rank, points, sum_point_), V}, {step, V}};
      for (int a = 0; a < rank; ++a) writes_in_place_ &= design.sweep.axes[a].pitch == 1;
    }
    tile_outputs_ = design.of(&TileShape::outputs);
    phase_cells_.resize(phases_), tile_cells_.resize(design.count(&TileShape::outputs));
    list_offsets(rank, phases, cell, 0, phase_cells_.data());
    list_offsets(rank, design.of(&TileShape::outputs), step, 0, tile_cells_.data());
    a_depth_ = input_.channel_offsets(job_.inputs);
    for (Index tile = 0; tile < input_.most_tiles; ++tile)
      a_rows_.push_back(tile * input_.tile_stride), c_rows_.push_back(tile * sum_tile);
  }

  // The taps of one part as [item][tap], with zeros where it has none, and the phases side by side in the lanes.
  void arrange_taps(const T* taps, Span phases, Index part, Index items, T* grid) const {
    for (Index phase = phases.begin; phase < phases.end; ++phase)
      for (Index t = 0; t < part_taps_; ++t) {
        const Index position = tap_positions_[(phase * parts_ + part) * part_taps_ + t];
        for (Index item = 0; item < items; ++item) {
          const Vec<T> tap = position < 0 ? Vec<T>{} : load(taps + (item * job_.taps + position) * V);
          store_some(grid + (item * part_taps_ + t) * V + (phase - phases.begin) * job_.outputs, tap,
                     phase == phases.begin ? V : job_.outputs);
        }
      }
  }

  bool has_whole_tiles(const Stack& stack) const {
    for (Index box = 0; box < stack.size; ++box)
      for (int a = 0; a < target_.frame.rank; ++a)
        if (stack.steps[box][a] % tile_outputs_[a]) return false;
    return true;
  }

  Index image_of(const Stack& stack, Index tile) const {
    for (Index box = 0;; ++box) {
      Index tiles = 1;
      for (int a = 0; a < target_.frame.rank; ++a) tiles *= ceil_div(stack.steps[box][a], tile_outputs_[a]);
      if ((tile -= tiles) < 0) return stack.targets[box].image;
    }
  }

  void multiply_points(const typename WinogradInput<T>::Work& work, const T* weights, Index slots, Span inputs, T* sums,
                       bool accumulate, Prefetcher& prefetcher) const {
    for (Index point = 0; point < points_; ++point) {
      // Phases go together where they have the same parts to multiply.
      const Span* const live = &live_parts_[point * slot_columns_];
      const Index apart = std::count(live, live + slot_columns_, live[0]) == slot_columns_ ? 1 : slot_columns_;
      for (Index column = 0; column < apart; ++column) {
        const auto weights_of = [&](Index point, Index column) {
          const Index skipped = live_parts_[point * slot_columns_ + column].begin * job_.inputs;
          return weights + column * column_size() + point * weight_point() + skipped * V;
        };
        multiply<T>({.rows = work.tiles,
                     .depth = live[column].size() * inputs.size(),
                     .columns = slots * slot_columns_ / apart,
                     .a = work.points + point * input_.point_stride,
                     .a_rows = a_rows_.data(),
                     .a_depth = a_depth_.data() + live[column].begin * job_.inputs + inputs.begin,
                     .b = weights_of(point, column),
                     .b_depth = V,
                     .b_column = apart * column_size(),
                     .c = sums + point * sum_point_ + column * V,
                     .c_rows = c_rows_.data(),
                     .c_column = apart * V,
                     .accumulate = accumulate,
                     .b_next = column + 1 < apart    ? weights_of(point, column + 1)
                               : point + 1 < points_ ? weights_of(point + 1, 0)
                                                     : nullptr,
                     .prefetcher = &prefetcher});
      }
    }
  }

  void run_task(const ConvBuffers<T>& buffers, Span boxes, Index group, Span within) const {
    const auto& [source, w, packed, bias, target, post_ops, non_finite] = buffers;
    Scratch scratch;
    Stack stack(boxes.size(), scratch);
    stack.locate(tiling_, boxes);
    if (non_finite.has_all(stack, group)) return;
    auto work = input_.allocate(scratch);
    T* const sums = scratch.take<T>(points_ * sum_point_);
    T* const tile_out = scratch.take<T>(chunk_slots_ * target_slot_ + V);
    T* const between = scratch.take<T>(outputs_.scratch_size());
    T* const biases = bias ? scratch.take<T>(chunk_slots_ * V) : nullptr;
    Index* const cells = scratch.take<Index>(input_.most_tiles);
    T* const own_weights = scratch.take<T>(packed ? 0 : chunk_slots_ * slot_size());
    T* const packing = scratch.take<T>(packed ? 0 : packing_scratch());
    input_.run(source, stack, {group * inputs_, (group + 1) * inputs_}, work);
    const bool in_place = writes_in_place_ && has_whole_tiles(stack);
    input_.list_tiles(stack, in_place ? array_steps_ : tile_steps_, cells, [&](Index box) {
      const Place& place = stack.targets[box];
      return in_place ? job_.target.offset(place.image, place.origin) : box * target_.frame.volume() * V;
    });

    const Index base = group * target_.slots.per_unit();
    Prefetcher prefetcher(scratch);
    target_.list_lines(target, stack.target_places(), {base + within.begin, base + within.end}, prefetcher);
    Stack next(stack_, scratch);
    next.locate(tiling_, {boxes.end, std::min(boxes.end + stack_, tiling_.boxes)});
    input_.list_lines(source, next, {group * inputs_, (group + 1) * inputs_}, prefetcher);
    prefetcher.spread_over(points_ * count_tiles(work.tiles, parts_ * job_.inputs, within.size() * slot_columns_));
    for (Index first = within.begin; first < within.end; first += chunk_slots_) {
      const Span slots{base + first, base + std::min(first + chunk_slots_, within.end)};
      LongSum<T> total(ceil_div(job_.inputs, block_));
      for (Index block = 0; block * block_ < job_.inputs; ++block) {
        const Span inputs = piece(block, block_, job_.inputs);
        for (Index slot = slots.begin; !packed && slot < slots.end; ++slot)
          pack_slot(w, slot, inputs, own_weights + (slot - slots.begin) * slot_size(), packing);
        const T* const weights =
            packed ? packed + (block * target_.slots.count() + slots.begin) * slot_size() : own_weights;
        const bool accumulates = total.accumulates(block, sums, points_ * sum_point_);
        multiply_points(work, weights, slots.size(), inputs, sums, accumulates, prefetcher);
      }
      if (bias) gather_bias(bias, target_.slots, slots, biases);
      for (Index lane = job_.outputs; bias && lane < shared_ * job_.outputs; ++lane)
        biases[lane] = biases[lane - job_.outputs];
      for (Index tile = 0; tile < work.tiles; ++tile)
        for (Index column = 0; column < slot_columns_; ++column) {
          const Span phases = piece(column, shared_, phases_);
          T* const out = (in_place ? target + slots.begin * V : tile_out) + cells[tile];
          if (!(in_place ? outputs_in_place_ : outputs_)
                   .run(sums + c_rows_[tile] + column * V, out + phase_cells_[phases.begin], slots.size(), between,
                        biases))
            non_finite.mark(image_of(stack, tile), group);
          for (Index phase = phases.begin + 1; phase < phases.end; ++phase)
            for (const Index cell : tile_cells_)
              store(out + cell + phase_cells_[phase],
                    load(out + cell + phase_cells_[phases.begin] + (phase - phases.begin) * job_.outputs));
        }
      if (!in_place) target_.store(target, stack.target_places(), slots, tile_out, target_slot_);
      if (post_ops) target_.for_each_run(stack.target_places(), slots, post_ops);
    }
  }

  ConvJob job_;
  Tiling tiling_;
  Stage<T> target_;
  int threads_;
  Index inputs_, points_, parts_, part_taps_;
  Index block_;  // The inputs that are multiplied at a time.
  Index phases_;
  Index shared_, slot_columns_;  // Phases in one vector, and such vectors for each slot.
  std::vector<Index> tap_positions_;
  std::vector<Span> live_parts_;
  Index stack_, task_slots_, chunk_slots_, sum_point_, target_slot_;
  WinogradInput<T> input_;
  TransformChain<T> weights_, outputs_, outputs_in_place_;
  bool writes_in_place_;
  Coord tile_outputs_, tile_steps_{}, array_steps_{};
  std::vector<Index> a_rows_, a_depth_, c_rows_, phase_cells_, tile_cells_;
};

}  // namespace

template <class T>
std::unique_ptr<ConvMethod<T>> plan_winograd(const ConvJob& job, const WinogradDesign& design, int threads) {
  return std::make_unique<Winograd<T>>(job, design, threads);
}

template std::unique_ptr<ConvMethod<float>> plan_winograd(const ConvJob&, const WinogradDesign&, int);
template std::unique_ptr<ConvMethod<double>> plan_winograd(const ConvJob&, const WinogradDesign&, int);

}  // namespace stridewise

// The weight gradient by Winograd: transformed x times transformed dy, summed over tiles at each point.
#include "conv/winograd.h"
#include "runtime/threads.h"
#include "tiles/product.h"

namespace stridewise {
namespace {

template <class T>
class WinogradWeightGrad final : public WeightGradMethod<T> {
  static constexpr Index V = kLanes<T>;
  static constexpr Index kItems = TransformChain<T>::kMaxItems;

 public:
  WinogradWeightGrad(const ConvJob& job, const WinogradDesign& design, int threads)
      : job_(job),
        tiling_(design.tiling(job.batch)),
        dy_{job.target, {}, job.target_slots(Lanes::channels, V)},
        threads_(threads_for(design.cycles, threads)),
        x_slots_(ceil_div(job.inputs, V)),
        points_(design.count(&TileShape::points)),
        parts_(design.parts()),
        part_taps_(design.count(&TileShape::taps)),
        tap_positions_(design.tap_positions()),
        live_parts_(design.live_parts(1)) {
    split_work(design);
    dy_.frame = tiling_.target;
    input_ = {job, design, tiling_, stack_, inputs_};
    plan_transforms(design);
    this->name = design.name();
    this->may_spread_nan = true;
  }

  void run(const T* x, const T* dy, T* partials) const override {
    blocks().run(ceil_div(tiling_.boxes, stack_), this->chunks, threads_,
                 [&](Index chunk, Span stacks, Span group, auto... slots) {
                   run_task(x, dy, partials + chunk * job_.weights(), stacks, group.begin, slots...);
                 });
  }

 private:
  GradientBlocks blocks() const { return {{job_.groups, 1}, {x_slots_, inputs_}, {dy_.slots.per_unit(), columns_}}; }

  void split_work(const WinogradDesign& design) {
    using namespace tuning::weight_grad;
    const Index outputs = design.count(&TileShape::outputs);
    const double tiles = double(tiling_.boxes) * double(tiling_.box_steps() / outputs);
    // Smaller blocks make up for a lack of chunks.
    for (const Index channels : {kWinogradChannels, kWinogradChannels / 2}) {
      inputs_ = even_piece(x_slots_, std::max<Index>(1, channels * 4 / kVectorBytes / parts_));
      columns_ = std::min(dy_.slots.per_unit(),
                          round_up(even_piece(dy_.slots.per_unit(), channels * 4 / kVectorBytes), kTileColumns));
      const Index count = blocks().count();
      this->chunks = count_chunks(tiles, std::max(kWinogradTiles, tiles * count * kTaskCycles / design.cycles), count);
      if (this->chunks * count >= kFewTasks) break;
    }
    const Index tile_bytes = points_ * (parts_ * inputs_ + columns_) * kVectorBytes;
    const Index most = std::clamp<Index>(tuning::staging::roomy_box_bytes() / tile_bytes, kFewestTiles, kMostTiles);
    tiling_.shrink(job_.source.planar ? tuning::winograd::kPlanarRowSteps : tuning::winograd::kRowSteps,
                   [&](const Tiling& t) {
                     return t.box_steps() / outputs <= most &&
                            (t.boxes % this->chunks == 0 || t.boxes >= kWinogradChunkBoxes * this->chunks);
                   });
    stack_ = even_piece(tiling_.boxes, std::min(most / (tiling_.box_steps() / outputs), tiling_.boxes / this->chunks));
    this->chunks = std::min(this->chunks, ceil_div(tiling_.boxes, stack_));
  }

  void plan_transforms(const WinogradDesign& design) {
    const int rank = design.sweep.rank();
    const Coord points = design.of(&TileShape::points), cell = dense_strides(rank, dy_.frame.cells, V);
    for (int a = 0; a < rank; ++a) tile_steps_[a] = design.shapes[a].outputs * cell[a];
    dy_slot_ = odd_lines<T>(stack_ * dy_.frame.volume() * V);
    dy_column_ = odd_lines<T>(input_.most_tiles * V), dy_point_ = odd_lines<T>(columns_ * dy_column_);
    outputs_ = {Transform::output_adjoint,
                design.shapes,
                {cell, dy_slot_},
                {dense_strides(rank, points, dy_point_), dy_column_}};
    const Index rows = parts_ * std::min(inputs_ * V, job_.inputs);
    sum_column_ = odd_lines<T>(rows * V), sum_point_ = odd_lines<T>(columns_ * sum_column_);
    weights_ = {Transform::weight_adjoint,
                design.shapes,
                {dense_strides(rank, points, sum_point_), V},
                {dense_strides(rank, design.of(&TileShape::taps), V), part_taps_ * V}};
    for (Index tile = 0; tile < input_.most_tiles; ++tile) a_depth_.push_back(tile * input_.tile_stride);
    for (Index row = 0; row < rows; ++row) c_rows_.push_back(row * V);
  }

  void run_task(const T* x, const T* dy, T* dw, Span stacks, Index group, Span inputs, Span columns) const {
    const Span channels{inputs.begin * V, std::min(inputs.end * V, job_.inputs)};
    const Index first_slot = group * dy_.slots.per_unit() + columns.begin, batch = even_piece(columns.size(), kItems);
    const std::vector<Index> a_rows = input_.channel_offsets(channels.size());
    Scratch scratch;
    Stack stack(stack_, scratch);
    auto work = input_.allocate(scratch);
    T* const staged = scratch.take<T>(batch * dy_slot_);
    T* const between = scratch.take<T>(std::max(outputs_.scratch_size(), weights_.scratch_size()));
    T* const gradients = scratch.take<T>(points_ * dy_point_);
    T* const sums = scratch.take<T>(points_ * sum_point_);
    Index* const cells = scratch.take<Index>(input_.most_tiles);
    LongSum<T> total(stacks.size());
    for (Index s = stacks.begin; s < stacks.end; ++s) {
      const bool accumulates = total.accumulates(s - stacks.begin, sums, points_ * sum_point_);
      stack.locate(tiling_, piece(s, stack_, tiling_.boxes));
      input_.run(x, stack, {group * x_slots_ + inputs.begin, group * x_slots_ + inputs.end}, work);
      input_.list_tiles(stack, tile_steps_, cells, [&](Index box) { return box * dy_.frame.volume() * V; });
      for (Index first = 0; first < columns.size(); first += batch) {
        const Index items = std::min(batch, columns.size() - first);
        dy_.load(dy, stack.target_places(), {first_slot + first, first_slot + first + items}, staged, dy_slot_, 0);
        for (Index tile = 0; tile < work.tiles; ++tile)
          outputs_.run(staged + cells[tile], gradients + tile * V + first * dy_column_, items, between);
      }
      for (Index point = 0; point < points_; ++point) {
        const Span live = live_parts_[point];
        // The other parts' sums reach only taps that do not exist, but they must be finite.
        if (s == stacks.begin && live.size() < parts_) std::fill_n(sums + point * sum_point_, sum_point_, T(0));
        multiply<T>({.rows = live.size() * channels.size(),
                     .depth = work.tiles,
                     .columns = columns.size(),
                     .a = work.points + point * input_.point_stride,
                     .a_rows = a_rows.data() + live.begin * channels.size(),
                     .a_depth = a_depth_.data(),
                     .b = gradients + point * dy_point_,
                     .b_depth = V,
                     .b_column = dy_column_,
                     .c = sums + point * sum_point_,
                     .c_rows = c_rows_.data() + live.begin * channels.size(),
                     .c_column = sum_column_,
                     .accumulate = accumulates,
                     .c_is_far = true,
                     .b_next = gradients + (point + 1) * dy_point_});
      }
    }
    T* const grid = scratch.take<T>(kItems * part_taps_ * V);
    T* const taps = scratch.take<T>(kItems * job_.taps * V);
    for (Index column = 0; column < columns.size(); ++column)
      for (Index first = 0; first < channels.size(); first += kItems) {
        const Index items = std::min(kItems, channels.size() - first);
        for (Index part = 0; part < parts_; ++part) {
          weights_.run(sums + column * sum_column_ + (part * channels.size() + first) * V, grid, items, between);
          for (Index t = 0; t < part_taps_; ++t)
            for (Index item = 0, position = tap_positions_[part * part_taps_ + t]; item < items && position >= 0;
                 ++item)
              store(taps + (item * job_.taps + position) * V, load(grid + (item * part_taps_ + t) * V));
        }
        job_.scatter_weights(taps, dy_.slots, first_slot + column,
                             {channels.begin + first, channels.begin + first + items}, dw);
      }
  }

  ConvJob job_;
  Tiling tiling_;
  Stage<T> dy_;
  int threads_;
  Index x_slots_, points_, parts_, part_taps_;
  std::vector<Index> tap_positions_;
  std::vector<Span> live_parts_;
  Index stack_, inputs_, columns_;  // What one task takes at a time, the last two in slots.
  Index dy_slot_, dy_column_, dy_point_, sum_column_, sum_point_;
  WinogradInput<T> input_;
  TransformChain<T> outputs_, weights_;
  Coord tile_steps_{};
  std::vector<Index> a_depth_, c_rows_;
};

}  // namespace

template <class T>
std::unique_ptr<WeightGradMethod<T>> plan_winograd_weight_grad(const ConvJob& job, const WinogradDesign& design,
                                                               int threads) {
  return std::make_unique<WinogradWeightGrad<T>>(job, design, threads);
}

template std::unique_ptr<WeightGradMethod<float>> plan_winograd_weight_grad(const ConvJob&, const WinogradDesign&, int);
template std::unique_ptr<WeightGradMethod<double>> plan_winograd_weight_grad(const ConvJob&, const WinogradDesign&,
                                                                             int);

}  // namespace stridewise

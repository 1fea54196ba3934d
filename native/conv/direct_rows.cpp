// Direct summation with vectors along the row, for channels-first arrays with few weights in a group.
#include "conv/taps.h"
#include "runtime/threads.h"
#include "tiles/rows.h"

namespace stridewise {
namespace {

// A row keeps its dilation, or its steps would not be neighbours.
Sweep sweep_of_rows(const ConvJob& job) {
  Sweep sweep = job.sweep().without_wide_dilation();
  sweep.axes.back().interleave = 1;
  return sweep;
}

// Taps slide down the rows, since along one they would have to move between lanes.
int sliding_axis(const ConvJob& job, const Sweep& sweep) {
  const int axis = sweep.rank() - 2;
  return axis >= 0 && sweep.axes[axis].kernel > 1 && can_slide(job, sweep.axes[axis]) ? axis : -1;
}

template <class T>
class DirectRows final : public ConvMethod<T> {
  static constexpr Index V = kLanes<T>;

 public:
  DirectRows(const ConvJob& job, int threads)
      : job_(job),
        sweep_(sweep_of_rows(job)),
        last_(sweep_.rank() - 1),
        sliding_(sliding_axis(job, sweep_)),
        threads_(threads_for(direct_rows_cycles(job, V), threads)),
        tiling_(cut()),
        from_(job_.source, tiling_.source, sweep_.axes[last_].box_stride()),
        to_(job_.target, tiling_.target, std::ssize(sweep_.axes[last_].phases)),
        taps_(job, sweep_, job.target_slots(Lanes::boxes, V), sliding_,
              {[&](Index input) { return input * from_.size; },
               [&](int axis, Index cell) { return from_.offset(axis, cell); },
               [&](int axis, Index phase) { return to_.offset(axis, phase); }}),
        // The last vector of a row overlaps the one before it, so nothing may be added to it afterwards.
        in_place_(volume(last_ + 1, sweep_.of(&SweepAxis::pitch)) == 1 && taps_.writes_once()) {
    groups_ = even_piece(job.groups, tiling_.boxes * job.groups / (tuning::threads::kSomeTasks * threads_));
    chunk_ = std::min(job.outputs, round_up(ceil_div(tuning::direct_rows::target_bytes(), to_.size * Index(sizeof(T))),
                                            kTileColumns));
    this->name = "direct-rows";
    this->packing = this->name + taps_.packing;
    this->packed_size = job.groups * job.outputs * taps_.depth * V;
  }

  void pack(const T* w, T* packed) const override { taps_.pack_all(job_, w, packed, threads_); }

  void run(const ConvBuffers<T>& buffers) const override {
    const Index blocks = ceil_div(job_.groups, groups_), per_image = tiling_.boxes / job_.batch;
    parallel_for(tiling_.boxes * blocks, threads_, [&](Index task) {
      // Consecutive tasks follow the order of memory.
      const Index box = task / per_image / blocks * per_image + task % per_image;
      run_task(buffers, box, piece(task / per_image % blocks, groups_, job_.groups));
    });
  }

 private:
  Tiling cut() const {
    using namespace tuning::direct_rows;
    Coord granule, reach;
    for (int a = 0; a <= last_; ++a)
      granule[a] = a == last_                 ? V
                   : a != sliding_            ? 1
                   : sweep_.axes[a].steps % 7 ? 8
                                              : 7,
      reach[a] = sweep_.axes[a].box_reach();
    Tiling tiling(sweep_, job_.batch, granule, reach);
    const Index budget = source_bytes() / Index(sizeof(T));
    tiling.shrink(kRowVectors * V, [&](const Tiling& t) {
      const Index cells = t.source.volume() * job_.inputs, vectors = t.box_steps() / V;
      const bool has_halo = t.source.volume() > 2 * t.box_steps() * volume(last_ + 1, sweep_.of(&SweepAxis::stride));
      const bool fits = cells <= (has_halo || vectors < kRowVectors ? kMostBudgets : 1) * budget &&
                        t.target.volume() <= kMostBudgets * budget;
      return fits && (balanced(t.boxes * job_.groups, threads_) || vectors < kTaskVectors);
    });
    return tiling;
  }

  void run_task(const ConvBuffers<T>& buffers, Index box, Span groups) const {
    const auto& [source, w, packed, bias, target, post_ops, non_finite] = buffers;
    Place source_place, target_place;
    Coord taken;
    tiling_.locate(box, source_place, target_place, taken);
    if (volume(last_ + 1, taken) == 0) return;
    const bool in_place = in_place_ && taken[last_] >= V;
    const Index chunk = in_place ? job_.outputs : chunk_;
    Scratch scratch;
    const auto reads = from_.clip(source_place, scratch), writes = to_.clip(target_place, scratch);
    T* const tile_in = scratch.take<T>(job_.inputs * from_.size);
    T* const tile_out = scratch.take<T>(in_place ? 0 : chunk * to_.size);
    T* const biases = scratch.take<T>(chunk * V);
    std::fill_n(tile_in, job_.inputs * from_.size, T(0));
    Steps::Lines lines;
    const Steps steps = list_steps(taken, in_place ? &target_place : nullptr, lines, scratch);
    const Stage<T> stage{job_.target, tiling_.target, job_.target_slots(Lanes::boxes, V)};
    const Index plane = job_.target.channel_stride;
    // What follows a box in memory is the same box of the next group or, with only one, the rows below it.
    const auto upcoming = [&](const T* array, const Layout& layout, const auto& inside, Index channel,
                              Index per_group) {
      const Index below = inside.rows ? inside.in_array[groups.size() > 1 ? 0 : inside.rows - 1] : 0;
      return array +
             std::min(below + (channel + (groups.size() > 1) * per_group) * layout.channel_stride, layout.elements);
    };
    for (Index group = groups.begin; group < groups.end; ++group) {
      for (Index i = 0; i < job_.inputs; ++i)
        from_.read(source + (group * job_.inputs + i) * job_.source.channel_stride, reads, tile_in + i * from_.size);
      for (Index first = group * job_.outputs, end = first + job_.outputs; first < end; first += chunk) {
        const Span outputs{first, std::min(first + chunk, end)};
        for (Index o = 0; bias && o < outputs.size(); ++o) store(biases + o * V, splat(bias[first + o]));
        Upcoming next[2];
        SW_EACH(o, 2)
          next[o] = {upcoming(source, job_.source, reads, group * job_.inputs, job_.inputs),
                     upcoming(target, job_.target, writes, first + o, job_.outputs)};
        taps_.sum({.columns = outputs.size(),
                   .a = tile_in,
                   .b = packed + first * taps_.depth * V,
                   .c = in_place ? target + first * plane : tile_out,
                   .c_column = in_place ? plane : to_.size,
                   .bias = bias ? biases : nullptr},
                  steps, next);
        for (Index o = 0; !in_place && o < outputs.size(); ++o)
          to_.write(target + (first + o) * plane, writes, tile_out + o * to_.size);
        if (post_ops) stage.for_each_run({&target_place, 1}, outputs, post_ops);
      }
    }
  }

  // A step for each vector of a box. With a `place`, the targets are in the array and not in a tile.
  Steps list_steps(Coord taken, const Place* place, Steps::Lines& lines, Scratch& scratch) const {
    Coord from, to;
    for (int a = 0; a < last_; ++a) {
      from[a] = from_.offset(a, sweep_.axes[a].box_stride());
      to[a] = place ? tiling_.target.step[a] * job_.target.stride[a] : to_.offset(a, std::ssize(sweep_.axes[a].phases));
    }
    const Index vectors = ceil_div(taken[last_], V), overlap = place ? vectors * V - taken[last_] : 0;
    taken[last_] = vectors, from[last_] = to[last_] = V;
    Steps steps{nullptr, nullptr, 0, {&lines, 1}, 0, 0};
    if (sliding_ >= 0) {
      lines.length = std::exchange(taken[sliding_], 1);
      steps.source_step = from_.offset(sliding_, 1), steps.target_step = to[sliding_];
    }
    lines.count = steps.count = volume(last_ + 1, taken);
    steps.sources = scratch.take<Index>(steps.count), steps.targets = scratch.take<Index>(steps.count);
    list_offsets(last_ + 1, taken, from, 0, steps.sources);
    list_offsets(last_ + 1, taken, to, place ? job_.target.offset(place->image, place->origin) : 0, steps.targets);
    for (Index i = vectors - 1; i < steps.count; i += vectors) steps.sources[i] -= overlap, steps.targets[i] -= overlap;
    return steps;
  }

  ConvJob job_;
  Sweep sweep_;
  int last_, sliding_, threads_;
  Tiling tiling_;
  RowTile<T> from_, to_;
  TapTable<T> taps_;
  bool in_place_;
  Index groups_, chunk_;  // The groups of one task, and the outputs that it computes before it stores.
};

}  // namespace

bool suits_direct_rows(const ConvJob& job) {
  using namespace tuning::direct_rows;
  return job.source.planar && job.target.planar && job.axes.back().stride <= kMostStride &&
         job.axes.back().dilation * (job.axes.back().kernel - 1) <= kMostReach;
}

double direct_rows_cycles(const ConvJob& job, Index width) {
  using namespace tuning::direct_rows;
  const Sweep sweep = sweep_of_rows(job);
  const SweepAxis& row = sweep.axes.back();
  double source_rows = job.batch, target_rows = job.batch, window_rows = job.batch;
  for (int a = 0; a < sweep.rank() - 1; ++a) {
    const SweepAxis& axis = sweep.axes[a];
    source_rows *= axis.steps * axis.box_stride() + axis.box_reach(), target_rows *= axis.target;
    window_rows *= axis.steps;
  }
  const double vectors = ceil_div(row.steps, width), weights = double(job.inputs) * job.outputs * job.taps;
  const auto moving = [&](Index phases, Index stride, Index steps) {
    const bool by_vectors = stride == 1 || (stride == 2 && steps >= width);
    return phases * (kRowCycles + (by_vectors ? ceil_div(steps, width) : steps) *
                                      (by_vectors && stride > 1 ? kSplitCycles : kCopyCycles));
  };
  const double efficiency = sliding_axis(job, sweep) >= 0 ? kSlidingEfficiency
                            : job.outputs == 1            ? kOneOutputEfficiency
                                                          : kEfficiency;
  const double slowdown = 1 + crowding(job.inputs, weights * kVectorBytes);
  const double reading = moving(row.box_stride(), row.stride, row.steps + row.box_reach() / row.box_stride());
  const double writing = row.pitch == 1 && row.steps >= width ? vectors : moving(row.pitch, row.pitch, row.steps);
  return job.groups * (window_rows * vectors * weights / tuning::kMultiplyAddsPerCycle / efficiency * slowdown +
                       source_rows * job.inputs * reading + target_rows * job.outputs * writing +
                       kImageCycles * job.batch + kWeightCycles * weights);
}

template <class T>
std::unique_ptr<ConvMethod<T>> plan_direct_rows(const ConvJob& job, int threads) {
  return std::make_unique<DirectRows<T>>(job, threads);
}

template std::unique_ptr<ConvMethod<float>> plan_direct_rows(const ConvJob&, int);
template std::unique_ptr<ConvMethod<double>> plan_direct_rows(const ConvJob&, int);

}  // namespace stridewise

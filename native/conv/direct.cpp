// Convolution by direct summation, forward or transposed, with any arrangement of lanes.
#include <numeric>

#include "conv/method.h"
#include "runtime/threads.h"
#include "tiles/product.h"

namespace stridewise {
namespace {

// How to find a channel of a cell: in a tile or, where staging would change nothing, in the array itself.
struct Addressing {
  bool in_place;
  Coord cell;
  Index slot, box;

  template <class T>
  static Addressing of(const Stage<T>& stage, Index stacked, bool in_place) {
    constexpr Index V = kLanes<T>;
    const Frame& frame = stage.frame;
    if (!in_place)
      return {false, dense_strides(frame.rank, frame.cells, V), odd_lines<T>(stacked * frame.volume() * V),
              frame.volume() * V};
    Addressing view{true, {}, V, 0};
    for (int a = 0; a < frame.rank; ++a) view.cell[a] = frame.step[a] * stage.layout.stride[a];
    return view;
  }

  Index start(const Layout& layout, const Place& place, Index stacked) const {
    return in_place ? layout.offset(place.image, place.origin) : stacked * box;
  }
};

bool fills_whole_vectors(const Layout& layout, const Slots& slots) {
  return !layout.planar && slots.lane_step() == 1 &&
         (slots.lanes == Lanes::channels ? slots.channels : slots.groups) % slots.width == 0;
}

// Whether the kernel that keeps a row's inputs in registers applies, and is the faster one.
bool slides(const ConvJob& job, const Sweep& sweep, Lanes lanes) {
  const SweepAxis& row = sweep.axes.back();
  return lanes != Lanes::channels && job.outputs <= 2 && row.box_stride() <= 2 && row.steps_in_class() >= 4 &&
         row.has_adjacent_taps();
}

template <class T>
class Direct final : public ConvMethod<T> {
  static constexpr Index V = kLanes<T>;

 public:
  Direct(const ConvJob& job, Lanes lanes, int threads)
      : job_(job),
        lanes_(lanes),
        sweep_(job.plain_sweep()),
        tiling_(sweep_, job.batch),
        source_{job.source, {}, job.source_slots(lanes, V)},
        target_{job.target, {}, job.target_slots(lanes, V)},
        threads_(threads_for(direct_cycles(job, lanes, V), threads)),
        sliding_(slides(job, sweep_, lanes)) {
    const auto whole_steps = [](const SweepAxis& a) { return a.target % a.pitch == 0; };
    const bool read_in_place =
        !sliding_ && !sweep_.reads_padding() &&
        (lanes == Lanes::channels ? !job.source.planar : fills_whole_vectors(job.source, source_.slots));
    const bool write_in_place = fills_whole_vectors(job.target, target_.slots) &&
                                std::all_of(sweep_.axes.begin(), sweep_.axes.end(), whole_steps);
    split_work();
    source_.frame = tiling_.source, target_.frame = tiling_.target;
    const Index stacked = lanes == Lanes::boxes ? 1 : stack_;
    from_ = Addressing::of(source_, stacked, read_in_place), to_ = Addressing::of(target_, stacked, write_in_place);
    list_phases();
    this->name = std::string("direct-") + name_of(lanes);
    this->packing = this->name + (job.transposed ? " transposed" + describe_order(tap_positions_) : "");
    this->packed_size = target_.slots.units() * target_.slots.per_unit() * depth_ * V;
  }

  // [slot][phase][input][tap of the phase]
  void pack(const T* w, T* packed) const override {
    const Index slots = target_.slots.units() * target_.slots.per_unit();
    // Transposed weights are read across their rows, so a task takes a block of both slots and inputs.
    const Index inputs = even_piece(job_.inputs, job_.transposed ? ceil_div(64, job_.taps) : job_.inputs);
    const Index batch = even_piece(slots, 2048 / (inputs * job_.taps)), across = ceil_div(slots, batch);
    parallel_for(across * ceil_div(job_.inputs, inputs), threads_for(3.0 * slots * depth_, threads_), [&](Index task) {
      const Span from = piece(task / across, inputs, job_.inputs), to = piece(task % across, batch, slots);
      const bool reorders = job_.transposed && (job_.taps > 1 || depth_ == 0);
      Scratch scratch;
      T* const taps = scratch.take<T>(reorders ? inputs * job_.taps * V : 0);
      for (Index slot = to.begin; slot < to.end; ++slot) {
        T* const column = packed + slot * depth_ * V;
        job_.gather_weights(w, target_.slots, slot, from, reorders ? taps : column + from.begin * job_.taps * V);
        if (reorders) reorder_taps(taps, from, column);
      }
    });
  }

  bool run(const T* source, const T* packed, const T* bias, T* target, const Finish& finish) const override {
    const Index stacks = ceil_div(tiling_.boxes, stack_), unit_blocks = ceil_div(source_.slots.units(), units_);
    const Index columns = target_.slots.per_unit();
    parallel_for(stacks * unit_blocks * ceil_div(columns, task_columns_), threads_, [&](Index task) {
      // Consecutive tasks follow the order of memory.
      const Index within = task % (stacks * unit_blocks);
      const Index stack = job_.source.planar ? within % stacks : within / unit_blocks;
      const Index block = job_.source.planar ? within / stacks : within % unit_blocks;
      run_task(source, packed, bias, target, finish, piece(stack, stack_, tiling_.boxes),
               piece(block, units_, source_.slots.units()),
               piece(task / (stacks * unit_blocks), task_columns_, columns));
    });
    return true;
  }

 private:
  // A run of k that one call sums: all of a phase, or when sliding, its stretches of one length.
  struct Part {
    Index first, count, slide_taps;
  };

  // The target cells of a step that share one set of taps.
  struct Phase {
    Index target, first, taps;
    std::vector<Part> parts;
  };

  void reorder_taps(const T* taps, Span inputs, T* column) const {
    const Index* position = tap_positions_.data();
    for (const Phase& phase : phases_)
      for (Index t = 0; t < phase.taps; ++t, ++position)
        for (Index i = 0; i < inputs.size(); ++i)
          store(column + (phase.first + (inputs.begin + i) * phase.taps + t) * V,
                load(taps + (i * job_.taps + *position) * V));
  }

  void split_work() {
    const Index inputs = source_.slots.per_unit(), columns = target_.slots.per_unit(), units = source_.slots.units();
    const bool planar = job_.source.planar && job_.target.planar;
    units_ = job_.units_per_task(lanes_, V);
    const bool whole_units = units_ > 1 || lanes_ == Lanes::groups;
    chunk_columns_ = whole_units ? columns : round_up(even_piece(columns, 512 / kVectorBytes), kTileColumns);
    const Index unit_blocks = ceil_div(units, units_);
    const bool light = job_.inputs * columns <= 2 && planar;
    Coord reach{};
    for (int a = 0; a < sweep_.rank(); ++a) reach[a] = sweep_.axes[a].box_reach();
    const Index budget =
        std::max((light ? caches().l1 * 2 : caches().l2 / 2) / kVectorBytes,
                 4 * std::min(volume(sweep_.rank(), reach), job_.taps * 4) * inputs * (lanes_ != Lanes::channels));
    const auto footprint = [&](const Tiling& t) {
      return units_ * (t.source.volume() * inputs + t.target.volume() * std::min(chunk_columns_, columns));
    };
    // Below this many rows, fetching the weights takes longer than using them.
    const Index fewest = job_.inputs * job_.taps * columns * kVectorBytes > caches().l2 / 4 ? 96 : 24;
    const Index lanes = lanes_ == Lanes::boxes ? V : 1;
    tiling_.shrink(planar || sliding_ ? 48 : 4, [&](const Tiling& t) {
      const bool fits = footprint(t) <= budget || (t.box_steps() <= fewest && footprint(t) <= 16 * budget);
      const bool lanes_full = t.boxes % lanes == 0 || t.boxes >= 8 * lanes || t.box_steps() <= 8;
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
        splits ? round_up(ceil_div(columns, threads_ / std::gcd<Index>(tasks, threads_)), kTileColumns) : columns;
  }

  void list_phases() {
    const int rank = sweep_.rank();
    const Coord kernel_strides = dense_strides(rank, sweep_.of(&SweepAxis::kernel), 1);
    for (int a = 0; a < rank; ++a) {
      source_steps_[a] = sweep_.axes[a].box_stride() * from_.cell[a];
      target_steps_[a] = std::ssize(sweep_.axes[a].phases) * to_.cell[a];
    }
    for_each_point(rank, sweep_.phase_counts(), [&](const Coord& at) {
      Coord counts{};
      for (int a = 0; a < rank; ++a) counts[a] = std::ssize(sweep_.axes[a].phases[at[a]]);
      std::vector<Index> cells;
      for_each_point(rank, counts, [&](const Coord& which) {
        Index cell = 0, position = 0;
        for (int a = 0; a < rank; ++a) {
          const Tap& tap = sweep_.axes[a].phases[at[a]][which[a]];
          cell += sweep_.axes[a].box_offset(tap) * from_.cell[a], position += tap.index * kernel_strides[a];
        }
        cells.push_back(cell), tap_positions_.push_back(position);
      });
      Phase phase{dot(rank, at, to_.cell), depth_, std::ssize(cells), {}};
      depth_ += phase.taps * job_.inputs;
      // A long row of taps slides in stretches of one length, and then a shorter one.
      const Index row = sliding_ && phase.taps ? counts[rank - 1] : 1, stretch = even_piece(row, kMaxSlideTaps);
      add_part(phase, cells, row, {0, row - row % stretch}, stretch);
      if (row % stretch) add_part(phase, cells, row, {row - row % stretch, row}, row % stretch);
      phases_.push_back(std::move(phase));
    });
  }

  void add_part(Phase& phase, const std::vector<Index>& cells, Index row, Span along, Index stretch) {
    const Index first = std::ssize(a_depth_);
    for (Index i = 0; i < job_.inputs; ++i) {
      const Index channel = lanes_ == Lanes::channels ? i / V * from_.slot + i % V : i * from_.slot;
      for (Index start = 0; start < phase.taps; start += row)
        for (Index t = start + along.begin; t < start + along.end; t += stretch) {
          a_depth_.push_back(channel + cells[t]);
          if (sliding_) b_runs_.push_back((i * phase.taps + t) * V);
        }
    }
    phase.parts.push_back({first, std::ssize(a_depth_) - first, stretch});
  }

  void run_task(const T* source, const T* packed, const T* bias, T* target, const Finish& finish, Span boxes,
                Span units, Span columns) const {
    Scratch scratch;
    Stack stack(boxes.size(), scratch);
    stack.locate(tiling_, boxes);
    const Index inputs = source_.slots.per_unit(), outputs = target_.slots.per_unit();
    const Index chunk = std::min(chunk_columns_, columns.size());
    T* const tile_in = scratch.take<T>(from_.in_place ? 0 : units.size() * inputs * from_.slot);
    T* const tile_out = scratch.take<T>(to_.in_place ? 0 : units.size() * chunk * to_.slot + V);
    T* const biases = scratch.take<T>(units.size() * chunk * V);
    if (!from_.in_place)
      source_.load(source, stack.source_places(), {units.begin * inputs, units.end * inputs}, tile_in, from_.slot, 0);
    const Rows rows = list_rows(stack, scratch);
    const bool gated = finish.gate && !sliding_ && (to_.in_place || !finish.gate->addend);
    const GateVectors<T> gate(finish.gate.value_or(Gate{}));
    const T* const addend = gated ? static_cast<const T*>(finish.gate->addend) : nullptr;
    for (Index first = columns.begin; first < columns.end; first += chunk) {
      const Index count = std::min(chunk, columns.end - first);
      const Span slots{units.begin * outputs + first, (units.end - 1) * outputs + first + count};
      if (bias) gather_bias(bias, target_.slots, slots, biases);
      for (Index u = 0; u < units.size(); ++u) {
        const Index slot = slots.begin + u * outputs;
        Product<T> p{.rows = 0,
                     .depth = 0,
                     .columns = count,
                     .a = from_.in_place ? source + source_.slots.at((units.begin + u) * inputs).channel
                                         : tile_in + u * inputs * from_.slot,
                     .a_rows = rows.sources,
                     .a_depth = nullptr,
                     .b = packed + slot * depth_ * V,
                     .b_depth = V,
                     .b_column = depth_ * V,
                     .c = to_.in_place ? target + target_.slots.at(slot).channel : tile_out + u * count * to_.slot,
                     .c_rows = rows.targets,
                     .c_column = to_.slot,
                     .bias = bias ? biases + u * count * V : nullptr,
                     .c_is_far = to_.in_place,
                     .gate = gated ? &gate : nullptr,
                     .addend = addend ? addend + target_.slots.at(slot).channel : nullptr};
        for (const Phase& phase : phases_) run_phase(p, phase, rows);
      }
      if (!to_.in_place) target_.store(target, stack.target_places(), slots, tile_out, to_.slot);
      if (finish && !gated) target_.for_each_run(stack.target_places(), slots, finish);
    }
  }

  // The offsets of every step of a stack or, when sliding, of every line of steps.
  struct Rows {
    Index *sources, *targets;
    Index count, boxes;
    const Coord* steps;
  };

  Rows list_rows(const Stack& stack, Scratch& scratch) const {
    const int rank = sweep_.rank() - sliding_;
    const Index boxes = lanes_ == Lanes::boxes ? 1 : stack.size, most = boxes * volume(rank, tiling_.steps);
    Rows rows{scratch.take<Index>(most), scratch.take<Index>(most), 0, boxes,
              lanes_ == Lanes::boxes ? &tiling_.steps : stack.steps};
    for (Index b = 0; b < boxes; ++b) {
      list_offsets(rank, rows.steps[b], source_steps_, from_.start(job_.source, stack.sources[b], b),
                   rows.sources + rows.count);
      rows.count += list_offsets(rank, rows.steps[b], target_steps_, to_.start(job_.target, stack.targets[b], b),
                                 rows.targets + rows.count);
    }
    return rows;
  }

  void run_phase(Product<T> p, const Phase& phase, const Rows& rows) const {
    const int last = sweep_.rank() - 1;
    p.b += phase.first * V, p.c += phase.target;
    if (p.addend) p.addend += phase.target;
    for (const Part& part : phase.parts) {
      p.a_depth = a_depth_.data() + part.first, p.depth = part.count, p.rows = rows.count;
      if (!sliding_) return lanes_ == Lanes::channels ? multiply(p) : multiply_lanes(p);
      for (Index j = 0; j < p.columns; ++j) {
        Product<T> column = p;
        column.b += j * p.b_column, column.c += j * p.c_column, column.bias = p.bias ? p.bias + j * V : nullptr;
        for (Index b = 0; b < rows.boxes; ++b, column.a_rows += column.rows, column.c_rows += column.rows) {
          column.rows = volume(last, rows.steps[b]);
          slide(column, {part.slide_taps, sweep_.axes[last].box_stride(), rows.steps[b][last], target_steps_[last],
                         b_runs_.data() + part.first});
        }
      }
      p.accumulate = true;
    }
  }

  ConvJob job_;
  Lanes lanes_;
  Sweep sweep_;
  Tiling tiling_;
  Stage<T> source_, target_;
  int threads_;
  bool sliding_;
  Index stack_, units_, task_columns_;  // What one task takes.
  Index chunk_columns_;                 // What it computes before it stores.
  Addressing from_, to_;
  Coord source_steps_{}, target_steps_{};
  std::vector<Phase> phases_;
  std::vector<Index> a_depth_, b_runs_, tap_positions_;
  Index depth_ = 0;  // Packed vectors for one slot.
};

}  // namespace

double direct_cycles(const ConvJob& job, Lanes lanes, Index width) {
  const Slots from = job.source_slots(lanes, width), to = job.target_slots(lanes, width);
  double sources = job.batch, targets = job.batch, windows = job.batch;
  for (const Axis& axis : job.axes) {
    windows *= axis.out;
    const double touched = std::min<double>(axis.size, double(axis.out) * (axis.kernel > 1 ? axis.stride : 1));
    sources *= job.transposed ? axis.out : touched, targets *= job.transposed ? axis.size : axis.out;
  }
  const double weights = double(to.units()) * to.per_unit() * job.inputs * job.taps;
  double cycles = windows * weights / 2 / product_efficiency(lanes == Lanes::channels ? to.per_unit() : 2) +
                  sources * from.units() * from.per_unit() * staging_cycles(job.source, from) +
                  targets * to.units() * to.per_unit() * (staging_cycles(job.target, to) + 1);
  if (lanes != Lanes::channels) {
    // Weights and inputs are both whole vectors, which crowds the caches.
    const double unit_bytes = weights / to.units() * kVectorBytes;
    cycles *= 1.1 + std::min(1.0, (job.inputs + job.outputs) / 256.0 + unit_bytes / caches().l2 / 2);
  }
  if (lanes == Lanes::boxes) cycles = cycles / std::clamp<double>(windows / 8, 1, width) * 1.1 + 3000 * to.units();
  return cycles + 3 * weights;
}

template <class T>
std::unique_ptr<ConvMethod<T>> plan_direct(const ConvJob& job, Lanes lanes, int threads) {
  return std::make_unique<Direct<T>>(job, lanes, threads);
}

template std::unique_ptr<ConvMethod<float>> plan_direct(const ConvJob&, Lanes, int);
template std::unique_ptr<ConvMethod<double>> plan_direct(const ConvJob&, Lanes, int);

}  // namespace stridewise

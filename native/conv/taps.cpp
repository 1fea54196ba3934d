#include "conv/taps.h"

#include <numeric>

#include "runtime/threads.h"

namespace stridewise {

bool can_slide(const ConvJob& job, const SweepAxis& axis) {
  using namespace tuning::direct;
  return job.outputs <= kSlidingOutputs && axis.box_stride() <= 2 && axis.steps_in_class() >= kSlidingSteps &&
         axis.has_adjacent_taps();
}

template <class T>
TapTable<T>::TapTable(const ConvJob& job, const Sweep& sweep, const Slots& target, int sliding_axis,
                      const Offsets& offsets)
    : slots_(target), slide_stride_(sliding_axis < 0 ? 0 : sweep.axes[sliding_axis].box_stride()) {
  const int rank = sweep.rank();
  const Coord kernel_strides = dense_strides(rank, sweep.of(&SweepAxis::kernel), 1);
  std::vector<int> order(rank);  // The taps along the sliding axis come together.
  std::iota(order.begin(), order.end(), 0);
  if (slide_stride_) std::swap(order[sliding_axis], order.back());
  std::vector<Index> inputs(job.inputs);
  for (Index i = 0; i < job.inputs; ++i) inputs[i] = offsets.of_input(i);
  for_each_point(rank, sweep.phase_counts(), [&](const Coord& at) {
    Coord counts{};
    Index offset = 0;
    for (int a = 0; a < rank; ++a) {
      counts[a] = std::ssize(sweep.axes[order[a]].phases[at[order[a]]]);
      offset += offsets.of_phase(a, at[a]);
    }
    std::vector<Index> cells;
    for_each_point(rank, counts, [&](const Coord& which) {
      Index cell = 0, position = 0;
      for (int i = 0; i < rank; ++i) {
        const int a = order[i];
        const Tap& tap = sweep.axes[a].phases[at[a]][which[i]];
        cell += offsets.of_tap(a, sweep.axes[a].box_offset(tap)), position += tap.index * kernel_strides[a];
      }
      cells.push_back(cell), positions_.push_back(position);
    });
    Phase phase{offset, depth, std::ssize(cells), {}};
    depth += phase.taps * job.inputs;
    // A long line of taps slides in stretches of one length, and then a shorter one.
    const Index line = slide_stride_ && phase.taps ? counts[rank - 1] : 1, stretch = even_piece(line, kMaxSlideTaps);
    add_part(phase, inputs, cells, line, {0, line - line % stretch}, stretch);
    if (line % stretch) add_part(phase, inputs, cells, line, {line - line % stretch, line}, line % stretch);
    phases_.push_back(std::move(phase));
  });
  const bool as_given = phases_[0].taps == job.taps && std::is_sorted(positions_.begin(), positions_.end());
  if (!as_given) {
    packing = describe_order(positions_) + " in phases of";
    for (const Phase& phase : phases_) packing += describe_order({phase.taps});
  }
}

template <class T>
void TapTable<T>::add_part(Phase& phase, const std::vector<Index>& inputs, const std::vector<Index>& cells, Index line,
                           Span along, Index stretch) {
  const Index first = std::ssize(a_depth_);
  for (Index i = 0; i < std::ssize(inputs); ++i)
    for (Index start = 0; start < phase.taps; start += line)
      for (Index t = start + along.begin; t < start + along.end; t += stretch) {
        a_depth_.push_back(inputs[i] + cells[t]);
        if (slide_stride_) b_runs_.push_back((i * phase.taps + t) * kLanes<T>);
      }
  phase.parts.push_back({first, std::ssize(a_depth_) - first, stretch});
}

template <class T>
void TapTable<T>::pack(const ConvJob& job, const T* w, Span to, Span from, T* packed) const {
  constexpr Index V = kLanes<T>;
  const Index batch =
      packing.empty() ? from.size() : std::min(from.size(), ceil_div(tuning::packing::kRunVectors, job.taps));
  const Block buffer(packing.empty() ? 0 : batch * job.taps * kVectorBytes);
  for (Index first = from.begin; first < from.end; first += batch)
    for (Index slot = to.begin; slot < to.end; ++slot) {
      const Span inputs{first, std::min(first + batch, from.end)};
      T *const column = packed + (slot - to.begin) * depth * V, *const taps = buffer.data<T>();
      job.gather_weights(w, slots_, slot, inputs, packing.empty() ? column + first * job.taps * V : taps);
      if (packing.empty()) continue;
      const Index* position = positions_.data();
      for (const Phase& phase : phases_)
        for (Index t = 0; t < phase.taps; ++t, ++position)
          for (Index i = 0; i < inputs.size(); ++i)
            store(column + (phase.first + (first + i) * phase.taps + t) * V,
                  load(taps + (i * job.taps + *position) * V));
    }
}

template <class T>
void TapTable<T>::pack_all(const ConvJob& job, const T* w, T* packed, int threads) const {
  using namespace tuning::packing;
  const Index slots = slots_.count();
  // Transposed weights are read across their rows, so a task takes a block of both slots and inputs.
  const Index inputs = even_piece(job.inputs, job.transposed ? ceil_div(kRunVectors, job.taps) : job.inputs);
  const Index batch = even_piece(slots, kTaskVectors / (inputs * job.taps)), across = ceil_div(slots, batch);
  parallel_for(across * ceil_div(job.inputs, inputs), threads_for(kCycles * slots * depth, threads), [&](Index task) {
    const Span to = piece(task % across, batch, slots);
    pack(job, w, to, piece(task / across, inputs, job.inputs), packed + to.begin * depth * kLanes<T>);
  });
}

template <class T>
bool TapTable<T>::writes_once() const {
  return std::all_of(phases_.begin(), phases_.end(), [](const Phase& phase) {
    return phase.parts.size() == 1 && phase.parts[0].count * phase.parts[0].slide_taps <= kUnbrokenDepth;
  });
}

template <class T>
void TapTable<T>::sum(Product<T> p, const Steps& steps, std::span<const Upcoming> by_column) const {
  constexpr Index V = kLanes<T>;
  const T *const b = p.b, *const residual = p.residual;
  T* const c = p.c;
  p.rows = steps.count, p.a_rows = steps.sources, p.c_rows = steps.targets, p.b_depth = V, p.b_column = depth * V;
  for (const Phase& phase : phases_) {
    p.b = b + phase.first * V, p.c = c + phase.target, p.residual = residual ? residual + phase.target : nullptr;
    p.blocks.period = phase.taps;
    for (const Part& part : phase.parts) {
      p.a_depth = a_depth_.data() + part.first, p.depth = part.count, p.accumulate = &part != phase.parts.data();
      if (!slide_stride_) slots_.lanes == Lanes::channels ? multiply(p) : multiply_lanes(p);
      for (Index j = 0; slide_stride_ && j < p.columns; ++j) {
        Product<T> column = p;
        column.b += j * p.b_column, column.c += j * p.c_column, column.bias = p.bias ? p.bias + j * V : nullptr;
        for (const auto& [count, length] : steps.lines) {
          column.rows = count;
          slide(column, {part.slide_taps, slide_stride_, length, steps.source_step, steps.target_step,
                         b_runs_.data() + part.first, j < std::ssize(by_column) ? by_column[j] : Upcoming{}});
          column.a_rows += count, column.c_rows += count;
        }
      }
    }
  }
}

template class TapTable<float>;
template class TapTable<double>;

}  // namespace stridewise

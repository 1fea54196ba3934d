#include "conv/row_walk.h"

#include "tiles/slide.h"

namespace stridewise {

// Blocks of outputs along a row, for a range of channels whose last vector may overlap the one before it.
template <class T>
struct RowBlock {
  const T* const* cells;  // For each of `depth` rows of taps, the cells under the first block.
  T* const* outputs;
  Index repeats, cells_apart, outputs_apart;  // The same tables serve the blocks that follow.
  const Index* runs;                          // Where the weights of each row of taps start.
  Index depth, channels;
  T* weights;
  Index weight_stride;
  const T* bias;
  const ActivationVectors<T>* activation;
  const T* fresh[3];  // Where the block starts in the target, and in the two rows of the source that are read last.
  Index lead;         // The bytes from there to the same place two blocks on; 0 if nothing is to be fetched.
};

namespace {

// The outputs in a block. The narrow one finishes a row.
constexpr int kWide = 7, kNarrow = 4;

// Larger kernels do enough arithmetic to repay staging.
constexpr int kMaxRowTaps = 5;

template <class T, int Taps, int Stride, int Width, bool Gradient>
void run_blocks(const RowBlock<T>& block) {
  constexpr Index V = kLanes<T>;
  constexpr int kCells = (Width - 1) * Stride + Taps;
  const RowBlock<T> b = block;
  for (Index repeat = 0; repeat < b.repeats; ++repeat) {
    T* weights = b.weights;
    for (Index next = 0; next < b.channels; next += V, weights += b.weight_stride) {
      const Index channel = std::min(next, b.channels - V);
      const Index from = repeat * b.cells_apart + channel, to = repeat * b.outputs_apart + channel;
      if (b.lead) {
        // The processor cannot guess this order of access, so the next blocks are fetched in their own order.
        const Index ahead = b.lead + (repeat * b.outputs_apart + next * Width) * Index(sizeof(T));
        SW_EACH(line, (Width * kVectorBytes + 63) / 64) {
          prefetch_far(b.fresh[0], ahead + 64 * line);
          SW_EACH(i, Stride * Stride)
            prefetch_far(b.fresh[1 + i / Stride], (ahead + 64 * line) * Stride + i % Stride * 64);
        }
      }
      Vec<T> out[Width];
      const Vec<T> bias = b.bias ? load(b.bias + channel) : Vec<T>{};
      SW_EACH(i, Width) out[i] = Gradient ? load(b.outputs[i] + to) : bias;
      for (Index k = 0; k < b.depth; ++k) {
        T* const run = opaque(weights + b.runs[k]);
        Vec<T> taps[Taps];
        SW_EACH(t, Taps) taps[t] = Gradient ? Vec<T>{} : in_register(load(run + t * V));
        slide_taps<Taps, Stride, Width>([&](int cell) SW_LAMBDA { return load(b.cells[k * kCells + cell] + from); },
                                        [&](Vec<T> input, int i, int t) SW_LAMBDA {
                                          Gradient ? taps[t] += input * out[i] : out[i] += input * taps[t];
                                        });
        if constexpr (Gradient) {
          SW_EACH(t, Taps) store(run + t * V, load(run + t * V) + taps[t]);
        }
      }
      if constexpr (!Gradient) {
        // GCC has given `out` a place in memory, which it would keep up to date through the activation.
        Vec<T> sums[Width];
        SW_EACH(i, Width) sums[i] = out[i];
        if (b.activation)
          b.activation->apply([&](auto&& change) SW_LAMBDA {
            SW_EACH(i, Width) change(sums[i]);
          });
        SW_EACH(i, Width) store(b.outputs[i] + to, sums[i]);
      }
    }
  }
}

Sweep undilated(const ConvJob& job) {
  Sweep sweep = job.sweep();
  sweep.axes.back().remove_dilation();
  return sweep;
}

}  // namespace

template <class T>
struct RowWalk<T>::Tables {
  const T **rows, **cells;
  T *zeros, *spare;  // What padding reads, and what the outputs past the row's end use.
  T* outputs[kWide];
};

template <class T>
bool RowWalk<T>::applies(const ConvJob& job) {
  if (!job.is_depthwise_in_vectors(kLanes<T>)) return false;
  const Sweep sweep = undilated(job);
  const SweepAxis& row = sweep.axes.back();
  return row.box_stride() <= 2 && row.has_adjacent_taps() && row.kernel <= kMaxRowTaps &&
         job.taps <= tuning::depthwise::kMostTaps;
}

template <class T>
RowWalk<T>::RowWalk(const ConvJob& job, bool gradient)
    : blocks(std::max<Index>(1, job.groups * Index(sizeof(T)) / tuning::depthwise::kBlockBytes)),
      job_(job),
      sweep_(undilated(job)),
      last_(sweep_.rank() - 1),
      row_(sweep_.axes[last_]),
      cell_step_(row_.cell_step()),
      box_stride_(row_.box_stride()) {
  using namespace tuning::depthwise;
  const Index row_span = kLineBlocks * kWide * row_.interleave;
  across_ = ceil_div(row_.steps, row_span), span_ = round_up(ceil_div(row_.steps, across_), kWide * row_.interleave);
  const Index rows = job.batch * volume(last_, job.target.size);
  if (rows * across_ < kFewLines) span_ = std::min(span_, kShortLineBlocks * kWide * row_.interleave);
  across_ = ceil_div(row_.steps, span_), lines = rows * across_;
  for (const auto& taps : row_.phases) {
    for (const Tap& tap : taps) row_order.push_back(tap.index);
    auto& pair = functions_.emplace_back();
    with_constant<kMaxRowTaps>(std::max<Index>(std::ssize(taps), 1), [&](auto n) {
      with_constant<2>(row_.box_stride(), [&](auto s) {
        if (gradient)
          pair = {run_blocks<T, n, s, kNarrow, true>, run_blocks<T, n, s, kWide, true>};
        else
          pair = {run_blocks<T, n, s, kNarrow, false>, run_blocks<T, n, s, kWide, false>};
      });
    });
  }
}

template <class T>
Span RowWalk<T>::channels(Index block) const {
  constexpr Index V = kLanes<T>;
  const Index vectors = job_.groups / V;
  return {vectors * block / blocks * V, block + 1 == blocks ? job_.groups : vectors * (block + 1) / blocks * V};
}

template <class T>
void RowWalk<T>::run(const Buffers& buffers, Span range, Span channels, Scratch& scratch,
                     const std::function<void(Index, Index)>& done) const {
  const Index most = job_.taps / row_.kernel;
  Tables tables{scratch.take<const T*>(most),
                scratch.take<const T*>(most * (2 * kWide + kMaxRowTaps)),
                scratch.take<T>(channels.size()),
                scratch.take<T>(channels.size()),
                {}};
  Index* const runs = scratch.take<Index>(most);
  std::fill_n(tables.zeros, channels.size(), T(0)), std::fill_n(tables.spare, channels.size(), T(0));
  const bool is_far =
      (job_.source.elements + job_.target.elements) * Index(sizeof(T)) > 2 * tuning::depthwise::far_bytes();
  RowBlock<T> block{
      .cells = tables.cells,
      .outputs = tables.outputs,
      .repeats = 1,
      .cells_apart = kWide * row_.interleave * row_.stride * job_.groups,
      .outputs_apart = kWide * row_.interleave * row_.pitch * job_.groups,
      .runs = runs,
      .depth = 0,
      .channels = channels.size(),
      .weights = nullptr,
      .weight_stride = job_.taps * kLanes<T>,
      .bias = buffers.bias ? buffers.bias + channels.begin : nullptr,
      .activation = buffers.activation,
      .fresh = {},
      .lead = is_far ? round_up(tuning::staging::kLeadBytes, 2 * kWide * job_.groups * Index(sizeof(T))) : 0};
  for (Index line = range.begin; line < range.end; ++line) {
    const Index row = line / across_, depth = list_rows(row, buffers.source + channels.begin, tables.rows, runs);
    const Span steps = piece(line % across_, span_, row_.steps);
    block.weights = buffers.weights;
    for (Index phase = 0; phase < std::ssize(row_.phases); ++phase) {
      block.depth = row_.phases[phase].empty() ? 0 : depth;
      const Index end = std::min(steps.end, ceil_div(row_.target - phase, row_.pitch));
      for (Index first = steps.begin; first < std::min(end, steps.begin + row_.interleave); ++first)
        run_line(block, tables, buffers.target + row * row_.target * job_.groups + channels.begin, phase, {first, end});
      block.weights += row_.phases[phase].size() * kLanes<T>;
    }
    done(row * row_.target + steps.begin * row_.pitch,
         std::min(row_.target, steps.end * row_.pitch) - steps.begin * row_.pitch);
  }
}

// The rows of the source under a row of the target, leaving out those in the padding.
template <class T>
Index RowWalk<T>::list_rows(Index row, const T* source, const T** rows, Index* runs) const {
  Index count = 1, tap_stride = row_.kernel * kLanes<T>;
  rows[0] = source + row / volume(last_, job_.target.size) * job_.source.image_stride, runs[0] = 0;
  for (int a = last_ - 1; a >= 0; row /= sweep_.axes[a].target, tap_stride *= sweep_.axes[a--].kernel) {
    const SweepAxis& axis = sweep_.axes[a];
    const Index cell = row % axis.target, origin = cell / axis.pitch * axis.stride;
    const auto& taps = axis.phases[cell % axis.pitch];
    const auto begin = std::find_if(taps.begin(), taps.end(), [&](const Tap& t) { return origin + t.offset >= 0; });
    const Index inside =
        std::find_if(begin, taps.end(), [&](const Tap& t) { return origin + t.offset >= axis.source; }) - begin;
    for (Index t = inside - 1; t >= 0; --t)
      for (Index i = 0; i < count; ++i) {
        rows[t * count + i] = rows[i] + (origin + begin[t].offset) * job_.source.stride[a];
        runs[t * count + i] = runs[i] + begin[t].index * tap_stride;
      }
    count *= inside;
  }
  return count;
}

// Every `interleave`-th of `steps`, in one phase.
template <class T>
void RowWalk<T>::run_line(RowBlock<T>& block, Tables& tables, T* target, Index phase, Span steps) const {
  const auto& taps = row_.phases[phase];
  const Index channels = job_.groups, gap = row_.interleave, count = std::max<Index>(std::ssize(taps), 1);
  const Index offset = taps.empty() ? 0 : taps[0].offset;
  for (Index step = steps.begin; step < steps.end; step += block.repeats * kWide * gap) {
    const bool wide = step + kNarrow * gap < steps.end;
    const Index width = wide ? kWide : kNarrow, cells = (width - 1) * box_stride_ + count;
    const Index origin = step * row_.stride + offset;
    const Span inside = Span::inside(origin, cell_step_, cells, row_.source);
    for (Index k = 0; k < block.depth; ++k) {
      const T** const table = tables.cells + k * cells;
      for (Index i = 0; i < cells; ++i)
        table[i] = inside.holds(i) ? tables.rows[k] + (origin + i * cell_step_) * channels : tables.zeros;
    }
    for (Index i = 0, at = step; i < width; ++i, at += gap)
      tables.outputs[i] = at < steps.end ? target + (at * row_.pitch + phase) * channels : tables.spare;
    const auto is_whole = [&](Index repeat) {
      const Index moved = repeat * kWide * gap;
      return origin >= 0 && origin + moved * row_.stride + (cells - 1) * cell_step_ < row_.source &&
             step + moved + (kWide - 1) * gap < steps.end;
    };
    for (block.repeats = 1; is_whole(block.repeats);) ++block.repeats;
    block.fresh[0] = target + step * row_.pitch * channels;
    for (Index k = 1; k <= std::min<Index>(block.depth, 2); ++k)
      block.fresh[k] = tables.rows[block.depth - k] + std::clamp<Index>(origin, 0, row_.source - 1) * channels;
    functions_[phase][wide](block);
  }
}

template class RowWalk<float>;
template class RowWalk<double>;

}  // namespace stridewise

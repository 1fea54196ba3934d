// Depthwise convolution of channels-last arrays, read where they lie.
//
// It does so little arithmetic that staging would double its time. A table of pointers, aimed at
// zeros where a cell is padding, serves all the channels of a block of outputs instead.
#include "conv/method.h"
#include "runtime/threads.h"
#include "tiles/gate.h"

namespace stridewise {
namespace {

// The outputs in a block. The narrow one finishes a row.
constexpr int kWide = 7, kNarrow = 4;

// Larger kernels do enough arithmetic to repay staging.
constexpr int kMaxRowTaps = 5;

// A block of outputs along a row, for a range of channels whose last vector may overlap the one before it.
template <class T>
struct RowBlock {
  const T* const* cells;  // For each of `depth` rows of taps, the cells under the block.
  T* const* outputs;
  Index cells_moved, outputs_moved;  // A table serves later blocks too, so many elements on.
  const Index* runs;                 // Where the weights of each row of taps start.
  Index depth, channels;
  T* weights;  // [vector of channels][tap]; for the gradient, their sums.
  Index weight_stride;
  const T* bias;
  const T* fresh[3];  // Where the block starts in the target, and in the two rows of the source that are read last.
  Index lead;         // The bytes from there to the same place two blocks on.
  const GateVectors<T>* gate;
};

template <class T, int Taps, int Stride, int Width, bool Gradient>
void run_block(const RowBlock<T>& block) {
  constexpr Index V = kLanes<T>;
  constexpr int kCells = (Width - 1) * Stride + Taps;
  const RowBlock<T> b = block;
  T* weights = b.weights;
  for (Index next = 0; next < b.channels; next += V, weights += b.weight_stride) {
    const Index channel = std::min(next, b.channels - V), from = b.cells_moved + channel,
                to = b.outputs_moved + channel;
    // The processor cannot guess this order of access, so the next blocks are fetched in their own order.
    const Index ahead = b.lead + next * Width * Index(sizeof(T));
    SW_EACH(line, (Width * kVectorBytes + 63) / 64) {
      prefetch(b.fresh[0], ahead + 64 * line);
      SW_EACH(i, Stride * Stride) prefetch(b.fresh[1 + i / Stride], (ahead + 64 * line) * Stride + i % Stride * 64);
    }
    Vec<T> out[Width];
    const Vec<T> bias = b.bias ? load(b.bias + channel) : Vec<T>{};
    SW_EACH(i, Width) out[i] = Gradient ? load(b.outputs[i] + to) : bias;
    for (Index k = 0; k < b.depth; ++k) {
      T* const run = weights + b.runs[k];
      Vec<T> taps[Taps];
      SW_EACH(t, Taps) taps[t] = Gradient ? Vec<T>{} : in_register(load(run + t * V));
      SW_EACH(cell, kCells) {
        if (cell % Stride >= Taps) continue;
        const Vec<T> input = in_register(load(b.cells[k * kCells + cell] + from));
        SW_EACH(t, Taps) {
          const int start = cell - t;
          if (start < 0 || start % Stride || start / Stride >= Width) continue;
          if (Gradient)
            taps[t] += input * out[start / Stride];
          else
            out[start / Stride] += input * taps[t];
        }
      }
      if constexpr (Gradient) {
        SW_EACH(t, Taps) store(run + t * V, load(run + t * V) + taps[t]);
      }
    }
    if constexpr (!Gradient) {
      if (b.gate)
        b.gate->apply([&](auto&& change) SW_LAMBDA {
          SW_EACH(i, Width) change(out[i]);
        });
      SW_EACH(i, Width) store(b.outputs[i] + to, out[i]);
    }
  }
}

Sweep undilated(const ConvJob& job) {
  Sweep sweep = job.sweep();
  sweep.axes.back().remove_dilation();
  return sweep;
}

// Walks the rows of the target. The three passes differ only in the block function that it calls.
template <class T>
class RowWalk {
  static constexpr Index V = kLanes<T>;
  using Function = void (*)(const RowBlock<T>&);

 public:
  RowWalk(const ConvJob& job, bool gradient)
      : job_(job), sweep_(undilated(job)), last_(sweep_.rank() - 1), row_(sweep_.axes[last_]) {
    blocks = std::max<Index>(1, job.groups * Index(sizeof(T)) / 1024);
    const Index row_span = 512 * kWide * row_.interleave;
    across_ = ceil_div(row_.steps, row_span), span_ = round_up(ceil_div(row_.steps, across_), kWide * row_.interleave);
    // A lone row is cut finer, to give the threads something to share.
    const Index rows = job.batch * volume(last_, job.target.size);
    if (rows * across_ < 64) span_ = std::min(span_, 16 * kWide * row_.interleave);
    across_ = ceil_div(row_.steps, span_), lines = rows * across_;
    for (const auto& taps : row_.phases) {
      for (const Tap& tap : taps) row_order.push_back(tap.index);
      auto& pair = functions_.emplace_back();
      with_constant<kMaxRowTaps>(std::max<Index>(std::ssize(taps), 1), [&](auto n) {
        with_constant<2>(row_.box_stride(), [&](auto s) {
          if (gradient)
            pair = {run_block<T, n, s, kNarrow, true>, run_block<T, n, s, kWide, true>};
          else
            pair = {run_block<T, n, s, kNarrow, false>, run_block<T, n, s, kWide, false>};
        });
      });
    }
  }

  // Blocks of channels start on whole vectors, and none is narrower than one.
  Span channels(Index block) const {
    const Index vectors = job_.groups / V;
    return {vectors * block / blocks * V, block + 1 == blocks ? job_.groups : vectors * (block + 1) / blocks * V};
  }
  Index row_taps() const { return row_.kernel; }

  // `target` is only read for the gradient. `done` is told of each finished line, as (first cell, cells).
  template <class Done>
  void run(const T* source, T* target, T* weights, const T* bias, const GateVectors<T>* gate, Span range, Span channels,
           Scratch& scratch, Done&& done) const {
    const Index most = job_.taps / row_.kernel;
    Tables tables{scratch.take<const T*>(most),
                  scratch.take<const T*>(most * (2 * kWide + kMaxRowTaps)),
                  scratch.take<T>(channels.size()),
                  scratch.take<T>(channels.size()),
                  {}};
    Index* const runs = scratch.take<Index>(most);
    std::fill_n(tables.zeros, channels.size(), T(0)), std::fill_n(tables.spare, channels.size(), T(0));
    RowBlock<T> block{tables.cells,
                      tables.outputs,
                      0,
                      0,
                      runs,
                      0,
                      channels.size(),
                      weights,
                      job_.taps * V,
                      bias ? bias + channels.begin : nullptr,
                      {},
                      2 * kWide * job_.groups * Index(sizeof(T)),
                      gate};
    for (Index line = range.begin; line < range.end; ++line) {
      const Index row = line / across_, depth = list_rows(row, source + channels.begin, tables.rows, runs);
      const Span steps = piece(line % across_, span_, row_.steps);
      block.weights = weights;
      for (Index phase = 0; phase < std::ssize(row_.phases); ++phase) {
        block.depth = row_.phases[phase].empty() ? 0 : depth;
        const Index end = std::min(steps.end, ceil_div(row_.target - phase, row_.pitch));
        for (Index first = steps.begin; first < std::min(end, steps.begin + row_.interleave); ++first)
          run_line(block, tables, target + row * row_.target * job_.groups + channels.begin, phase, {first, end});
        block.weights += row_.phases[phase].size() * V;
      }
      done(row * row_.target + steps.begin * row_.pitch,
           std::min(row_.target, steps.end * row_.pitch) - steps.begin * row_.pitch);
    }
  }

  Index blocks, lines;
  std::vector<Index> row_order;  // The taps of a row, phase by phase.

 private:
  struct Tables {
    const T **rows, **cells;
    T *zeros, *spare;  // What padding reads, and what the outputs past the row's end use.
    T* outputs[kWide];
  };

  // The rows of the source under a row of the target, leaving out those in the padding.
  Index list_rows(Index row, const T* source, const T** rows, Index* runs) const {
    Index count = 1, tap_stride = row_.kernel * V;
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
  void run_line(RowBlock<T>& block, Tables& tables, T* target, Index phase, Span steps) const {
    const auto& taps = row_.phases[phase];
    const Index channels = job_.groups, gap = row_.interleave, count = std::max<Index>(std::ssize(taps), 1);
    const Index offset = taps.empty() ? 0 : taps[0].offset;
    bool reusable = false;
    for (Index step = steps.begin; step < steps.end; step += kWide * gap) {
      const bool wide = step + kNarrow * gap < steps.end;
      const Index width = wide ? kWide : kNarrow, cells = (width - 1) * box_stride_ + count,
                  origin = step * row_.stride + offset;
      const Span inside = Span::inside(origin, cell_step_, cells, row_.source);
      const bool whole = inside.size() == cells && step + (width - 1) * gap < steps.end;
      if (reusable && whole && wide) {
        block.cells_moved += kWide * gap * row_.stride * channels,
            block.outputs_moved += kWide * gap * row_.pitch * channels;
      } else {
        block.cells_moved = block.outputs_moved = 0;
        for (Index i = 0; i < cells; ++i)
          for (Index k = 0; k < block.depth; ++k)
            tables.cells[k * cells + i] =
                inside.holds(i) ? tables.rows[k] + (origin + i * cell_step_) * channels : tables.zeros;
        for (Index i = 0, at = step; i < width; ++i, at += gap)
          tables.outputs[i] = at < steps.end ? target + (at * row_.pitch + phase) * channels : tables.spare;
      }
      reusable = whole;
      block.fresh[0] = target + step * row_.pitch * channels;
      for (Index k = 1; k <= std::min<Index>(block.depth, 2); ++k)
        block.fresh[k] = tables.rows[block.depth - k] + std::clamp<Index>(origin, 0, row_.source - 1) * channels;
      functions_[phase][wide](block);
    }
  }

  ConvJob job_;
  Sweep sweep_;
  int last_;
  SweepAxis row_;
  Index cell_step_ = row_.cell_step(), box_stride_ = row_.box_stride();
  Index across_, span_;  // The lines in a row, and the steps in a line.
  std::vector<std::array<Function, 2>> functions_;
};

// The channel in the first lane of a vector.
Index first_channel(Index vector, Index channels, Index width) { return std::min(vector * width, channels - width); }

template <class T>
class Depthwise final : public ConvMethod<T> {
  static constexpr Index V = kLanes<T>;

 public:
  Depthwise(const ConvJob& job, int threads)
      : walk_(job, false),
        channels_(job.groups),
        taps_(job.taps),
        threads_(threads_for(direct_cycles(job, Lanes::groups, V), threads)) {
    this->name = "depthwise";
    this->packing = this->name + describe_order(walk_.row_order);
    this->packed_size = round_up(channels_, V) * taps_;
  }

  void pack(const T* w, T* packed) const override {
    Scratch scratch;
    T* const taps = scratch.take<T>(taps_ * V);
    for (Index vector = 0; vector * V < channels_; ++vector, packed += taps_ * V) {
      rows_to_lanes(EvenRows(w + first_channel(vector, channels_, V) * taps_, taps_, V).rows, 0, 1, taps_, 0, taps, V);
      for (Index row = 0; row < taps_; row += walk_.row_taps())
        for (std::size_t t = 0; t < walk_.row_order.size(); ++t)
          store(packed + (row + t) * V, load(taps + (row + walk_.row_order[t]) * V));
    }
  }

  bool run(const ConvBuffers<T>& buffers) const override {
    const Index shares = std::min<Index>(walk_.lines, threads_ > 1 ? 8 * threads_ : 1);
    const Finish& finish = buffers.finish;
    const bool gated = finish.gate && !finish.gate->addend;
    const GateVectors<T> gate(finish.gate.value_or(Gate{}));
    parallel_for(shares * walk_.blocks, threads_, [&](Index task) {
      const Index share = task / walk_.blocks;
      const Span channels = walk_.channels(task % walk_.blocks);
      Scratch scratch;
      walk_.run(buffers.source, buffers.target, const_cast<T*>(buffers.packed) + channels.begin * taps_, buffers.bias,
                gated ? &gate : nullptr, {walk_.lines * share / shares, walk_.lines * (share + 1) / shares}, channels,
                scratch, [&](Index first, Index cells) {
                  if (!finish || gated) return;
                  if (walk_.blocks == 1) return finish(first * channels_, cells * channels_);
                  finish(first * channels_ + channels.begin, channels.size(), cells, channels_);
                });
    });
    return true;
  }

 private:
  RowWalk<T> walk_;
  Index channels_, taps_;
  int threads_;
};

template <class T>
class DepthwiseWeightGrad final : public WeightGradMethod<T> {
  static constexpr Index V = kLanes<T>;

  // Sums move on to the totals after about this many outputs, so that they do not drift.
  static constexpr Index kShortSum = 1024;

 public:
  DepthwiseWeightGrad(const ConvJob& job, int threads)
      : walk_(job, true),
        channels_(job.groups),
        taps_(job.taps),
        threads_(threads_for(direct_cycles(job, Lanes::groups, V), threads)) {
    this->name = "depthwise";
    this->chunks = std::min(walk_.lines, count_chunks(double(job.target.elements / channels_), 48, walk_.blocks));
    this->may_spread_nan = true;  // The outputs past a row's end multiply x by zero.
  }

  void run(const T* x, const T* dy, T* partials) const override {
    const Index chunks = this->chunks;
    parallel_for(chunks * walk_.blocks, threads_, [&](Index task) {
      const Index chunk = task / walk_.blocks;
      const Span channels = walk_.channels(task % walk_.blocks);
      const Index size = round_up(channels.size(), V) * taps_;
      Scratch scratch;
      T *const sums = scratch.take<T>(2 * size), *const totals = sums + size;
      std::fill_n(sums, 2 * size, T(0));
      Index pending = 0;
      const auto flush = [&] {
        for (Index i = 0; i < size; i += V)
          store(totals + i, load(totals + i) + load(sums + i)), store(sums + i, Vec<T>{});
        pending = 0;
      };
      walk_.run(x, const_cast<T*>(dy), sums, nullptr, nullptr,
                {walk_.lines * chunk / chunks, walk_.lines * (chunk + 1) / chunks}, channels, scratch,
                [&](Index, Index cells) {
                  if ((pending += cells) >= kShortSum) flush();
                });
      flush();
      T* const dw = partials + (chunk * channels_ + channels.begin) * taps_;
      for (Index vector = 0; vector * V < channels.size(); ++vector)
        lanes_to_rows(totals + vector * taps_ * V, V, taps_,
                      EvenRows(dw + first_channel(vector, channels.size(), V) * taps_, taps_, V).rows, V, 0, 1);
    });
  }

 private:
  RowWalk<T> walk_;
  Index channels_, taps_;
  int threads_;
};

}  // namespace

bool suits_depthwise(const ConvJob& job, Index width) {
  if (job.inputs != 1 || job.outputs != 1 || job.groups < width || job.source.planar || job.target.planar) return false;
  const Sweep sweep = undilated(job);
  const SweepAxis& row = sweep.axes.back();
  return row.box_stride() <= 2 && row.has_adjacent_taps() && row.kernel <= kMaxRowTaps && job.taps <= 32;
}

template <class T>
std::unique_ptr<ConvMethod<T>> plan_depthwise(const ConvJob& job, int threads) {
  return std::make_unique<Depthwise<T>>(job, threads);
}

template <class T>
std::unique_ptr<WeightGradMethod<T>> plan_depthwise_weight_grad(const ConvJob& job, int threads) {
  return std::make_unique<DepthwiseWeightGrad<T>>(job, threads);
}

template std::unique_ptr<ConvMethod<float>> plan_depthwise(const ConvJob&, int);
template std::unique_ptr<ConvMethod<double>> plan_depthwise(const ConvJob&, int);
template std::unique_ptr<WeightGradMethod<float>> plan_depthwise_weight_grad(const ConvJob&, int);
template std::unique_ptr<WeightGradMethod<double>> plan_depthwise_weight_grad(const ConvJob&, int);

}  // namespace stridewise

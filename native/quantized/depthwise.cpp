// Integer convolution with a channel in each lane. A lane of the input holds neighbouring cells of a row.
#include "quantized/method.h"
#include "runtime/threads.h"

namespace stridewise {
namespace {

class DepthwiseIntegers final : public IntegerMethod {
  static constexpr Index V = kIntLanes;

 public:
  DepthwiseIntegers(const IntegerJob& job, int threads)
      : job_(job),
        tiling_(job.sweep, job.batch),
        span_(std::min(terms_of(job.dot), job.sweep.axes.back().box_reach())),
        columns_(ceil_div(job.groups, V)),
        panels_(ceil_div(columns_, kPanelColumns)) {
    using namespace tuning::integers;
    name = "int8-depthwise";
    const int rank = job.sweep.rank();
    const double vectors = double(job.target.elements) / V;
    threads_ =
        threads_for(vectors * double(job.taps / span_ + 2 * kFinishDots) / tuning::kMultiplyAddsPerCycle, threads);
    tiling_.shrink(tuning::staging::kRowSteps, [&](const Tiling& t) {
      const bool fits = t.source.volume() * kVectorBytes <= depthwise_bytes() && t.box_steps() <= kDepthwiseSteps;
      return t.box_steps() <= kFewestDepthwiseSteps || (fits && t.boxes * panels_ >= threads_);
    });
    const Coord cell = dense_strides(rank, tiling_.source.cells, V);
    for (int a = 0; a < rank; ++a) source_steps_[a] = cell[a] * job.sweep.axes[a].box_stride();
    for (PhaseTaps& taps : list_phases(job.sweep)) {
      Phase& phase = phases_.emplace_back(Phase{std::move(taps), {}, {}, column_size_});
      Coord first{};
      for (const Coord& at : phase.cells) {
        const bool joins = !phase.depth.empty() && std::equal(&at[0], &at[rank - 1], &first[0]) &&
                           at[rank - 1] < first[rank - 1] + span_;
        if (!joins) first = at, phase.depth.push_back(dot(rank, at, cell));
        phase.places.push_back({std::ssize(phase.depth) - 1, span_ - 1 - (at[rank - 1] - first[rank - 1])});
      }
      column_size_ += (std::ssize(phase.depth) * (1 + job.form.has_w_zero) + 1) * V;
    }
    packed_size = columns_ * column_size_;
  }

  // [column][phase]: the sum of the weights, the weights, and then ones in their places, which add up the inputs.
  void pack(const Byte* w, std::int32_t* packed) const override {
    for (Index channel = 0; channel < job_.groups; ++channel)
      for (const Phase& phase : phases_) {
        std::int32_t* const sum = packed + channel / V * column_size_ + phase.start + channel % V;
        for (std::size_t t = 0; t < phase.taps.size(); ++t) {
          const auto [word, term] = phase.places[t];
          const int weight = job_.weight(w, channel, 0, 0, phase.taps[t]);
          set_term(sum[(1 + word) * V], job_.dot, term, weight), *sum += weight;
          if (job_.form.has_w_zero) set_term(sum[(1 + std::ssize(phase.depth) + word) * V], job_.dot, term, 1);
        }
      }
  }

  void run(const IntegerCall& call) const override {
    parallel_for(tiling_.boxes * panels_, threads_, [&](Index task) {
      const Span columns = piece(task % panels_, kPanelColumns, columns_);
      job_.dot == Dot::bytes ? run_task<Dot::bytes>(call, task / panels_, columns)
                             : run_task<Dot::pairs>(call, task / panels_, columns);
    });
  }

 private:
  struct Phase : PhaseTaps {
    std::vector<Index> depth;
    std::vector<std::pair<Index, Index>> places;  // For each tap, its word and its place in that.
    Index start;                                  // In a column's packed weights.
  };

  static constexpr Index kPanelColumns = 4, kWidth = kPanelColumns * V, kRows = 7;

  template <Dot Kind>
  void run_task(const IntegerCall& call, Index box, Span columns) const {
    Scratch scratch;
    Place from, to;
    Coord steps{};
    tiling_.locate(box, from, to, steps);
    const Index most = round_up(tiling_.box_steps(), kRows), count = std::ssize(phases_);
    std::int32_t* const tile = scratch.take<std::int32_t>(tiling_.source.volume() * V);
    std::int32_t* const sums = scratch.take<std::int32_t>(count * most * kWidth);
    std::int32_t* const totals = scratch.take<std::int32_t>(job_.form.has_w_zero ? most * kWidth : 0);
    Index *const sources = scratch.take<Index>(count * most), *const targets = scratch.take<Index>(count * most);
    Index* const rows = scratch.take<Index>(count);
    for (Index p = 0; p < count; ++p) {
      rows[p] = list_rows(job_, phases_[p].phase, to, steps, source_steps_, 0, sources + p * most, targets + p * most);
      std::fill(sources + p * most + rows[p], sources + p * most + round_up(rows[p], kRows), 0);
    }
    IntegerCall::Channels channels = IntegerCall::room_for(kWidth, scratch);
    call.select(channels, columns.begin * V, std::min(kWidth, job_.groups - columns.begin * V));
    for (Index j = 0; j < columns.size(); ++j) {
      stage<Kind>(call, from, (columns.begin + j) * V, tile);
      const Ints w_zero = load(channels.w_zero + j * V);
      for (Index p = 0; p < count; ++p) {
        const Phase& phase = phases_[p];
        const std::int32_t* const b = call.packed + (columns.begin + j) * column_size_ + phase.start + V;
        const Ints start = (w_zero * int(phase.taps.size()) - load(b - V)) * call.x_zero;
        std::int32_t* const c = sums + p * most * kWidth + j * V;
        sum<Kind>(tile, sources + p * most, rows[p], phase.depth, b, start, c);
        if (!job_.form.has_w_zero) continue;
        sum<Kind>(tile, sources + p * most, rows[p], phase.depth, b + phase.depth.size() * V, Ints{}, totals);
        for (Index i = 0; i < rows[p] * kWidth; i += kWidth) store(c + i, load(c + i) - w_zero * load(totals + i));
      }
    }
    for (Index p = 0; p < count; ++p)
      call.finish(channels, sums + p * most * kWidth, kWidth, targets + p * most, rows[p]);
  }

  template <Dot Kind>
  static void sum(const std::int32_t* tile, const Index* sources, Index rows, const std::vector<Index>& depth,
                  const std::int32_t* b, Ints start, std::int32_t* c) {
    const Index *const first = depth.data(), *const end = first + depth.size();
    for (Index row = 0; row < rows; row += kRows, c += kRows * kWidth) {
      const std::int32_t* a[kRows];
      Ints sums[kRows];
      SW_EACH(r, kRows) a[r] = opaque(tile + sources[row + r]), sums[r] = start;
      const std::int32_t* weights = b;
      for (const Index* k = first; k != end; ++k, weights += V) {
        const Ints w = load(weights);
        SW_EACH(r, kRows) add_dot<Kind>(sums[r], load(a[r] + *k), w);
      }
      SW_EACH(r, kRows) store(c + r * kWidth, sums[r]);
    }
  }

  // Each word holds `span_` cells of its channel from its own on, the last in the lowest bits.
  template <Dot Kind>
  void stage(const IntegerCall& call, const Place& place, Index channel, std::int32_t* tile) const {
    using Bits = Vec<std::uint32_t>;
    const Layout& source = job_.source;
    const Frame& frame = tiling_.source;
    const int last = frame.rank - 1, shift = 32 / terms_of(Kind);
    const Index width = frame.cells[last], step = frame.step[last] * source.stride[last], lead = span_ - 1;
    const Index lanes = std::min(V, job_.groups - channel), pitch = source.channel_stride;
    const Span inside = Span::inside(place.origin[last], frame.step[last], width, source.size[last]);
    const Bits zero = Bits{} + Byte(call.x_zero), flip = Bits{} + job_.flip();
    for_each_line(source, frame, place, [&](Index number, Index line) SW_LAMBDA {
      std::int32_t* const row = tile + number * width * V;
      const Index start = line + place.origin[last] * source.stride[last] + channel * pitch;
      Bits word{};
      Index i = 0;
      const auto roll = [&](Index end, auto&& cell) SW_LAMBDA {
        for (; i < std::min(end, lead); ++i) word = word << shift | cell();
        for (; i < end; ++i) store(row + (i - lead) * V, Ints(word = word << shift | cell()));
      };
      if (line >= 0 && inside.size()) {
        roll(inside.begin, [&]() SW_LAMBDA { return zero; });
        const Byte* from = call.source + start + i * step - step;
        if (pitch == 1 && lanes == V)
          roll(inside.end, [&]() SW_LAMBDA { return Bits(load_bytes(from += step)) ^ flip; });
        else if (pitch == 1)
          roll(inside.end, [&]() SW_LAMBDA { return Bits(load_bytes(from += step, lanes)) ^ flip; });
        else
          roll(inside.end, [&] { return gathered(from += step, pitch, lanes) ^ flip; });
      }
      roll(width + lead, [&]() SW_LAMBDA { return zero; });
    });
  }

  static Vec<std::uint32_t> gathered(const Byte* from, Index pitch, Index lanes) {
    std::uint32_t cells[V] = {};
    for (Index l = 0; l < lanes; ++l) cells[l] = from[l * pitch];
    return load(cells);
  }

  const IntegerJob& job_;
  Tiling tiling_;
  Index span_, columns_, panels_;
  int threads_;
  Coord source_steps_{};
  std::vector<Phase> phases_;
  Index column_size_ = 0;
};

}  // namespace

std::unique_ptr<IntegerMethod> plan_depthwise_integers(const IntegerJob& job, int threads) {
  return std::make_unique<DepthwiseIntegers>(job, threads);
}

}  // namespace stridewise

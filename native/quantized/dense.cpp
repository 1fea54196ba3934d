// Integer convolution with lanes over the channels of one group. A lane of the input holds neighbouring channels.
#include "quantized/blocks.h"
#include "quantized/method.h"
#include "runtime/threads.h"
#include "tiles/product.h"

namespace stridewise {
namespace {

class DenseIntegers final : public IntegerMethod {
  static constexpr Index V = kIntLanes;

 public:
  DenseIntegers(const IntegerJob& job, Blocks blocks, int threads)
      : job_(job),
        tiling_(job.sweep, job.batch),
        words_(ceil_div(job.inputs, terms_of(job.dot))),
        columns_(ceil_div(job.outputs, V)),
        in_blocks_(blocks == Blocks::always || (blocks == Blocks::if_faster && fills_blocks())),
        in_place_(job.dot == Dot::bytes && !job.flip() && job.source.channel_stride == 1 && job.inputs % 4 == 0 &&
                  !job.sweep.reads_padding() && (!in_blocks_ || holds_whole_blocks())) {
    name = in_blocks_ ? "int8-blocks" : "int8";
    const int rank = job.sweep.rank();
    const double steps = double(job.batch) * double(volume(rank, job.sweep.of(&SweepAxis::steps)));
    const double depth = double(job.taps * words_) / (in_blocks_ ? tuning::integers::kBlockSpeedup : 1);
    const double dots = double(job.groups * columns_) * (depth + tuning::integers::kFinishDots);
    threads_ = threads_for(steps * dots / tuning::kMultiplyAddsPerCycle, threads);
    split_work();
    Coord cell = dense_strides(rank, tiling_.source.cells, job.groups * words_);
    for (int a = 0; a < rank; ++a) {
      if (in_place_) cell[a] = job.source.stride[a] / 4 * tiling_.source.step[a];
      source_steps_[a] = cell[a] * job.sweep.axes[a].box_stride();
    }
    for (PhaseTaps& taps : list_phases(job.sweep)) {
      Phase& phase = phases_.emplace_back(Phase{std::move(taps), {}, {}, group_size_});
      std::vector<Index>& depth = phase.depth;
      const auto end_block = [&] {  // With words whose weights stay 0.
        while (in_blocks_ && depth.size() % kBlock) depth.push_back(depth.back() + 1);
      };
      for (const Coord& at : phase.cells) {
        const Index offset = dot(rank, at, cell);
        if (!depth.empty() && depth.back() + 1 != offset) end_block();
        phase.places.push_back(std::ssize(depth));
        for (Index word = 0; word < words_; ++word) depth.push_back(offset + word);
      }
      end_block();
      group_size_ += (columns_ + job.form.has_w_zero) * phase.column_size();
    }
    packed_size = job.groups * group_size_;
  }

  // [group][phase][column][tap][word], each column followed by its sums. A last column of ones adds up the inputs.
  void pack(const Byte* w, std::int32_t* packed) const override {
    const Index terms = terms_of(job_.dot), columns = columns_ + job_.form.has_w_zero;
    parallel_for(job_.groups * columns, threads_, [&](Index task) {
      const Index group = task / columns, column = task % columns;
      const Index lanes = column == columns_ ? V : std::min(V, job_.outputs - column * V);
      for (const Phase& phase : phases_) {
        std::int32_t* const start = packed + group * group_size_ + phase.start + column * phase.column_size();
        std::int32_t* const sums = start + phase.column_size() - V;
        for (std::size_t t = 0; t < phase.taps.size(); ++t) {
          std::int32_t* word = start + phase.places[t] * V;
          for (Index first = 0, tap = phase.taps[t]; first < job_.inputs; first += terms, word += V)
            for (Index term = 0, count = std::min(terms, job_.inputs - first); term < count; ++term)
              for (Index l = 0; l < lanes; ++l) {
                const int weight = column == columns_ ? 1 : job_.weight(w, group, column * V + l, first + term, tap);
                set_term(word[l], job_.dot, term, weight), sums[l] += weight;
              }
        }
      }
    });
  }

  void run(const IntegerCall& call) const override {
    parallel_for(tiling_.boxes * pieces_, threads_, [&](Index task) {
      // Each thread keeps to its own part of whichever is larger.
      const Index box = by_weights_ ? task % tiling_.boxes : task / pieces_;
      const Index part = by_weights_ ? task / tiling_.boxes : task % pieces_;
      run_task(call, box, {panels() * part / pieces_, panels() * (part + 1) / pieces_});
    });
  }

 private:
  struct Phase : PhaseTaps {
    std::vector<Index> depth, places;  // The offsets of the words, and where each tap's start among those.
    Index start;                       // In a group's packed weights.

    Index column_size() const { return (std::ssize(depth) + 1) * V; }
  };

  static constexpr Index kPanelColumns = 4;  // Whose codes fill one vector.

  Index panels() const { return job_.groups * ceil_div(columns_, kPanelColumns); }

  bool fills_blocks() const {
    const SweepAxis& last = job_.sweep.axes.back();
    const Index run = words_ * (job_.groups == 1 && last.has_adjacent_taps() ? std::ssize(last.phases[0]) : 1);
    const auto share = [](Index count) { return double(count) / double(round_up(count, kBlock)); };
    const double depth = double(job_.taps * words_) / double(volume(job_.sweep.rank(), job_.sweep.phase_counts()));
    // Storing a block's sums takes as long as the vectors take for a block's depth.
    return run && depth > kBlock && share(run) * share(last.steps) > tuning::integers::kEmptiestBlocks;
  }

  // Whether the source is a matrix that no block needs to read past.
  bool holds_whole_blocks() const {
    const Axis& axis = job_.axes[0];
    return job_.axes.size() == 1 && axis.kernel == 1 && axis.stride == 1 && words_ % kBlock == 0 && axis.size >= kBlock;
  }

  void split_work() {
    using namespace tuning::integers;
    const Index cell_bytes = 4 * job_.groups * words_;
    by_weights_ = job_.groups * columns_ * job_.taps * words_ * kVectorBytes > job_.source.elements &&
                  panels() >= threads_ && job_.target.elements / job_.target.channels < kManySteps;
    const auto is_shared_well = [&](Index tasks) {
      return threads_ == 1 || (tasks % threads_ == 0 && tasks >= kTasksEach * threads_) ||
             tasks >= tuning::threads::kBalancedTasks * threads_;
    };
    tiling_.shrink(tuning::staging::kRowSteps, [&](const Tiling& t) {
      const bool fits = t.source.volume() * cell_bytes <= tuning::staging::box_bytes() && t.box_steps() <= kMostSteps;
      return t.box_steps() <= kFewestSteps || (fits && (by_weights_ || is_shared_well(t.boxes)));
    });
    pieces_ = threads_ == 1 || (!by_weights_ && tiling_.boxes >= threads_)
                  ? 1
                  : std::min<Index>(panels(), in_place_ ? kTasksEach * threads_ : threads_);
  }

  void run_task(const IntegerCall& call, Index box, Span panels) const {
    Scratch scratch;
    Place from, to;
    Coord steps{};
    tiling_.locate(box, from, to, steps);
    const std::int32_t* a = reinterpret_cast<const std::int32_t*>(call.source);
    const Index row_step = source_steps_[job_.sweep.rank() - 1];
    std::optional<BlockMultiplier> blocks;
    if (in_blocks_) blocks.emplace(row_step, in_place_ ? job_.source.elements / 4 - kBlock * row_step : PTRDIFF_MAX);
    if (!in_place_) {
      const Index overrun = in_blocks_ ? kBlock * (row_step + 1) : V;
      std::int32_t* const tile = scratch.take<std::int32_t>(tiling_.source.volume() * job_.groups * words_ + overrun);
      job_.dot == Dot::bytes ? stage(call, from, reinterpret_cast<Byte*>(tile))
                             : stage(call, from, reinterpret_cast<std::int16_t*>(tile));
      a = tile;
    }
    constexpr Index kWidth = kPanelColumns * V;
    const Index most = tiling_.box_steps(), per_group = ceil_div(columns_, kPanelColumns);
    Index *const sources = scratch.take<Index>(most), *const targets = scratch.take<Index>(most);
    const Index tallest = blocks ? 2 * kBlock : std::min(most, tuning::integers::kDeepRows);
    Index* const sum_rows = scratch.take<Index>(tallest);
    for (Index r = 0; r < tallest; ++r) sum_rows[r] = r * kWidth;
    std::int32_t *const sums = scratch.take<std::int32_t>(tallest * kWidth), *const start =
                                                                                 scratch.take<std::int32_t>(kWidth);
    std::int32_t* const totals = scratch.take<std::int32_t>(job_.form.has_w_zero ? most * V : 0);
    Index* const total_rows = scratch.take<Index>(job_.form.has_w_zero ? most : 0);
    for (Index r = 0; r < most && job_.form.has_w_zero; ++r) total_rows[r] = r * V;
    IntegerCall::Channels channels = IntegerCall::room_for(kWidth, scratch);
    const Index origin = in_place_ ? job_.source.offset(from.image, from.origin) / 4 : 0;

    for (const Phase& phase : phases_) {
      const Index rows = list_rows(job_, phase.phase, to, steps, source_steps_, origin, sources, targets);
      const Index depth = std::ssize(phase.depth), column_size = phase.column_size();
      const Index height = depth > tuning::integers::kShallowDepth ? tallest : tuning::integers::kShallowRows;
      const Index chunk = std::min(round_up(even_piece(rows, height), tile_rows(kTileColumns)), tallest);
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        const Index group = panel / per_group;
        const Span columns = piece(panel % per_group, kPanelColumns, columns_);
        const std::int32_t* const weights = call.packed + group * group_size_ + phase.start;
        Product<std::int32_t> p{.depth = depth,
                                .a = a + group * words_,
                                .a_depth = phase.depth.data(),
                                .b_depth = V,
                                .b_column = column_size,
                                .c_column = V};
        if (job_.form.has_w_zero && (panel == panels.begin || columns.begin == 0)) {
          p.rows = rows, p.columns = 1, p.a_rows = sources, p.b = weights + columns_ * column_size;
          p.c = totals, p.c_rows = total_rows;
          multiply_integers(p, job_.dot);
        }
        call.select(channels, group * job_.outputs + columns.begin * V,
                    std::min(kWidth, job_.outputs - columns.begin * V));
        p.columns = columns.size(), p.b = weights + columns.begin * column_size;
        p.c = sums, p.c_rows = sum_rows, p.bias = start;
        const int terms = int(std::ssize(phase.taps) * job_.inputs);
        for (Index j = 0; j < p.columns; ++j)
          store(start + j * V,
                (load(channels.w_zero + j * V) * terms - load(p.b + (j + 1) * column_size - V)) * call.x_zero);
        for (Index first = 0; first < rows; first += p.rows) {
          p.rows = blocks ? rows - first : std::min(chunk, rows - first), p.a_rows = sources + first;
          p.b_next = first + chunk < rows ? p.b : p.b + p.columns * column_size;
          if (blocks)
            p.rows = blocks->multiply(p);
          else
            multiply_integers(p, job_.dot);
          for (Index r = 0; r < p.rows && job_.form.has_w_zero; ++r)
            for (Index j = 0; j < p.columns; ++j) {
              std::int32_t* const sum = sums + r * kWidth + j * V;
              store(sum, load(sum) - load(channels.w_zero + j * V) * load(totals + (first + r) * V));
            }
          call.finish(channels, sums, kWidth, targets + first, p.rows);
        }
      }
    }
  }

  // [cell][group][channel], each group in whole words. Padding holds the zero point.
  template <class Term>
  void stage(const IntegerCall& call, const Place& place, Term* tile) const {
    const Layout& source = job_.source;
    const Frame& frame = tiling_.source;
    const int last = frame.rank - 1;
    const Index padded = words_ * Index(4 / sizeof(Term)), cell = job_.groups * padded, width = frame.cells[last];
    const Index step = frame.step[last] * source.stride[last], channels = job_.inputs;
    const Span inside = Span::inside(place.origin[last], frame.step[last], width, source.size[last]);
    const bool is_whole = source.channel_stride == 1 && padded == channels;
    const Byte flip = job_.flip();
    const Term zero = Term(call.x_zero);
    for_each_line(source, frame, place, [&](Index number, Index line) {
      Term* const row = tile + number * width * cell;
      if (line < 0 || !inside.size()) return fill(row, width * cell, zero);
      fill(row, inside.begin * cell, zero);
      const Byte* from = call.source + line + place.origin[last] * source.stride[last] + inside.begin * step;
      Term* to = row + inside.begin * cell;
      if (is_whole && step == cell) {
        copy(from, to, inside.size() * cell, flip);
      } else if (is_whole) {
        for (Index i = 0; i < inside.size(); ++i) copy(from + i * step, to + i * cell, cell, flip);
      } else if (source.channel_stride > 1 && step == 1 && cell * sizeof(Term) == 4) {
        interleave(from, to, inside.size(), flip);
      } else {
        fill(to, inside.size() * cell, zero);
        for (Index c = 0; c < source.channels; ++c) {
          const Byte* const plane = from + c * source.channel_stride;
          Term* const place = to + c / channels * padded + c % channels;
          for (Index i = 0, count = inside.size(); i < count; ++i) place[i * cell] = plane[i * step] ^ flip;
        }
      }
      fill(row + inside.end * cell, (width - inside.end) * cell, zero);
    });
  }

  // The few planes of a picture, into one word for each cell. It may write a vector past them.
  template <class Term>
  void interleave(const Byte* from, Term* to, Index count, Byte flip) const {
    for (Index i = 0; i < count; i += V) {
      Ints word{};
      for (Index c = 0; c < job_.inputs; ++c)
        word |= (load_bytes(from + c * job_.source.channel_stride + i, count - i) ^ flip) << int(c * 8 * sizeof(Term));
      store(reinterpret_cast<std::int32_t*>(to) + i, word);
    }
  }

  // In both of these, the elements are a whole number of words.
  template <class Term>
  static SW_INLINE void fill(Term* to, Index count, Term value) {
    if (count >= kLanes<Term>)
      return for_each_vector<Term>(count, [&](Index i) { store(to + i, Vec<Term>{} + value); });
    for (Index i = 0; i < count; i += 4 / sizeof(Term)) store(to + i, Vec<Term, 4>{} + value);
  }

  template <class Term>
  static SW_INLINE void copy(const Byte* from, Term* to, Index count, Byte flip) {
    const auto some = [&]<int Count>(Index i) SW_LAMBDA {
      store(to + i, __builtin_convertvector(load<Count>(from + i) ^ flip, Vec<Term, Count * sizeof(Term)>));
    };
    constexpr int kWord = 4 / sizeof(Term);
    if (count >= kLanes<Term>)
      return for_each_vector<Term>(count, [&](Index i) SW_LAMBDA { some.template operator()<kLanes<Term>>(i); });
    for (Index i = 0; i < count; i += kWord) some.template operator()<kWord>(i);
  }

  const IntegerJob& job_;
  Tiling tiling_;
  Index words_, columns_;  // Of one group: the lanes that a cell's inputs fill, and the vectors of its outputs.
  bool in_blocks_, in_place_, by_weights_;
  int threads_;
  Index pieces_;  // Into which a box's panels are cut.
  Coord source_steps_{};
  std::vector<Phase> phases_;
  Index group_size_ = 0;
};

}  // namespace

std::unique_ptr<IntegerMethod> plan_dense_integers(const IntegerJob& job, Blocks blocks, int threads) {
  return std::make_unique<DenseIntegers>(job, blocks, threads);
}

}  // namespace stridewise

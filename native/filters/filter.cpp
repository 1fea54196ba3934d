// Streams each tile through all the passes of a filter, so that no more than a few slabs are ever held.
#include "filters/filter.h"

#include "filters/reach.h"
#include "filters/sums.h"
#include "runtime/threads.h"

namespace stridewise {
namespace {

// Under more taps a row is loaded so often that an aligned copy of it pays.
constexpr Index kMostTapsReadInPlace = 7 * kRowGroup;

// What all tiles share. A slab is the rows of a tile at one position of a level.
template <class T>
struct Job {
  const Filter& filter;
  const Arrangement& axes;
  Precision precision;
  bool is_dense;
  T nudge;
  Index margin, pitch;       // The elements kept free before a row, and from one row to the next.
  std::vector<Index> slabs;  // The elements in a slab, for each level.
  bool reads_in_place, writes_in_place;
  bool prefetches;

  struct Term {
    std::vector<Chains<T>> down;
    SumAlong<T> along;
  };
  std::vector<Term> terms;
  std::vector<BoxDown<T>> boxes_down;
  std::optional<BoxAlong<T>> box_along;

  Job(const Filter& filter, const Arrangement& axes, const Precision& precision, const ArrayView& x, const ArrayView& y)
      : filter(filter),
        axes(axes),
        precision(precision),
        is_dense(filter.kind == Filter::Kind::dense),
        nudge(precision.nudges ? 8 * std::numeric_limits<T>::epsilon() : 0),
        margin(round_up(axes.row.before * axes.depth, kLanes<T>)),
        pitch(odd_lines<T>(margin + axes.row.room * axes.depth + kLeastRun<T>)),
        slabs(axes.levels.size(), pitch),
        reads_in_place(holds_vectors(x, axes.x_row)),
        writes_in_place(holds_vectors(y, axes.y_row)),
        prefetches(axes.elements * (size_of(x.element) + size_of(y.element)) > tuning::staging::far_bytes()),
        terms(filter.terms()) {
    for (Index a = std::ssize(slabs) - 1; a > 0; --a) {
      if (double(slabs[a]) * axes.levels[a].room > 0x1p44) throw std::bad_alloc();
      slabs[a - 1] = slabs[a] * axes.levels[a].room;
    }
    if (is_dense) {
      link_dense();
    } else if (filter.kind == Filter::Kind::separable) {
      for (Index t = 0; t < filter.terms(); ++t) link_separable(terms[t], &filter.weights[t * filter.axes.size()]);
      if (!slabs.empty() && axes.levels[0].taps > kMostTapsReadInPlace) reads_in_place = false;
    } else {
      for (const Dimension& level : axes.levels) boxes_down.emplace_back(level.taps, filter.is_mean);
      if (axes.row.pass >= 0) box_along.emplace(axes.row.taps, axes.depth, filter.is_mean);
    }
  }

  static bool holds_vectors(const ArrayView& array, const RowFormat& row) {
    Index addresses = reinterpret_cast<std::intptr_t>(array.data);
    for (const Index stride : array.strides) addresses |= stride;
    return row.is_packed && row.element == kElement<T> && addresses % sizeof(T) == 0;
  }

  void link_dense() {
    // What one step along each axis of the weights adds to a tap.
    std::vector<WeightedTap> steps(filter.axes.size());
    for (std::size_t a = 0; a < slabs.size(); ++a) steps[axes.levels[a].pass] = {a == 0, a ? slabs[a] : 0, 0};
    if (axes.row.pass >= 0) steps[axes.row.pass].offset = axes.depth;
    std::vector<WeightedTap> taps;
    for (Index i = 0; i < std::ssize(filter.weights[0]); ++i) {
      WeightedTap tap{0, 0, filter.weights[0][i]};
      for (Index a = std::ssize(steps) - 1, rest = i; a >= 0; rest /= filter.axes[a--].taps) {
        const Index t = rest % filter.axes[a].taps;
        tap.row += t * steps[a].row, tap.offset += t * steps[a].offset;
      }
      if (tap.weight != 0 || !filter.skips_zeros) taps.push_back(tap);
    }
    if (slabs.empty())
      terms[0].along = SumAlong<T>(std::move(taps));
    else
      terms[0].down.emplace_back(std::move(taps));
  }

  void link_separable(Term& term, const std::span<const double>* weights) {
    const auto taps_of = [&](const Dimension& axis, Index row_step, Index offset_step) {
      std::vector<WeightedTap> taps(axis.taps);
      for (Index t = 0; t < axis.taps; ++t) taps[t] = {t * row_step, t * offset_step, weights[axis.pass][t]};
      return taps;
    };
    for (const Dimension& level : axes.levels) term.down.emplace_back(taps_of(level, 1, 0));
    if (axes.row.pass >= 0) term.along = SumAlong<T>(taps_of(axes.row, 0, axes.depth));
  }
};

// One tile, of any number of images in turn. A pointer to a row points at its first stored cell.
template <class T>
class Tile {
 public:
  Tile(const Job<T>& job, Index index)
      : job_(job),
        axes_(job.axes),
        row_(axes_.row, index % axes_.row.tiles(), false),
        stored_(row_.stored() * axes_.depth),
        results_(row_.count * axes_.depth),
        lead_((row_.low - row_.first) * axes_.depth),
        constant_(number_as<T>(job.filter.constant)) {
    index /= axes_.row.tiles();
    for (const Dimension& axis : axes_.levels) {
      levels_.push_back({{axis, index % axis.tiles(), job.is_dense}});
      index /= axis.tiles();
    }
    list_rows();
    // The constant's slab is not laid out as the array is, so only a lone row can stand for both.
    reads_in_place_ = job.reads_in_place && !job.is_dense && row_.is_inside() && stored_ >= kLeastRun<T> &&
                      (levels_.size() == 1 || (levels_.size() > 1 && axes_.levels[0].border != Border::constant));
    take_buffers();
  }

  void run(const char* x, char* y) {
    y += row_.start * axes_.row.y_step;
    for (term_ = 0; term_ < std::ssize(job_.terms); ++term_) {
      if (!levels_.empty()) {
        start_stream(x);
        sweep(0, y);
        continue;
      }
      stage_row(x, ring_);
      finish_row(ring_, y);
    }
  }

 private:
  struct Level {
    TileReach reach;
    Index slab_rows = 1;          // The first so many of `rows_` make up one of its slabs.
    const T** sources = nullptr;  // The slab at each position.
    T *sums = nullptr, *totals = nullptr;
  };

  // A row of a slab: its place there, and in the array.
  struct Row {
    Index at, bytes;
    bool is_constant;
  };

  void list_rows() {
    rows_ = result_rows_ = {{0, 0, false}};
    for (Index a = std::ssize(levels_) - 1; a > 0; --a) {
      const TileReach& reach = levels_[a].reach;
      const Dimension& axis = axes_.levels[a];
      std::vector<Row> inner = std::exchange(rows_, {});
      for (Index slot = 0; slot < reach.stored(); ++slot) {
        const Index cell = reach.cell(reach.low + slot);
        for (const Row& row : inner)
          rows_.push_back({slot * job_.slabs[a] + row.at, cell * axis.x_step + row.bytes, cell < 0 || row.is_constant});
      }
      levels_[a - 1].slab_rows = std::ssize(rows_);
      inner = std::exchange(result_rows_, {});
      for (Index o = 0; o < reach.count; ++o)
        for (const Row& row : inner)
          result_rows_.push_back({o * job_.slabs[a] + row.at, (reach.start + o) * axis.y_step + row.bytes, false});
    }
  }

  T* take_rows(Index elements) { return scratch_.take<T>(elements + 2 * kRowSlack<T>) + kRowSlack<T> + job_.margin; }

  void take_buffers() {
    Index group = 1, constants = 0;
    for (std::size_t a = 0; a < levels_.size(); ++a) {
      const Dimension& axis = axes_.levels[a];
      Level& level = levels_[a];
      level.sources = scratch_.take<const T*>(round_up(level.reach.count, axis.group) + axis.taps - 1);
      if (a == 0 || !job_.is_dense) level.sums = take_rows(axis.group * (job_.is_dense ? job_.pitch : job_.slabs[a]));
      if (!job_.boxes_down.empty()) level.totals = take_rows(job_.boxes_down[a].totals * job_.slabs[a] + job_.margin);
      if (axis.border == Border::constant) constants = std::max(constants, job_.slabs[a]);
      group = std::max(group, axis.group);
    }
    targets_ = scratch_.take<T*>(group);
    if (constants) constants_ = take_rows(constants), std::fill_n(constants_ - job_.margin, constants, constant_);
    if (levels_.empty()) {
      ring_ = take_rows(job_.pitch);
    } else if (!reads_in_place_) {
      ring_ = take_rows(axes_.levels[0].room * job_.slabs[0]), held_ = scratch_.take<Index>(axes_.levels[0].room);
    }
    line_ = scratch_.take<T>(job_.pitch);
    if (job_.terms.size() > 1) earlier_ = scratch_.take<T>(job_.pitch);
    if (job_.box_along) box_buffers_ = job_.box_along->take_buffers(results_, scratch_);
    if (row_.border == Border::constant) return;
    copies_ = scratch_.take<Index>((row_.end - row_.first) * axes_.depth - stored_);
    Index* copy = copies_;
    row_.for_each_border([&](Index position) {
      for (Index i = 0; i < axes_.depth; ++i) *copy++ = row_.slot(position) * axes_.depth + i;
    });
  }

  void stage_row(const char* x, T* row) const {
    for (Index position = row_.low, count; position < row_.high; position += count) {
      const Index cell = row_.cell(position);
      count = cell == position || row_.border == Border::wrap ? std::min(row_.high - position, row_.size - cell) : 1;
      read_cells(axes_.x_row, x + cell * axes_.row.x_step, count, row + (position - row_.low) * axes_.depth);
    }
  }

  void fill_borders(T* row) const {
    const Index tail = (row_.end - row_.high) * axes_.depth;
    if (row_.border == Border::constant) {
      std::fill_n(row - lead_, lead_, constant_), std::fill_n(row + stored_, tail, constant_);
      return;
    }
    for (Index i = 0; i < lead_; ++i) row[i - lead_] = row[copies_[i]];
    for (Index i = 0; i < tail; ++i) row[stored_ + i] = row[copies_[lead_ + i]];
  }

  // The groups of a level may run past its last position. Their surplus results are dropped.
  void pad_sources(Index a) {
    const TileReach& reach = levels_[a].reach;
    const T** end = levels_[a].sources + (reach.end - reach.first);
    std::fill_n(end, round_up(reach.count, axes_.levels[a].group) - reach.count, end[-1]);
  }

  void start_stream(const char* x) {
    x_ = x, streamed_ = 0;
    if (!reads_in_place_) std::fill_n(held_, axes_.levels[0].room, -1);
  }

  // Makes the first `count` positions of the streamed level ready. The ring holds the cells of one group's windows.
  void stream(Index count) {
    const Dimension& axis = axes_.levels[0];
    const TileReach& reach = levels_[0].reach;
    for (count = std::min(count, reach.end - reach.first); streamed_ < count; ++streamed_) {
      const Index cell = reach.cell(reach.first + streamed_);
      const T*& source = levels_[0].sources[streamed_];
      if (cell < 0) {
        source = constants_;
      } else if (reads_in_place_) {
        source = reinterpret_cast<const T*>(x_ + cell * axis.x_step + row_.low * axes_.row.x_step);
      } else {
        // Only a wrapped window jumps from one end of the axis to the other.
        const Index slot = (axis.border == Border::wrap && axis.room < axis.size ? streamed_ : cell) % axis.room;
        T* slab = ring_ + slot * job_.slabs[0];
        if (std::exchange(held_[slot], cell) != cell) stage_slab(x_ + cell * axis.x_step, slab);
        source = slab;
      }
    }
    if (count == reach.end - reach.first) pad_sources(0);
  }

  // The slabs that the group of results from `o` on adds to the stream, and its results. Rows that are read in place
  // gain nothing from it, since their loads already overlap the sums.
  void prefetch_group(Index o, const char* y) {
    if (!job_.prefetches || reads_in_place_) return;
    const Dimension& axis = axes_.levels[0];
    const TileReach& reach = levels_[0].reach;
    const auto add = [&](const char* first, Index slabs, Index step, const std::vector<Row>& rows, Index bytes) {
      if (slabs <= 0) return;
      prefetcher_.add(slabs, step, [&](auto run) SW_LAMBDA {
        for (const Row& row : rows) run(first + row.bytes, bytes);
      });
    };
    const Index cell = reach.first + streamed_, slabs = std::min(axis.group, reach.count - o);
    prefetcher_.clear();
    if (axes_.x_row.is_packed)
      add(x_ + cell * axis.x_step + row_.low * axes_.row.x_step, std::min(slabs, axis.size - cell), axis.x_step, rows_,
          row_.stored() * axes_.row.x_step);
    if (axes_.y_row.is_packed)
      add(y + (reach.start + o) * axis.y_step, slabs, axis.y_step, result_rows_, row_.count * axes_.row.y_step);
    // A strip that is summed down has up to twelve vectors, and one that is summed along about a third as many.
    const Index strip = (job_.is_dense || axes_.row.pass < 0 ? 12 : 4) * kLanes<T>;
    prefetcher_.spread_over(axis.group * std::ssize(result_rows_) * results_ / strip);
  }

  void stage_slab(const char* x, T* slab) const {
    for (const Row& row : rows_) {
      if (row.is_constant)
        std::fill_n(slab + row.at, stored_, constant_);
      else
        stage_row(x + row.bytes, slab + row.at);
      if (job_.is_dense) fill_borders(slab + row.at);
    }
  }

  void sweep(Index a, char* y) {
    const Dimension& axis = axes_.levels[a];
    const TileReach& reach = levels_[a].reach;
    for (Index o = 0; o < reach.count; o += axis.group) {
      if (a == 0) stream(o + axis.group + axis.taps - 1), prefetch_group(o + axis.group, y);
      const Index count = std::min(axis.group, reach.count - o);
      char* first = y + (reach.start + o) * axis.y_step;
      if (job_.is_dense) {
        for (const Row& row : result_rows_) finish_down(a, o, count, row.at - lead_, first + row.bytes);
      } else if (a + 1 == std::ssize(levels_) && axes_.row.pass < 0) {
        finish_down(a, o, count, 0, first);
      } else {
        sum_slabs(a, o, count);
        for (Index r = 0; r < count; ++r) descend(a + 1, levels_[a].sums + r * job_.slabs[a], first + r * axis.y_step);
      }
    }
  }

  void sum_group(Index a, Index o, Index start, Index at, Index count, Truncation truncation = {}) {
    const Level& level = levels_[a];
    if (job_.boxes_down.empty())
      return sum_down(job_.terms[term_].down[a], level.sources + o, start, count, targets_, truncation, prefetcher_);
    const BoxDown<T>& box = job_.boxes_down[a];
    box(o / box.group, level.sources + o, start, count, targets_, level.totals + at, job_.slabs[a], truncation,
        prefetcher_);
  }

  void sum_slabs(Index a, Index o, Index count) {
    const Level& level = levels_[a];
    const bool truncates = job_.precision.truncates_between;
    for (const Row& row : std::span(rows_).first(std::min<Index>(level.slab_rows, rows_.size()))) {
      for (Index r = 0; r < axes_.levels[a].group; ++r) targets_[r] = level.sums + r * job_.slabs[a] + row.at;
      // Floats serve only where nothing wraps round between passes.
      sum_group(a, o, a == 0 && reads_in_place_ ? row.bytes / Index(sizeof(T)) : row.at, row.at, stored_,
                {truncates && sizeof(T) == 4, float(job_.nudge)});
      if constexpr (sizeof(T) == 8)
        for (Index r = 0; r < count && truncates; ++r)
          truncate_to(axes_.y_row.element, targets_[r], stored_, job_.nudge);
    }
  }

  void descend(Index a, T* slab, char* y) {
    if (a == std::ssize(levels_)) return finish_row(slab, y);
    const TileReach& reach = levels_[a].reach;
    for (Index position = reach.first; position < reach.end; ++position) {
      const Index slot = reach.slot(position);
      levels_[a].sources[position - reach.first] = slot < 0 ? constants_ : slab + slot * job_.slabs[a];
    }
    pad_sources(a);
    sweep(a, y);
  }

  bool writes_in_place() const {
    return job_.writes_in_place && results_ >= kLeastRun<T> && term_ == 0 && !job_.filter.norm;
  }

  // The last pass, where that runs down the rows.
  void finish_down(Index a, Index o, Index count, Index start, char* y) {
    const Dimension& axis = axes_.levels[a];
    const Index in_place = writes_in_place() ? count : 0;
    T* spare = levels_[a].sums - job_.margin;
    for (Index r = 0; r < axis.group; ++r)
      targets_[r] = r < in_place ? reinterpret_cast<T*>(y + r * axis.y_step) : spare + r * job_.pitch;
    sum_group(a, o, start, 0, results_);
    for (Index r = in_place; r < count; ++r) write(targets_[r], y + r * axis.y_step);
  }

  // The last pass, where that runs along the row.
  void finish_row(T* row, char* y) {
    fill_borders(row);
    row -= lead_;
    T* target = writes_in_place() ? reinterpret_cast<T*>(y) : line_;
    if (job_.box_along)
      (*job_.box_along)(row, results_, target, box_buffers_, prefetcher_);
    else
      job_.terms[term_].along(&row, results_, target, prefetcher_);
    if (target == line_) write(line_, y);
  }

  // The result holds the sum of the earlier terms, or of their squares.
  void write(T* values, char* y) const {
    const bool norm = job_.filter.norm, is_last = term_ + 1 == std::ssize(job_.terms);
    if (term_) read_cells(axes_.y_row, y, row_.count, earlier_);
    for (Index i = 0; i < results_ && (term_ || norm) && !kIsWord<T>; i += kLanes<T>) {
      Vec<T> value = load(values + i);
      if (norm) value *= value;
      if (term_) value += load(earlier_ + i);
      store(values + i, norm && is_last ? square_root<T>(value) : value);
    }
    write_cells(axes_.y_row, values, row_.count, y, job_.nudge);
  }

  const Job<T>& job_;
  const Arrangement& axes_;
  const TileReach row_;
  const Index stored_, results_, lead_;  // In elements. `lead_` are the border's before the stored ones.
  const T constant_;
  std::vector<Level> levels_;
  std::vector<Row> rows_, result_rows_;
  bool reads_in_place_;

  Scratch scratch_;
  Prefetcher prefetcher_{scratch_};
  T *ring_ = nullptr, *constants_ = nullptr, *line_ = nullptr, *earlier_ = nullptr;
  T** targets_ = nullptr;
  Index* held_ = nullptr;    // The cell in each slot of the ring.
  Index* copies_ = nullptr;  // The stored element that each one of the row's borders copies.
  typename BoxAlong<T>::Buffers box_buffers_{};

  const char* x_ = nullptr;
  Index term_ = 0, streamed_ = 0;
};

template <class T>
void run_tiles(const Job<T>& job, const ArrayView& x, const ArrayView& y) {
  const Arrangement& axes = job.axes;
  const Index tiles = axes.tiles();
  parallel_for(tiles * ceil_div(axes.images, axes.images_per_task), axes.threads, [&](Index task) {
    Tile<T> tile(job, task % tiles);
    const Index first = task / tiles * axes.images_per_task;
    for (Index image = first; image < std::min(axes.images, first + axes.images_per_task); ++image) {
      Index from = 0, to = 0;
      for (Index a = std::ssize(axes.batch) - 1, rest = image; a >= 0; rest /= axes.batch[a--].size) {
        const Index i = rest % axes.batch[a].size;
        from += i * axes.batch[a].x_step, to += i * axes.batch[a].y_step;
      }
      tile.run(x.data + from, y.data + to);
    }
  });
}

}  // namespace

void apply_filter(const Filter& filter, const ArrayView& x, const ArrayView& y, const Options& options) {
  const Precision precision = choose_precision(filter, x.element, y.element, options.exact);
  const Arrangement axes(filter, x, y, precision, options.threads);
  const auto run = [&]<class T>(T) { run_tiles(Job<T>(filter, axes, precision, x, y), x, y); };
  precision.bytes == 2 ? run(Word{}) : precision.bytes == 4 ? run(float{}) : run(double{});
}

}  // namespace stridewise

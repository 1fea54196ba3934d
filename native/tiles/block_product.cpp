// Float32 products on the matrix unit, which multiplies only bfloat16.
//
// Each factor is split into thirds, and six of their nine products are summed. The other three are about as small as
// float32's own rounding. The vector unit splits what comes next, and finishes what came before, in the meantime.
#include "tiles/block_product.h"

#include "tiles/grid.h"
#include "tiles/long_sum.h"
#include "tiles/thirds.h"
#include "tiles/transpose.h"

namespace stridewise {
namespace {

// Up to a vector's length of the entries of a table, a period apart.
struct Run {
  Index first, count;
};

// A stretch of the rows times a stretch of the depth. A step is two runs of the depth, which share a block's words.
class BlockPass {
  static constexpr Index V = kLanes<float>, kWords = V * V, kStepWords = 3 * kWords;
  static constexpr Index kSplitRows = 4, kFinishRows = std::min<Index>(V, 8);  // In one slice of the work on the side.

 public:
  explicit BlockPass(const Product<float>& p)
      : p_(p),
        row_period_(p.blocks.along == Neighbours::Along::rows ? p.blocks.period : 1),
        depth_period_(p.blocks.along == Neighbours::Along::depth ? p.blocks.period : 1),
        pairs_(ceil_div(p.columns, 2)) {
    for (Index i = 0; i < V; ++i) b_rows_[i] = i * depth_period_ * p.b_depth, spare_rows_[i] = i * V;
  }

  Index row_runs() const { return ceil_div(p_.rows / row_period_, V) * row_period_; }
  Index step_depth() const { return 2 * V * depth_period_; }  // The least that fills whole steps.

  void run(Span row_runs, Span depth, bool accumulates) {
    row_runs_ = row_runs.size(), depth_ = depth, accumulates_ = accumulates;
    const Index depth_runs = ceil_div(depth.size() / depth_period_, V) * depth_period_;
    steps_ = ceil_div(depth_runs, 2);
    for (Index i = 0; i < row_runs_; ++i) rows_[i] = run_at(row_runs.begin + i, {0, p_.rows}, row_period_);
    for (Index i = 0; i < depth_runs; ++i) depths_[i] = run_at(i, depth, depth_period_);
    depths_[depth_runs] = {depth.begin, 0};
    const Index size = steps_ * kStepWords;
    a_ = workspace((row_runs_ + 4) * size), b_ = a_ + row_runs_ * size;
    next_a_ = next_b_ = {}, credit_ = 0;
    for (pair_ = 0; pair_ < pairs_; ++pair_) {
      const Span columns = columns_of(pair_);
      while (next_b_.run < columns.end) drain(), start_b();
      for (row_run_ = 0; row_run_ < row_runs_; row_run_ += 2) {
        const Index runs = std::min<Index>(2, row_runs_ - row_run_);
        while (next_a_.run < row_run_ + runs) drain(), start_a();
        if (row_run_ == 0 || pair_ == 0) drain();
        const float* const a = a_ + row_run_ * size;
        const float *const left = b_of(columns.begin), *const right = b_of(columns.end - 1);
        if (runs == 2)
          columns.size() == 2 ? sum<true, true>(a, left, right) : sum<true, false>(a, left, right);
        else
          columns.size() == 2 ? sum<false, true>(a, left, right) : sum<false, false>(a, left, right);
        summed_ = {row_run_, columns}, unfinished_ = runs * V;
      }
    }
    while (unfinished_) finish();
  }

 private:
  static Run run_at(Index number, Span entries, Index period) {
    if (period == 1) return {entries.begin + number * V, std::min(V, entries.size() - number * V)};
    const Index before = number / period * V;
    return {entries.begin + before * period + number % period, std::min(V, entries.size() / period - before)};
  }

  static float* workspace(Index words) {
    thread_local Block kept;
    if (kept.capacity() < 4 * words) kept = Block(4 * words, false);
    return kept.data<float>();
  }

  // An odd column comes first, since the last may overlap the one before it and must be finished with that.
  Span columns_of(Index pair) const {
    const Index end = p_.columns - 2 * (pairs_ - 1 - pair);
    return {std::max<Index>(end - 2, 0), std::min(end, p_.columns)};
  }
  float* b_of(Index column) const { return b_ + column % 4 * steps_ * kStepWords; }

  // Each group of four products loads new thirds of only a or only b. A third of -1 keeps those that are loaded.
  template <bool TwoRuns, bool TwoColumns>
  void sum(const float* a, const float* left, const float* right) {
    MatrixRegisters<float, V> r;
    const float* const lower = a + steps_ * kStepWords;
    r.clear<0>(), r.clear<1>(), r.clear<2>(), r.clear<3>();
    for (Index at = 0, end = steps_ * kStepWords; at < end; at += kStepWords) {
      const auto add = [&](int a_third, int b_third) SW_LAMBDA {
        const Index i = at + a_third * kWords, j = at + b_third * kWords;
        if (a_third >= 0) r.read<4>(a + i, V);
        if (b_third >= 0) r.read<6>(left + j, V);
        r.add_product<0, 4, 6>();
        if (TwoRuns && a_third < 0) r.add_product<2, 5, 6>();
        if (TwoColumns && b_third >= 0) r.read<7>(right + j, V);
        if (TwoColumns) r.add_product<1, 4, 7>();
        if (TwoRuns && a_third >= 0) r.read<5>(lower + i, V), r.add_product<2, 5, 6>();
        if (TwoRuns && TwoColumns) r.add_product<3, 5, 7>();
        meanwhile();
      };
      add(2, 0), add(1, -1), add(-1, 1), add(0, -1), add(-1, 2), add(-1, 0);
      credit_ += 4;  // A pair of columns takes two splits for each step, and is summed for row_runs_ / 2 pairs of runs.
      if (p_.prefetcher) p_.prefetcher->fetch_some();
    }
    while (unfinished_) finish();
    r.write<0>(sums_[0][0], 2 * V);
    if (TwoColumns) r.write<1>(sums_[0][0] + V, 2 * V);
    if (TwoRuns) r.write<2>(sums_[1][0], 2 * V);
    if (TwoRuns && TwoColumns) r.write<3>(sums_[1][0] + V, 2 * V);
  }

  // The slices are short, so that the processor sees past them to the next products.
  SW_INLINE void meanwhile() {
    if (split_.left) return split();
    if (unfinished_) return finish();
    if (next_a_.run < row_runs_ && next_a_.run < row_run_ + 4) return start_a(), split();
    // The next columns are split at an even pace, since they may come from far away.
    if (credit_ < 0) return;
    credit_ -= row_runs_;
    if (next_b_.run < columns_of(pair_ + 1).end) start_b(), split();
  }

  struct Cursor {
    Index run, step;  // For b, the run is a column.
  };
  Cursor take(Cursor& next) const {
    return std::exchange(next, next.step + 1 < steps_ ? Cursor{next.run, next.step + 1} : Cursor{next.run + 1, 0});
  }

  // The rows of two runs that are still to be split, and the rows to be fetched meanwhile.
  struct Split {
    const float *x, *y;
    const Index *rows, *later;
    Index lead;  // In bytes.
    float* target;
    Index left = 0;
  };

  void split() {
    const Split s = split_;
    SW_EACH(r, kSplitRows) {
      prefetch_far(s.x + s.later[r], s.lead), prefetch_far(s.y + s.later[r], s.lead);
      store_thirds(s.target + r * V, kWords, load(s.x + s.rows[r]), load(s.y + s.rows[r]));
    }
    split_.rows += kSplitRows, split_.later += kSplitRows, split_.target += kSplitRows * V, split_.left -= kSplitRows;
  }
  void drain() {
    while (split_.left) split();
  }

  // Runs that are not whole vectors, or that lie the wrong way, are first copied by `row(half, r)`.
  template <class Row>
  SW_INLINE void start_spare(float* target, Index rows, Row&& row) {
    for (int half = 0; half < 2; ++half)
      for (Index r = 0; r < V; ++r) store(spare_[half] + r * V, r < rows ? row(half, r) : Vec<float>{});
    split_ = {spare_[0], spare_[1], spare_rows_, spare_rows_, 0, target, round_up(rows, kSplitRows)};
  }

  void start_a() {
    const auto [run, step] = take(next_a_);
    const Run rows = rows_[run], *const depths = depths_ + 2 * step;
    float* const target = a_ + (run * steps_ + step) * kStepWords;
    const Index* const a_rows = p_.a_rows + rows.first;
    if (p_.blocks.along == Neighbours::Along::rows) {
      for (int half = 0; half < 2; ++half) {
        const float* cells[V];
        for (Index k = 0; k < V; ++k)
          cells[k] = p_.a + p_.a_depth[depths[half].first + (k < depths[half].count ? k : 0)];
        rows_to_lanes(cells, *a_rows, 1, rows.count, 0, spare_[half], V);
      }
      split_ = {spare_[0], spare_[1], spare_rows_, spare_rows_, 0, target, round_up(rows.count, kSplitRows)};
      if (depths[1].count == V && rows.count == V) return;
      return start_spare(target, rows.count,
                         [&](int half, Index r) { return load_first(spare_[half] + r * V, depths[half].count); });
    }
    const float* const starts[] = {p_.a + p_.a_depth[depths[0].first], p_.a + p_.a_depth[depths[1].first]};
    if (depths[1].count < V || rows.count < V)
      return start_spare(target, rows.count,
                         [&](int half, Index r) { return load_first(starts[half] + a_rows[r], depths[half].count); });
    split_ = {starts[0], starts[1], a_rows, p_.a_rows + std::min(rows.first + 2 * V, p_.rows - V), 0, target, V};
  }

  void start_b() {
    const auto [column, step] = take(next_b_);
    const Run* const depths = depths_ + 2 * step;
    float* const target = b_of(column) + step * kStepWords;
    const float* const b = p_.b + column * p_.b_column;
    const float* const starts[] = {b + depths[0].first * p_.b_depth, b + depths[1].first * p_.b_depth};
    split_ = {starts[0], starts[1], b_rows_, b_rows_, lead_of(column), target, V};
    if (depths[1].count < V)
      start_spare(target, V, [&](int half, Index k) {
        return k < depths[half].count ? load(starts[half] + b_rows_[k]) : Vec<float>{};
      });
  }

  // The bytes from a column of b to the one that is split two later.
  Index lead_of(Index column) const {
    if (column + 2 < p_.columns) return 2 * p_.b_column * 4;
    const Index wrapped = (2 - p_.columns) * p_.b_column;
    if (depth_.end < p_.depth) return (wrapped + depth_.size() * p_.b_depth) * 4;
    if (!p_.b_next) return 0;
    return reinterpret_cast<std::intptr_t>(p_.b_next) - reinterpret_cast<std::intptr_t>(p_.b) +
           (wrapped - depth_.begin * p_.b_depth) * 4;
  }

  // Moves a few rows from `sums_` to c. The last row and a lone column are repeated to fill the registers.
  void finish() {
    unfinished_ -= kFinishRows;
    const Index half = unfinished_ / V, top = unfinished_ % V;
    const Run rows = rows_[summed_.row_run + half];
    if (top >= rows.count) return;
    const Index first = summed_.columns.begin, last = summed_.columns.end - 1;
    const Index overlap = last && last + 1 == p_.columns ? p_.overlap : 0;
    const Index columns[] = {first * p_.c_column, last * p_.c_column - overlap};
    Vec<float> sum[kFinishRows][2];
    Index c_rows[kFinishRows];
    const auto each = [&](auto&& visit) SW_LAMBDA {
      SW_EACH(r, kFinishRows)
        SW_EACH(j, 2) visit(sum[r][j], c_rows[r] + columns[j]);
    };
    const auto read = [&]() SW_LAMBDA {
      Vec<float> all{};
      SW_EACH(r, kFinishRows) {
        const Index row = std::min(top + r, rows.count - 1);
        c_rows[r] = p_.c_rows[rows.first + row * row_period_];
        SW_EACH(j, 2) sum[r][j] = load(sums_[half][row] + j * (last - first) * V);
        all += sum[r][0] + sum[r][1];
      }
      return is_finite(all);
    };
    if (!read())
      mend({rows.first + top * row_period_, std::min(kFinishRows, rows.count - top)}, sums_[half] + top), read();
    const bool finishes = depth_.end == p_.depth;
    float* const c = p_.c;
    const float* const residual = finishes && p_.activation ? p_.residual : nullptr;
    if (accumulates_) each([&](Vec<float>& v, Index at) SW_LAMBDA { v += load(c + at); });
    if (finishes && p_.bias && !p_.accumulate) {
      SW_EACH(r, kFinishRows)
        SW_EACH(j, 2) sum[r][j] += load(p_.bias + (j ? last : first) * V);
    }
    if (residual) each([&](Vec<float>& v, Index at) SW_LAMBDA { v += load(residual + at); });
    if (finishes && p_.activation)
      p_.activation->apply([&](auto&& change) SW_LAMBDA { each([&](Vec<float>& v, Index) SW_LAMBDA { change(v); }); });
    each([&](Vec<float>& v, Index at) SW_LAMBDA { store(c + at, v); });
    if (!p_.c_is_far || last + 1 == p_.columns) return;
    const Index lead = 2 * p_.c_column * 4 + 63;
    each([&](Vec<float>&, Index at) SW_LAMBDA { prefetch_far(c + at, lead); });
    if (residual) each([&](Vec<float>&, Index at) SW_LAMBDA { prefetch_far(residual + at, lead); });
  }

  // An infinity has become NaN, so the register tile replaces each sum that is not finite.
  [[gnu::noinline]] void mend(Run rows, float (*sums)[2 * V]) const {
    Index a_rows[kFinishRows], c_rows[kFinishRows];
    float plain[kFinishRows][2 * V];
    for (Index r = 0; r < rows.count; ++r) a_rows[r] = p_.a_rows[rows.first + r * row_period_], c_rows[r] = r * 2 * V;
    multiply<float>({.rows = rows.count,
                     .depth = depth_.size(),
                     .columns = summed_.columns.size(),
                     .a = p_.a,
                     .a_rows = a_rows,
                     .a_depth = p_.a_depth + depth_.begin,
                     .b = p_.b + depth_.begin * p_.b_depth + summed_.columns.begin * p_.b_column,
                     .b_depth = p_.b_depth,
                     .b_column = p_.b_column,
                     .c = plain[0],
                     .c_rows = c_rows,
                     .c_column = V});
    for (Index r = 0; r < rows.count; ++r)
      for (Index i = 0; i < summed_.columns.size() * V; i += V) {
        const Vec<float> sum = load(sums[r] + i);
        store(sums[r] + i, sum - sum == 0 ? sum : load(plain[r] + i));
      }
  }

  const Product<float>& p_;
  const Index row_period_, depth_period_, pairs_;
  Index row_runs_, steps_;
  Span depth_;
  bool accumulates_;
  Run rows_[tuning::blocks::kRowRuns], depths_[2 * tuning::blocks::kMostSteps + 1];
  float *a_, *b_;  // [run or column][step][third][row]. There is room for all the runs, and for four columns.
  Cursor next_a_, next_b_;
  Index pair_, row_run_, credit_;
  struct {
    Index row_run;
    Span columns;
  } summed_;
  Index unfinished_ = 0;  // Of the rows in `sums_`.
  Split split_;
  Index b_rows_[V], spare_rows_[V];
  alignas(64) float sums_[2][V][2 * V], spare_[2][kWords];
};

}  // namespace

void multiply_blocks(const Product<float>& p) {
  if (p.rows == 0) return;
  const MatrixUnit unit;
  BlockPass pass(p);
  const Index runs = pass.row_runs(), height = round_up(even_piece(runs, tuning::blocks::kRowRuns), 2);
  constexpr Index kMostDepth = std::min(tuning::blocks::kDepth, 2 * kLanes<float> * tuning::blocks::kMostSteps);
  const Index least = pass.step_depth(), block = least * even_piece(ceil_div(p.depth, least), kMostDepth / least);
  LongSum<float> total(ceil_div(p.depth, block));
  for (Index done = 0; done * block < p.depth; ++done) {
    const bool accumulates =
        total.accumulates(done, [&](auto&& visit) { p.for_each_sum(visit); }) || (p.accumulate && done == 0);
    for (Index i = 0; i * height < runs; ++i)
      pass.run(piece(i, height, runs), piece(done, block, p.depth), accumulates);
  }
}

}  // namespace stridewise

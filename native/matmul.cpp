// The matrix product, on the convolutions' register tile and thread pool.
#include "matmul.h"

#include <bit>

#include "fused/fused.h"
#include "runtime/memory.h"
#include "runtime/threads.h"
#include "tiles/block_product.h"
#include "tiles/grid.h"
#include "tiles/long_sum.h"
#include "tiles/transpose.h"

namespace stridewise {
namespace {

template <class T>
class Matmul final : public Kernel {
  static constexpr Index V = kLanes<T>;

 public:
  Matmul(const MatmulProblem& m, Index a_pitch, const Options& options) : m_(m), a_pitch_(a_pitch) {
    const Index vectors = ceil_div(m.columns, V);
    threads_ = threads_for(
        double(m.batch) * m.depth * vectors * (m.rows / tuning::kMultiplyAddsPerCycle + tuning::packing::kCycles),
        options.threads);
    // A transposed a must give the same bits, so its higher cost is left out.
    const bool in_blocks =
        blocks_factor(allowed_blocks(m.element, options), Neighbours::in_depth(true), m.rows, m.depth, vectors) < 1;
    cut_depth(options);
    if (in_blocks) {
      const BlockShare share(m.batch * chunks_, m.rows, vectors, threads_);
      blocks_ = m.a_transposed ? Neighbours::in_rows(true) : Neighbours::in_depth(true);
      rows_ = share.rows, columns_ = V * round_up(even_piece(share.columns, tuning::blocks::kPackedColumns), 2);
      depth_ = std::min(chunk_depth_, round_up(even_piece(chunk_depth_, tuning::blocks::kPackedDepth), 2 * V));
    } else {
      split_work();
    }
    constexpr Index bytes = sizeof(T);
    algorithm = in_blocks ? "matmul-blocks" : "matmul";
    input_bytes = {m.batch * m.rows * m.depth * bytes, m.batch * m.depth * m.columns * bytes};
    output_bytes = {m.batch * m.rows * m.columns * bytes};
  }

  void run(void* const* buffers) const override {
    const Index row_blocks = ceil_div(m_.rows, rows_), column_blocks = ceil_div(m_.columns, columns_);
    const Block partials(chunks_ > 1 ? chunks_ * output_bytes[0] : 0);
    void* const sums[] = {chunks_ > 1 ? partials.data() : buffers[2], buffers[2]};
    parallel_for(tasks(), threads_, [&](Index task) {
      const Index part = task / column_blocks / row_blocks, item = part % m_.batch;
      run_block(static_cast<const T*>(buffers[0]) + item * m_.rows * m_.depth,
                static_cast<const T*>(buffers[1]) + item * m_.depth * m_.columns,
                static_cast<T*>(sums[0]) + part * m_.rows * m_.columns,
                piece(task / column_blocks % row_blocks, rows_, m_.rows),
                piece(part / m_.batch, chunk_depth_, m_.depth), piece(task % column_blocks, columns_, m_.columns));
    });
    if (chunks_ > 1) chunk_sum_->run(sums);
  }

 private:
  // Threads that shared out a small result would each pack most of both factors. So a deep product, such as a weight
  // gradient, is summed in chunks. These depend on the shapes alone.
  void cut_depth(const Options& options) {
    using namespace tuning::matmul;
    const Index results = m_.batch * m_.rows * m_.columns;
    const Index wanted = std::min({m_.depth / kLeastChunkDepth, kMostPartialSums / results, kMostChunks});
    chunks_ = Index(std::bit_floor(std::uint64_t(std::max<Index>(wanted, 1))));
    chunk_depth_ = ceil_div(m_.depth, chunks_);
    if (chunks_ > 1) chunk_sum_ = plan_sum({m_.element, 1, chunks_, results, 1}, false, options);
  }

  void split_work() {
    using namespace tuning::matmul;
    rows_ = even_piece(m_.rows, kBlockRows), depth_ = even_piece(chunk_depth_, kBlockDepth);
    const Index panel_bytes = m_.a_transposed ? transposed_panel_bytes() : tuning::product::kPanelBytes;
    columns_ = round_up(even_piece(m_.columns, panel_bytes / Index(sizeof(T))), kTileColumns * V);
    while (tasks() < tuning::threads::kFewTasks * threads_ && tasks() % threads_) {
      if (columns_ > kTileColumns * V && (columns_ >= rows_ || rows_ <= kFewRows))
        columns_ = round_up(columns_ / 2, kTileColumns * V);
      else if (rows_ > kFewestRows)
        rows_ = ceil_div(rows_, 2);
      else
        break;
    }
  }

  Index tasks() const { return m_.batch * chunks_ * ceil_div(m_.rows, rows_) * ceil_div(m_.columns, columns_); }

  void run_block(const T* a, const T* b, T* c, Span rows, Span terms, Span columns) const {
    const Index vectors = ceil_div(columns.size(), V);
    const Index panel = odd_lines<T>(depth_ * V);
    const bool ragged = columns.size() % V;
    // With few rows, each vector of b is used too seldom to be worth packing.
    const bool b_in_place = !m_.b_transposed && !ragged && rows.size() <= tile_rows(kTileColumns);
    Scratch scratch;
    T* const a_packed = scratch.take<T>(m_.a_transposed ? ceil_div(rows.size(), V) * panel : 0);
    T* const b_packed = scratch.take<T>(b_in_place ? 0 : vectors * panel);
    T* const c_padded = scratch.take<T>(ragged ? rows.size() * vectors * V : 0);
    const auto multiples = [&](Index count, Index stride) {
      Index* const offsets = scratch.take<Index>(count);
      for (Index i = 0; i < count; ++i) offsets[i] = i * stride;
      return offsets;
    };
    Index* const a_rows = multiples(rows.size(), a_pitch_);
    for (Index r = 0; m_.a_transposed && r < rows.size(); ++r) a_rows[r] = r / V * panel + r % V;
    Product<T> p{.rows = rows.size(),
                 .depth = 0,
                 .columns = vectors,
                 .a = a_packed,
                 .a_rows = a_rows,
                 .a_depth = multiples(depth_, m_.a_transposed ? V : 1),
                 .b = b_packed,
                 .b_depth = b_in_place ? m_.columns : V,
                 .b_column = b_in_place ? V : panel,
                 .c = ragged ? c_padded : c + rows.begin * m_.columns + columns.begin,
                 .c_rows = multiples(rows.size(), ragged ? vectors * V : m_.columns),
                 .c_column = V,
                 .c_is_far = !ragged,
                 .blocks = blocks_};
    LongSum<T> sum(ceil_div(terms.size(), depth_));
    for (Index k = terms.begin, block = 0; k < terms.end; k += depth_, ++block) {
      p.accumulate = sum.accumulates(block, [&](auto&& visit) { p.for_each_sum(visit); });
      p.depth = std::min(depth_, terms.end - k);
      if (m_.a_transposed)
        pack_rows(a, a_pitch_, {k, k + p.depth}, rows, a_packed, panel);
      else
        p.a = a + rows.begin * a_pitch_ + k;
      if (b_in_place)
        p.b = b + k * m_.columns + columns.begin;
      else
        pack(b, {k, k + p.depth}, columns, b_packed, panel);
      multiply(p);
    }
    for (Index r = 0; ragged && r < rows.size(); ++r)
      std::copy_n(c_padded + r * vectors * V, columns.size(), c + (rows.begin + r) * m_.columns + columns.begin);
  }

  void pack(const T* b, Span depth, Span columns, T* packed, Index panel) const {
    if (m_.b_transposed) {
      for (Index j = columns.begin; j < columns.end; j += V, packed += panel)
        rows_to_lanes(EvenRows(b + j * m_.depth, m_.depth, columns.end - j).rows, depth.begin, 1, depth.size(), 0,
                      packed, V);
      return;
    }
    pack_rows(b, m_.columns, depth, columns, packed, panel);
  }

  // Each vector's worth of `columns` becomes a panel, in which the rows follow one another.
  static void pack_rows(const T* matrix, Index pitch, Span rows, Span columns, T* packed, Index panel) {
    const T* const end = matrix + (rows.end - 1) * pitch + columns.end;
    for (Index k = rows.begin; k < rows.end; ++k, packed += V)
      for (Index j = 0; j * V < columns.size(); ++j) {
        const T* const source = matrix + k * pitch + columns.begin + j * V;
        prefetch(source, tuning::matmul::kRowsAhead * pitch * Index(sizeof(T)));
        store(packed + j * panel, load_some(source, columns.size() - j * V, end));
      }
  }

  MatmulProblem m_;
  Index a_pitch_;
  int threads_;
  Index rows_, depth_, columns_;
  Index chunks_, chunk_depth_;
  KernelPtr chunk_sum_;
  Neighbours blocks_;
};

}  // namespace

KernelPtr plan_matmul(const MatmulProblem& problem, const Options& options) {
  return plan_pitched_matmul(problem, problem.a_transposed ? problem.rows : problem.depth, options);
}

KernelPtr plan_pitched_matmul(const MatmulProblem& problem, Index a_pitch, const Options& options) {
  return with_float(problem.element, [&]<class T>(T) -> KernelPtr {
    return arithmetic(std::make_shared<Matmul<T>>(problem, a_pitch, options), options);
  });
}

}  // namespace stridewise

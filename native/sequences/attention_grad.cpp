// Attention's backward pass. It computes each tile's weights again, from the peak and the sum that were saved.
#include "fused/fused.h"
#include "runtime/threads.h"
#include "sequences/scores.h"

namespace stridewise {
namespace {

template <class T>
class AttentionGrad final : public Kernel {
  static constexpr Index V = kLanes<T>;

 public:
  AttentionGrad(const AttentionProblem& problem, const Options& options) : p_(problem) {
    using namespace tuning::attention;
    algorithm = "attention-grad";
    input_bytes = input_bytes_of(p_);
    output_bytes.assign(input_bytes.begin(), input_bytes.begin() + 3);
    const std::vector<Index> results = result_bytes_of(p_);
    for (const Index bytes : {results[0], results[0], results[1]}) input_bytes.push_back(bytes);
    const Index heads = p_.heads, queries = p_.group * p_.queries;
    tile_queries_ = even_tile<T>(queries, kGradTileQueries), tiles_ = ceil_div(queries, tile_queries_);
    block_keys_ = std::min(p_.keys, kGradBlockKeyBytes / Index(sizeof(T)));
    const double products = double(heads * ceil_div(queries, V)) * double(p_.keys * (p_.depth + p_.value_depth));
    threads_ = threads_for(2 * products, options.threads);
    // The parts of a head add up their own dk and dv, so their number must not depend on the threads.
    parts_ = std::min(tiles_, ceil_div(kFewestGradTasks, heads));
    for (Index i = 0; i < 2 && parts_ > 1; ++i)
      part_sums_[i] = plan_sum({p_.element, 1, parts_, output_bytes[1 + i] / Index(sizeof(T)), 1}, false, options);
  }

  void run(void* const* buffers) const override {
    void* const* const results = buffers + input_bytes.size();
    Block parts[2];
    for (Index i = 0; i < 2 && parts_ > 1; ++i) parts[i] = Block(parts_ * output_bytes[1 + i]);
    parallel_for(p_.heads * parts_, threads_, [&](Index task) {
      const auto target = [&](Index i) {
        return static_cast<T*>(parts_ > 1 ? parts[i].data() + task % parts_ * output_bytes[1 + i] : results[1 + i]);
      };
      run_part(buffers, task / parts_, task % parts_, target(0), target(1));
    });
    for (Index i = 0; i < 2 && parts_ > 1; ++i) {
      void* const arrays[] = {parts[i].data(), results[1 + i]};
      part_sums_[i]->run(arrays);
    }
  }

 private:
  // Rows of sums, padded to whole vectors, to which products add.
  struct Sums {
    Sums(Scratch& scratch, Index rows, Index depth, Index most_at_once)
        : depth(depth),
          pitch(round_up(depth, V)),
          data(scratch.take<T>(rows * pitch)),
          offsets(multiples(scratch, most_at_once, pitch)) {
      clear(rows);
    }

    void clear(Index rows) const { std::fill_n(data, rows * pitch, T(0)); }

    void add(Span rows, const T* a, const Index* a_rows, const Index* a_depth, Index terms, Panels<T> b) const {
      Product<T> product{.rows = rows.size(),
                         .depth = terms,
                         .columns = pitch / V,
                         .a = a,
                         .a_rows = a_rows,
                         .a_depth = a_depth,
                         .c = data + rows.begin * pitch,
                         .c_rows = offsets,
                         .c_column = V,
                         .accumulate = true};
      b.set_as_b(product);
      multiply(product);
    }

    void give(Index row, T* target, T factor) const { store_row(target, data + row * pitch, depth, factor); }

    Index depth, pitch;
    T* data;
    const Index* offsets;
  };

  // The rows of q or dy for a tile's queries, in both forms that its products read.
  struct QueryRows {
    QueryRows(Scratch& scratch, Index most, Index depth)
        : depth(depth),
          transposed(scratch.take<T>(Panels<T>::size_for(depth, most))),
          plain(scratch.take<T>(Panels<T>::size_for(most, depth))),
          rows(Panels<T>::packed(plain, most)) {}

    void fill(const ScoreTile<T>& tile, const T* array, const Index* offsets, T lane_factor) {
      lanes = tile.to_lanes(transposed, array, offsets, depth, lane_factor);
      for (Index i = 0; i < tile.queries; ++i) load_row(plain + i * V, array + offsets[i], depth, rows.column_step);
    }

    Index depth;
    T *transposed, *plain;
    Panels<T> rows, lanes{};
  };

  KeyRows<T> packed(Scratch& scratch, const T* matrix, Index pitch, Index depth) const {
    T* const panels = scratch.take<T>(Panels<T>::size_for(p_.keys, depth));
    return {scratch, pack_panels(panels, matrix, pitch, p_.keys, depth), depth, block_keys_};
  }

  static T dot(const T* a, const T* b, Index count) {
    Vec<T> sum{};
    for (Index i = 0; i < count; i += V)
      sum += load_some(a + i, count - i, a + count) * load_some(b + i, count - i, b + count);
    return sum_lanes<T>(sum);
  }

  void run_part(void* const* buffers, Index head, Index part, T* all_dk, T* all_dv) const {
    T* const* const inputs = reinterpret_cast<T* const*>(buffers);
    T* const* const results = inputs + input_bytes.size();
    const T *const all_dy = results[-3], *const y = results[-2], *const workspace = results[-1];
    Scratch scratch;
    ScoreTile<T> tile(p_, buffers + 3, scratch, tile_queries_, block_keys_, true);
    const KeyRows<T> k = packed(scratch, inputs[1] + p_.k.start(head), p_.k.row, p_.depth);
    const KeyRows<T> v = packed(scratch, inputs[2] + p_.v.start(head), p_.v.row, p_.value_depth);
    const Sums dq(scratch, tile_queries_, p_.depth, tile_queries_), dk(scratch, p_.keys, p_.depth, block_keys_),
        dv(scratch, p_.keys, p_.value_depth, block_keys_);
    QueryRows q(scratch, tile_queries_, p_.depth), dy(scratch, tile_queries_, p_.value_depth);
    const Index lanes = round_up(tile_queries_, V);
    T *const peaks = scratch.take<T>(lanes), *const shares = scratch.take<T>(lanes),
             *const means = scratch.take<T>(lanes);
    T* const d_scores = scratch.take<T>(lanes / V * tile.step);

    for (Index t = part; t < tiles_; t += parts_) {
      tile.cover(head, piece(t, tile_queries_, p_.group * p_.queries));
      q.fill(tile, inputs[0], tile.q_rows, tile.query_factor()), dy.fill(tile, all_dy, tile.y_rows, 1);
      for (Index i = 0; i < tile.vectors * V; ++i) {
        const Index query = std::min(i, tile.queries - 1), row = tile.y_rows[query];
        peaks[i] = workspace[tile.workspace_offset(query)], shares[i] = workspace[tile.workspace_offset(query) + 1];
        means[i] = dot(all_dy + row, y + row, p_.value_depth);  // The weighted mean of the weights' gradients.
      }
      const Index block = even_piece(tile.visible.size(), block_keys_);
      for (Index first = tile.visible.begin; first < tile.visible.end; first += block) {
        const Span keys{first, std::min(first + block, tile.visible.end)};
        tile.score(k, keys, q.lanes);
        tile.multiply_keys(d_scores, v, keys, dy.lanes);
        for (Index j = 0; j < tile.vectors; ++j) {
          tile.exponentiate(j, keys.size(), load(peaks + j * V), load(shares + j * V));
          const Vec<T> mean = load(means + j * V);
          const T *const weights = tile.scores, *const slopes = tile.slopes;
          for (Index i = j * tile.step, end = i + keys.size() * V; i < end; i += V) {
            const Vec<T> gradient = load(weights + i) * (load(d_scores + i) - mean);
            store(d_scores + i, slopes ? gradient * load(slopes + i) : gradient);
          }
        }
        dv.add(keys, tile.scores, tile.key_offsets, tile.query_offsets, tile.queries, dy.rows);
        dk.add(keys, d_scores, tile.key_offsets, tile.query_offsets, tile.queries, q.rows);
        dq.add({0, tile.queries}, d_scores, tile.query_offsets, tile.key_offsets, keys.size(), k.matrix.from(first));
      }
      for (Index i = 0; i < tile.queries; ++i) dq.give(i, results[0] + tile.q_rows[i], T(p_.scale));
      dq.clear(tile.queries);
    }
    T *const own_dk = all_dk + p_.k.start(head), *const own_dv = all_dv + p_.v.start(head);
    for (Index key = 0; key < p_.keys; ++key) {
      dk.give(key, own_dk + key * p_.k.row, T(p_.scale));
      dv.give(key, own_dv + key * p_.v.row, 1);
    }
  }

  AttentionProblem p_;
  int threads_;
  Index tile_queries_, tiles_, block_keys_, parts_;
  KernelPtr part_sums_[2];
};

}  // namespace

KernelPtr plan_attention_grad(const AttentionProblem& problem, const Options& options) {
  return with_float(problem.element, [&]<class T>(T) -> KernelPtr {
    return arithmetic(std::make_shared<AttentionGrad<T>>(problem, options), options);
  });
}

}  // namespace stridewise

// Attention in tiles. Each query keeps the highest score so far and its weights' sum, and rescales what it has
// gathered when a block of keys raises that peak. So the scores never leave the cache.
#include <limits>

#include "runtime/threads.h"
#include "sequences/functions.h"
#include "sequences/scores.h"

namespace stridewise {
namespace {

template <class T>
class Attention final : public Kernel {
  static constexpr Index V = kLanes<T>;

 public:
  Attention(const AttentionProblem& problem, bool saves, int threads) : p_(problem), saves_(saves) {
    using namespace tuning::attention;
    algorithm = "attention";
    input_bytes = input_bytes_of(p_), output_bytes = result_bytes_of(p_);
    if (!saves) output_bytes.pop_back();
    const Index heads = p_.heads, queries = p_.group * p_.queries;
    tile_queries_ = even_tile<T>(queries, kTileQueries), tiles_ = ceil_div(queries, tile_queries_);
    block_keys_ = std::min(p_.keys, kBlockKeyBytes / Index(sizeof(T)));
    threads_ =
        threads_for(double(heads * ceil_div(queries, V)) * double(p_.keys * (p_.depth + p_.value_depth)), threads);
    const bool is_even = heads % threads_ == 0 || heads >= tuning::threads::kBalancedTasks * threads_;
    parts_ = is_even ? 1 : std::min<Index>(tiles_, threads_);
  }

  void run(void* const* buffers) const override {
    parallel_for(p_.heads * parts_, threads_, [&](Index task) { run_part(buffers, task / parts_, task % parts_); });
  }

 private:
  // Packing pays once several tiles read a matrix. A product needs it where the rows are not whole vectors.
  Panels<T> keyed(Scratch& scratch, const T* matrix, Index pitch, Index depth, bool is_b) const {
    if (tiles_ <= parts_ && !(is_b && (depth % V || tile_queries_ > tile_rows(kTileColumns))))
      return {matrix, pitch, V};
    return pack_panels(scratch.take<T>(Panels<T>::size_for(p_.keys, depth)), matrix, pitch, p_.keys, depth);
  }

  // The parts take a head's tiles in turn, since under a causal mask the later ones are longer.
  void run_part(void* const* buffers, Index head, Index part) const {
    const auto input = [&](Index i) { return static_cast<const T*>(buffers[i]); };
    T* const* const results = reinterpret_cast<T* const*>(buffers) + input_bytes.size();
    Scratch scratch;
    ScoreTile<T> tile(p_, buffers + 3, scratch, tile_queries_, block_keys_, false);
    const KeyRows<T> k(scratch, keyed(scratch, input(1) + p_.k.start(head), p_.k.row, p_.depth, false), p_.depth,
                       block_keys_);
    const Panels<T> v = keyed(scratch, input(2) + p_.v.start(head), p_.v.row, p_.value_depth, true);
    const Index lanes = round_up(tile_queries_, V), pitch = round_up(p_.value_depth, V);
    T* const q_lanes = scratch.take<T>(Panels<T>::size_for(p_.depth, lanes));
    const Running running{scratch.take<T>(lanes), scratch.take<T>(lanes), scratch.take<T>(lanes * pitch), pitch};
    Product<T> gather{.columns = pitch / V,
                      .a = tile.scores,
                      .a_rows = tile.query_offsets,
                      .a_depth = tile.key_offsets,
                      .c = running.values,
                      .c_rows = multiples(scratch, tile_queries_, pitch),
                      .c_column = V};
    for (Index t = part; t < tiles_; t += parts_) {
      tile.cover(head, piece(t, tile_queries_, p_.group * p_.queries));
      const Panels<T> q = tile.to_lanes(q_lanes, input(0), tile.q_rows, p_.depth, tile.query_factor());
      // A finite peak leaves a hidden score at -inf when it is subtracted.
      std::fill_n(running.peaks, lanes, std::numeric_limits<T>::lowest());
      std::fill_n(running.sums, lanes, T(0));
      const Index block = even_piece(tile.visible.size(), block_keys_);
      for (Index first = tile.visible.begin; first < tile.visible.end; first += block) {
        const Span keys{first, std::min(first + block, tile.visible.end)};
        gather.rows = tile.queries, gather.depth = keys.size(), gather.accumulate = first > tile.visible.begin;
        tile.score(k, keys, q);
        for (Index j = 0; j < tile.vectors; ++j) weigh(tile, j, keys.size(), running, gather.accumulate);
        v.from(first).set_as_b(gather);
        multiply(gather);
      }
      for (Index i = 0; i < tile.queries; ++i) {
        T* const y = results[0] + tile.y_rows[i];
        const T share = running.sums[i] == 0 ? 0 : 1 / running.sums[i];
        if (share == 0)
          std::fill_n(y, p_.value_depth, T(p_.fill));
        else
          store_row(y, running.values + i * pitch, p_.value_depth, share);
        if (!saves_) continue;
        T* const saved = results[1] + tile.workspace_offset(i);
        saved[0] = running.peaks[i], saved[1] = share;
      }
    }
  }

  // For each query of a tile. `values` has a row for each.
  struct Running {
    T *peaks, *sums, *values;
    Index pitch;
  };

  // Turns one vector of queries' scores into weights. With `rescales`, they have gathered values before.
  static void weigh(ScoreTile<T>& tile, Index vector, Index keys, const Running& running, bool rescales) {
    using B = Bundle<T>;
    const Index first = vector * V;
    const Vec<T> old_peak = load(running.peaks + first);
    Vec<T> a = old_peak, b = a, c = a, d = a;
    for (const T *score = tile.scores + vector * tile.step, *const end = score + keys * V; score < end;
         score += B::kSize) {
      const B four = B::from(score);
      a = at_least(a, four.a), b = at_least(b, four.b), c = at_least(c, four.c), d = at_least(d, four.d);
    }
    const Vec<T> peak = at_least(at_least(a, b), at_least(c, d));
    store(running.peaks + first, peak);
    Vec<T> sum = load(running.sums + first);
    if (rescales && any(peak != old_peak)) {
      T factors[B::kSize] = {};
      store(factors, old_peak - peak);
      kExp<T>(factors, B::kSize);
      sum *= load(factors);
      for (Index l = 0; l < std::min(V, tile.queries - first); ++l) {
        T* const row = running.values + (first + l) * running.pitch;
        store_row(row, row, running.pitch, factors[l]);
      }
    }
    store(running.sums + first, sum + tile.exponentiate(vector, keys, peak, splat(T(1))));
  }

  AttentionProblem p_;
  bool saves_;
  int threads_;
  Index tile_queries_, tiles_, block_keys_, parts_;
};

}  // namespace

KernelPtr plan_attention(const AttentionProblem& problem, bool saves, const Options& options) {
  return with_float(problem.element, [&]<class T>(T) -> KernelPtr {
    return arithmetic(std::make_shared<Attention<T>>(problem, saves, options.threads), options);
  });
}

}  // namespace stridewise

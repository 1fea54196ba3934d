// What attention's two passes share: a tile of queries, and its scores against one block of keys after another.
//
// Each query has a lane, so the softmax needs no sum across lanes, and the keys are read as they lie. The heads that
// share their keys fill lanes together, which is what keeps them busy when each has only one query.
#pragma once

#include "sequences/panels.h"
#include "sequences/sequences.h"
#include "tiles/grid.h"

namespace stridewise {

// The bytes of the inputs, and of y and the workspace.
std::vector<Index> input_bytes_of(const AttentionProblem&);
std::vector<Index> result_bytes_of(const AttentionProblem&);

// The queries in each tile: whole vectors, and `usual` or fewer, unless one more vector spares a second tile.
template <class T>
Index even_tile(Index queries, Index usual) {
  return queries <= usual + kLanes<T> ? queries : round_up(even_piece(queries, usual), kLanes<T>);
}

// A matrix with a row for each key, read as a product's a.
template <class T>
struct KeyRows {
  KeyRows(Scratch&, Panels<T> matrix, Index depth, Index most_keys);

  Panels<T> matrix;
  Index depth;
  const Index *rows, *columns;
};

// The tile's arrays are [vector of queries][key][lane], with `step` between the vectors.
template <class T>
class ScoreTile {
 public:
  static constexpr Index V = kLanes<T>;

  // With `keeps_slopes`, a cap's derivative is kept too.
  ScoreTile(const AttentionProblem&, void* const* masks, Scratch&, Index most_queries, Index most_keys,
            bool keeps_slopes);

  // Takes on some queries of one head of the keys. They are counted through the group's heads, then the positions.
  void cover(Index head, Span queries);

  // Where each query's row starts in an array like q.
  void list_rows(const Matrices&, Index* rows) const;
  Index workspace_offset(Index query) const { return 2 * (heads_[query] * p_.queries + positions_[query]); }

  // The queries' rows of an array, times `factor`, with a lane for each query.
  Panels<T> to_lanes(T* packed, const T* array, const Index* rows, Index depth, T factor) const;

  // target = each key's row times each query's lane
  void multiply_keys(T* target, const KeyRows<T>&, Span keys, Panels<T> lanes) const;

  // Fills `scores`, with -inf for what is hidden, up to a whole number of bundles. `lanes` are q times `query_factor`.
  void score(const KeyRows<T>& k, Span keys, Panels<T> lanes);
  T query_factor() const { return T(p_.softcap ? p_.scale / p_.softcap : p_.scale); }

  // Replaces a vector of queries' scores by exp(score - peak) * factor, and gives their sum.
  Vec<T> exponentiate(Index vector, Index keys, Vec<T> peak, Vec<T> factor);

  Index queries = 0, vectors = 0, step;
  Span visible{};  // No query of the tile sees another key.
  T *scores, *slopes;
  Index *q_rows, *y_rows;
  const Index *query_offsets, *key_offsets;  // In the tile's arrays.

 private:
  struct Mask {
    const void* data;
    bool is_boolean;
    Index key_step, *rows;

    bool hides(Index query, Index key) const;
  };

  void trim_to(const Mask&);
  void apply_mask(const Mask&, Span keys);
  void apply_window(Span keys);

  const AttentionProblem& p_;
  Mask* masks_;
  Index *heads_, *positions_;
  T *bias_rows_, *bias_;
};

}  // namespace stridewise

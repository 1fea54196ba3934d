#include "sequences/scores.h"

#include <limits>
#include <numbers>

#include "sequences/functions.h"
#include "fused/map.h"

namespace stridewise {
namespace {

template <class T>
constexpr T kHidden = -std::numeric_limits<T>::infinity();

constexpr Index kBundleVectors = Bundle<float>::kSize / kLanes<float>;

}  // namespace

std::vector<Index> input_bytes_of(const AttentionProblem& p) {
  const Index size = size_of(p.element);
  std::vector<Index> bytes{p.q.elements * size, p.k.elements * size, p.v.elements * size};
  for (const AttentionMask& mask : p.masks) bytes.push_back(mask.cells.elements * (mask.is_boolean ? 1 : size));
  return bytes;
}

std::vector<Index> result_bytes_of(const AttentionProblem& p) {
  const Index column = p.heads * p.group * p.queries * size_of(p.element);
  return {column * p.value_depth, column * 2};
}

template <class T>
KeyRows<T>::KeyRows(Scratch& scratch, Panels<T> matrix, Index depth, Index most_keys)
    : matrix(matrix), depth(depth), rows(multiples(scratch, most_keys, matrix.row_step)) {
  Index* const offsets = scratch.take<Index>(depth);
  for (Index d = 0; d < depth; ++d) offsets[d] = d / kLanes<T> * matrix.column_step + d % kLanes<T>;
  columns = offsets;
}

template <class T>
ScoreTile<T>::ScoreTile(const AttentionProblem& problem, void* const* masks, Scratch& scratch, Index most_queries,
                        Index most_keys, bool keeps_slopes)
    : step(Panels<T>::step_for(round_up(most_keys, kBundleVectors))), p_(problem) {
  const Index size = ceil_div(most_queries, V) * step;
  scores = scratch.take<T>(size);
  slopes = keeps_slopes && p_.softcap ? scratch.take<T>(size) : nullptr;
  Index* const offsets = scratch.take<Index>(most_queries);
  for (Index i = 0; i < most_queries; ++i) offsets[i] = i / V * step + i % V;
  query_offsets = offsets, key_offsets = multiples(scratch, most_keys, V);
  for (Index** table : {&heads_, &positions_, &q_rows, &y_rows}) *table = scratch.take<Index>(most_queries);
  bias_rows_ = scratch.take<T>(step), bias_ = scratch.take<T>(step);
  masks_ = scratch.take<Mask>(std::ssize(p_.masks));
  for (Index m = 0; m < std::ssize(p_.masks); ++m)
    masks_[m] = {masks[m], p_.masks[m].is_boolean, p_.masks[m].cells.column, scratch.take<Index>(most_queries)};
}

template <class T>
void ScoreTile<T>::cover(Index head, Span span) {
  queries = span.size(), vectors = ceil_div(queries, V);
  for (Index i = 0, position = span.begin / p_.group, member = span.begin % p_.group; i < queries; ++i) {
    heads_[i] = head * p_.group + member, positions_[i] = position;
    if (++member == p_.group) member = 0, ++position;
  }
  list_rows(p_.q, q_rows), list_rows(p_.y, y_rows);
  visible.begin = std::clamp<Index>(positions_[0] + p_.first, 0, p_.keys);
  visible.end = std::clamp(positions_[queries - 1] + p_.last + 1, visible.begin, p_.keys);
  for (Index m = 0; m < std::ssize(p_.masks); ++m) list_rows(p_.masks[m].cells, masks_[m].rows), trim_to(masks_[m]);
}

template <class T>
void ScoreTile<T>::list_rows(const Matrices& matrices, Index* rows) const {
  for (Index i = 0; i < queries; ++i)
    rows[i] = i < p_.group ? matrices.start(heads_[i]) + positions_[i] * matrices.row : rows[i - p_.group] + matrices.row;
}

template <class T>
bool ScoreTile<T>::Mask::hides(Index query, Index key) const {
  const Index offset = rows[query] + key * key_step;
  return is_boolean ? !static_cast<const std::uint8_t*>(data)[offset] : static_cast<const T*>(data)[offset] == kHidden<T>;
}

// Padding, and a causal mask that is spelled out, then cost no products.
template <class T>
void ScoreTile<T>::trim_to(const Mask& mask) {
  Index begin = visible.end, end = visible.begin;
  for (Index i = queries - 1; i >= 0; --i) {
    if (i + 1 < queries && mask.rows[i] == mask.rows[i + 1]) continue;
    Index first = visible.begin, past = visible.end;
    while (first < begin && mask.hides(i, first)) ++first;
    while (past > end && mask.hides(i, past - 1)) --past;
    begin = first, end = past;
  }
  visible = {begin, std::max(begin, end)};
}

template <class T>
Panels<T> ScoreTile<T>::to_lanes(T* packed, const T* array, const Index* offsets, Index depth, T factor) const {
  const Panels<T> lanes = Panels<T>::packed(packed, depth);
  for (Index first = 0; first < queries; first += V, packed += lanes.column_step) {
    const Index count = std::min(V, queries - first);
    const T* rows[V];
    for (Index l = 0; l < count; ++l) rows[l] = array + offsets[first + l];
    transpose_rows(packed, rows, count, depth);
    store_row(packed, packed, depth * V, factor);
  }
  return lanes;
}

template <class T>
void ScoreTile<T>::multiply_keys(T* target, const KeyRows<T>& matrix, Span keys, Panels<T> lanes) const {
  Product<T> product{.rows = keys.size(),
                     .depth = matrix.depth,
                     .columns = vectors,
                     .a = matrix.matrix.from(keys.begin).data,
                     .a_rows = matrix.rows,
                     .a_depth = matrix.columns,
                     .c = target,
                     .c_rows = key_offsets,
                     .c_column = step};
  lanes.set_as_b(product);
  multiply(product);
}

template <class T>
void ScoreTile<T>::score(const KeyRows<T>& k, Span keys, Panels<T> lanes) {
  multiply_keys(scores, k, keys, lanes);
  const Index count = keys.size() * V, padded = round_up(count, Bundle<T>::kSize);
  for (Index j = 0; j < vectors; ++j) {
    T* const panel = scores + j * step;
    if (p_.softcap) {
      kTanh<T>(panel, padded);
      for (Index i = 0; slopes && i < count; i += V) store(slopes + j * step + i, 1 - load(panel + i) * load(panel + i));
      store_row(panel, panel, count, T(p_.softcap));
    }
    for (Index i = count; i < padded; i += V) store(panel + i, splat(kHidden<T>));
  }
  for (Index m = 0; m < std::ssize(p_.masks); ++m) apply_mask(masks_[m], keys);
  apply_window(keys);
}

// A hidden key's score is replaced, so that it does not matter if it is NaN.
template <class T>
void ScoreTile<T>::apply_mask(const Mask& mask, Span keys) {
  const Index count = keys.size(), key_step = mask.key_step;
  const auto bias_row = [&](Index query, T* converted) -> const T* {
    const Index offset = mask.rows[query] + keys.begin * key_step;
    const std::uint8_t* const flags = static_cast<const std::uint8_t*>(mask.data) + offset;
    if (!mask.is_boolean) {
      const T* const given = static_cast<const T*>(mask.data) + offset;
      return key_step ? given : std::fill_n(converted, count, *given) - count;
    }
    Index key = 0;
    for (; key_step && key + V <= count; key += V)
      store(converted + key, load_as<IntLike<T>>(flags + key) == 0 ? splat(kHidden<T>) : Vec<T>{});
    for (; key < count; ++key) converted[key] = flags[key * key_step] ? 0 : kHidden<T>;
    return converted;
  };
  const auto add = [](T* score, Vec<T> bias) SW_LAMBDA { store(score, bias == kHidden<T> ? bias : load(score) + bias); };
  if (std::count(mask.rows, mask.rows + queries, mask.rows[0]) == queries) {
    const T* const shared = bias_row(0, bias_rows_);
    for (Index key = 0; key < count; ++key)
      for (Index j = 0; shared[key] != 0 && j < vectors; ++j) add(scores + j * step + key * V, splat(shared[key]));
    return;
  }
  for (Index j = 0; j < vectors; ++j) {
    const Index lanes = std::min(V, queries - j * V);
    const T* rows[V];
    for (Index l = 0; l < lanes; ++l) rows[l] = bias_row(j * V + l, bias_rows_ + l * count);
    transpose_rows(bias_, rows, lanes, count);
    for (Index i = 0; i < count * V; i += V) add(scores + j * step + i, load(bias_ + i));
  }
}

template <class T>
void ScoreTile<T>::apply_window(Span keys) {
  const Index count = keys.size();
  if (positions_[queries - 1] + p_.first <= keys.begin && positions_[0] + p_.last >= keys.end - 1) return;
  for (Index j = 0; j < vectors; ++j) {
    T firsts[V], lasts[V];
    for (Index l = 0; l < V; ++l) {
      const Index position = positions_[std::min(j * V + l, queries - 1)] - keys.begin;
      firsts[l] = T(position + p_.first), lasts[l] = T(position + p_.last);
    }
    const Vec<T> first = load(firsts), last = load(lasts), hidden = splat(kHidden<T>);
    Vec<T> key{};
    for (T *score = scores + j * step, *const end = score + count * V; score < end; score += V, key += 1)
      store(score, key < first ? hidden : key > last ? hidden : load(score));
  }
}

template <class T>
Vec<T> ScoreTile<T>::exponentiate(Index vector, Index keys, Vec<T> peak, Vec<T> factor) {
  using B = Bundle<T>;
  T* const panel = scores + vector * step;
  const Index count = round_up(keys * V, B::kSize);
  const B peaks(peak, peak, peak, peak), factors(factor, factor, factor, factor);
  if constexpr (sizeof(T) == 8) {
    for (Index i = 0; i < count; i += V) store(panel + i, load(panel + i) - peak);
    kExp<T>(panel, count);
  }
  const Vec<T> lowest = in_register(splat(T(-127)));
  Vec<T> sum{};
  for (Index i = 0; i < count; i += B::kSize) {
    const B weights = [&](const B& stored) SW_LAMBDA {
      if constexpr (sizeof(T) == 8) {
        return stored * factors;
      } else {
        // No exponent is positive, so one pass in registers does it.
        const B exponent = (stored - peaks) * std::numbers::log2e_v<T>;
        const auto [rest, power] = exp2_of(exponent.map([=](Vec<T> t) SW_LAMBDA { return at_least(t, lowest); }));
        return rest * (power * factors);
      }
    }(B::from(panel + i));
    weights.to(panel + i);
    sum += (weights.a + weights.b) + (weights.c + weights.d);
  }
  return sum;
}

template struct KeyRows<float>;
template struct KeyRows<double>;
template class ScoreTile<float>;
template class ScoreTile<double>;

}  // namespace stridewise

// Batcher's odd-even merge of two sorted lists of any lengths, as a sequence of compare-and-exchange steps.
#pragma once

#include "ranks/keys.h"

namespace stridewise::ranks {

// The names of `count` values that lie `step` apart from `first` on.
struct Names {
  const int* names;
  int first, count, step = 1;

  constexpr int operator[](int i) const { return names[first + i * step]; }
  constexpr Names evens() const { return {names, first, (count + 1) / 2, 2 * step}; }
  constexpr Names odds() const { return {names, first + step, count / 2, 2 * step}; }
};

// Puts the merged values' names in `result`. `exchange(a, b, pair)` names the lower and the higher of two.
// `spare` holds four times as many as the result.
template <class Exchanger>
constexpr void merge_names(Names a, Names b, int* result, int* spare, Exchanger& exchanger) {
  const int size = a.count + b.count;
  if (!a.count || !b.count) {
    for (int i = 0; i < size; ++i) result[i] = a.count ? a[i] : b[i];
    return;
  }
  if (size == 2) return exchanger.exchange(a[0], b[0], result);
  const int evens = a.evens().count + b.evens().count, odds = size - evens;
  int *const even = spare, *const odd = spare + evens;
  merge_names(a.evens(), b.evens(), even, spare + size, exchanger);
  merge_names(a.odds(), b.odds(), odd, spare + size, exchanger);
  result[0] = even[0];
  result[size - 1] = evens > odds ? even[evens - 1] : odd[odds - 1];
  for (int i = 0; i < odds && i + 1 < evens; ++i) exchanger.exchange(odd[i], even[i + 1], result + 1 + 2 * i);
}

// The merge in place of the first A of some values with the next B, worked out by the compiler.
template <int A, int B>
struct MergeSteps {
  int count = 0, lows[3 * (A + B)] = {}, highs[3 * (A + B)] = {}, order[A + B] = {};

  constexpr MergeSteps() {
    int names[A + B] = {}, spare[4 * (A + B)] = {};
    for (int i = 0; i < A + B; ++i) names[i] = i;
    merge_names({names, 0, A}, {names, A, B}, order, spare, *this);
  }
  constexpr void exchange(int a, int b, int* pair) { pair[0] = lows[count] = a, pair[1] = highs[count++] = b; }
};

template <int A, int B>
constexpr MergeSteps<A, B> kMergeSteps;

template <int... I>
using Sequence = std::integer_sequence<int, I...>;
template <int Count>
using UpTo = std::make_integer_sequence<int, Count>;

// Vectors in rising order, lane by lane.
template <class Vector, int Count>
struct Sorted {
  Vector values[Count];
};

template <class Vector>
SW_INLINE void put_in_order(Vector& low, Vector& high) {
  const Vector a = low, b = high;
  low = a < b ? a : b, high = a < b ? b : a;
}

// The middle `Kept` values of two lists. The compiler drops the steps that lead only to the others.
template <int Kept, class Vector, int A, int B>
SW_INLINE Sorted<Vector, Kept> merged(const Sorted<Vector, A>& a, const Sorted<Vector, B>& b) {
  return [&]<int... I, int... J, int... S, int... K>(Sequence<I...>, Sequence<J...>, Sequence<S...>, Sequence<K...>) SW_LAMBDA {
    Vector values[] = {a.values[I]..., b.values[J]...};
    (put_in_order(values[kMergeSteps<A, B>.lows[S]], values[kMergeSteps<A, B>.highs[S]]), ...);
    return Sorted<Vector, Kept>{{values[kMergeSteps<A, B>.order[(A + B - Kept) / 2 + K]]...}};
  }(UpTo<A>{}, UpTo<B>{}, UpTo<kMergeSteps<A, B>.count>{},
         UpTo<Kept>{});
}

// The vectors at `Count` offsets from `keys`, sorted.
template <int Count, class Key>
SW_INLINE Sorted<Vec<Key>, Count> sorted_from(const Key* keys, const Index* offsets) {
  if constexpr (Count == 1)
    return {{in_register(load(keys + *offsets))}};
  else
    return merged<Count>(sorted_from<Count / 2>(keys, offsets),
                         sorted_from<Count - Count / 2>(keys, offsets + Count / 2));
}

}  // namespace stridewise::ranks

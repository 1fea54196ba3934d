// Plain loops over runs, in vectors.
#pragma once

#include "simd.h"

namespace stridewise {

// As many elements as a vector of Wider holds, converted to that type.
template <class Wider, class T>
SW_INLINE Vec<Wider> load_as(const T* source) {
  return [&]<int... I>(std::integer_sequence<int, I...>)
             SW_LAMBDA { return Vec<Wider>{Wider(source[I])...}; }(std::make_integer_sequence<int, kLanes<Wider>>{});
}

template <class T>
SW_INLINE void add_run(double* totals, const T* x, Index count) {
  constexpr Index V = kLanes<double>;
  Index i = 0;
  for (; i + V <= count; i += V) store(totals + i, load(totals + i) + load_as<double>(x + i));
  for (; i < count; ++i) totals[i] += x[i];
}

// y[i] = function(at), where at(array) is array[i], for one i or for a vector of them.
// The last vector may overlap the one before it, so an element may be computed twice.
template <class T, class Function>
SW_INLINE void map_run(T* y, Index count, const Function& function) {
  const auto vector = [&](Index i) SW_LAMBDA {
    store(y + i, function([i](const T* array) SW_LAMBDA { return load(array + i); }));
  };
  if (count < kLanes<T>) {
    for (Index i = 0; i < count % kLanes<T>; ++i) y[i] = function([i](const T* array) SW_LAMBDA { return array[i]; });
    return;
  }
  for (Index i = 0; i < count - kLanes<T>; i += kLanes<T>) vector(i);
  vector(count - kLanes<T>);
}

}  // namespace stridewise

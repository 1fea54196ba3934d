// A plain loop over a run, in vectors.
#pragma once

#include "simd.h"

namespace stridewise {

// y[i] = function(at), where at(array) is array[i], for one i or for a vector of them.
// The last vector may overlap the one before it, so an element may be computed twice.
template <class T, class Function>
SW_INLINE void map_run(T* y, Index count, const Function& function) {
  const auto vector = [&](Index i) SW_LAMBDA { store(y + i, function([i](const T* array) SW_LAMBDA { return load(array + i); })); };
  if (count < kLanes<T>) {
    for (Index i = 0; i < count % kLanes<T>; ++i) y[i] = function([i](const T* array) SW_LAMBDA { return array[i]; });
    return;
  }
  for (Index i = 0; i < count - kLanes<T>; i += kLanes<T>) vector(i);
  vector(count - kLanes<T>);
}

}  // namespace stridewise

// Moving a broadcast array's elements to and from a buffer, by their flat positions in the full shape.
#pragma once

#include <algorithm>

#include "fused/fused.h"
#include "fused/map.h"

namespace stridewise {

struct Broadcast {
  struct Axis {
    Index size, stride;
  };
  std::vector<Axis> axes;  // The fastest first, with neighbours merged.
  Index elements = 1;
  Index period = 1, stretch = 0;  // Within each `stretch` of positions, the first `period` values repeat.
  bool boolean;

  Broadcast(const BytecodeArray& array, const std::vector<Index>& shape) : boolean(array.boolean) {
    for (Index a = std::ssize(shape) - 1; a >= 0; elements *= array.shape[a], --a) {
      if (shape[a] == 1) continue;
      const Index stride = array.shape[a] == 1 ? 0 : elements;
      if (!axes.empty() && !axes.back().stride == !stride)
        axes.back().size *= shape[a];
      else
        axes.push_back({shape[a], stride});
    }
    if (axes.empty()) axes.push_back({1, 1});
    if (axes[0].stride) period = axes[0].size;
    if (!dense()) stretch = period * axes[axes[0].stride ? 1 : 0].size;
  }
  bool dense() const { return axes.size() == 1 && axes[0].stride; }
};

// These may write up to a vector past `count`.
template <class T>
SW_INLINE void fill(T* target, T value, Index count) {
  for (Index i = 0; i < count; i += kLanes<T>) store(target + i, splat(value));
}

template <class T>
SW_INLINE void fetch(T* target, const T* source, Index count, const T* end) {
  Index i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) {
    store(target + i, load(source + i));
    asm("");  // Or this may become a call of memcpy, which is slow for short runs.
  }
  if (i < count) store(target + i, load_some(source + i, count - i, end));
}

template <class T>
SW_INLINE void fetch(T* target, const std::uint8_t* source, Index count, const std::uint8_t*) {
  constexpr Index V = kLanes<T>;
  const Index whole = count / V * V;
  for (Index i = 0; i < whole; i += V) store(target + i, load_as<IntLike<T>>(source + i) == 0 ? Vec<T>{} : splat(T(1)));
  for (Index i = 0; i < count % V; ++i) target[whole + i] = source[whole + i] ? 1 : 0;
}

template <class T, class Stored>
void gather(T* target, const Stored* array, const Broadcast& broadcast, const Runs runs) {
  const Stored* const end = array + broadcast.elements;
  if (broadcast.dense()) {
    for (Index row = 0; row < runs.rows; ++row)
      fetch(target + row * runs.count, array + runs.first + row * runs.pitch, runs.count, end);
    return;
  }
  const auto* const axes = broadcast.axes.data();
  const Index rank = std::ssize(broadcast.axes);
  for (Index row = 0; row < runs.rows; ++row) {
    Index at[64], rest = runs.first + row * runs.pitch;
    const Stored* source = array;
    for (Index a = 0; a < rank; ++a) {
      at[a] = a + 1 < rank ? rest % axes[a].size : rest;
      if (a + 1 < rank) rest /= axes[a].size;
      if (a) source += at[a] * axes[a].stride;
    }
    for (Index left = runs.count, start = at[0];; start = 0) {
      const Index count = std::min(left, axes[0].size - start);
      if (axes[0].stride)
        fetch(target, source + start, count, end);
      else
        fill(target, std::is_same_v<Stored, T> ? T(*source) : T(*source != 0), count);
      target += count, left -= count;
      if (!left) break;
      Index a = 1;
      for (; ++at[a] == axes[a].size; ++a) source -= (axes[a].size - 1) * axes[a].stride, at[a] = 0;
      source += axes[a].stride;
    }
  }
}

template <class T>
void scatter(T* array, const T* source, const Runs runs) {
  for (Index row = 0; row < runs.rows; ++row, source += runs.count)
    for (Index i = 0; i < runs.count; i += kLanes<T>)
      store_some(array + runs.first + row * runs.pitch + i, load(source + i), runs.count - i);
}

template <class T>
void scatter(std::uint8_t* __restrict array, const T* source, const Runs runs) {
  constexpr Index kPiece = 32;  // Compilers vectorise a loop of fixed length.
  for (Index row = 0; row < runs.rows; ++row, source += runs.count) {
    std::uint8_t* const target = array + runs.first + row * runs.pitch;
    Index i = 0;
    for (; i + kPiece <= runs.count; i += kPiece)
      for (Index j = 0; j < kPiece; ++j) target[i + j] = source[i + j] != 0;
    for (; i < runs.count; ++i) target[i] = source[i] != 0;
  }
}

}  // namespace stridewise

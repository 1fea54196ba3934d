// Coordinates and loops at any rank.
#pragma once

#include <algorithm>
#include <array>

#include "simd.h"

namespace stridewise {

constexpr int kMaxRank = 16;

using Coord = std::array<Index, kMaxRank>;

template <class Item>
Coord values_of(const std::vector<Item>& items, Index Item::* field) {
  Coord values{};
  for (std::size_t a = 0; a < items.size(); ++a) values[a] = items[a].*field;
  return values;
}

inline Index volume(int rank, const Coord& extent) {
  Index cells = 1;
  for (int a = 0; a < rank; ++a) cells *= extent[a];
  return cells;
}

inline Index dot(int rank, const Coord& a, const Coord& b) {
  Index sum = 0;
  for (int i = 0; i < rank; ++i) sum += a[i] * b[i];
  return sum;
}

inline Coord dense_strides(int rank, const Coord& extent, Index unit) {
  Coord strides{};
  for (int a = rank - 1; a >= 0; unit *= extent[a--]) strides[a] = unit;
  return strides;
}

// Steps `at` through `extent` in row-major order; false once it has wrapped round to zero.
SW_INLINE bool advance(int rank, const Coord& extent, Coord& at) {
  for (int a = rank - 1; a >= 0; at[a--] = 0)
    if (++at[a] < extent[a]) return true;
  return false;
}

template <class Body>
SW_INLINE void for_each_point(int rank, const Coord& extent, Body&& body) {
  if (volume(rank, extent) <= 0) return;
  Coord at{};
  do body(at);
  while (advance(rank, extent, at));
}

// Writes the offset of every point of a box, in row-major order, and returns how many there are.
inline Index list_offsets(int rank, const Coord& extent, const Coord& strides, Index base, Index* offsets) {
  if (volume(rank, extent) <= 0) return 0;
  constexpr Index V = kLanes<Index>;
  offsets[0] = base;
  if (rank == 0) return 1;
  Index count = extent[rank - 1], i = 0;
  const Index step = strides[rank - 1];
  Vec<Index> next;
  SW_EACH(l, V) next[l] = base + l * step;
  for (; i + V <= count; i += V, next += V * step) store(offsets + i, next);
  for (; i < count; ++i) offsets[i] = base + i * step;
  for (int a = rank - 2; a >= 0; count *= extent[a--])
    for (Index copy = 1, copies = extent[a]; copy < copies; ++copy) {
      const Index shift = copy * strides[a];
      Index* const target = offsets + copy * count;
      for (i = 0; i + V <= count; i += V) store(target + i, load(offsets + i) + shift);
      for (; i < count; ++i) target[i] = offsets[i] + shift;
    }
  return count;
}

// The positions i in [0, count) for which origin + i * step lies in [0, size).
struct Span {
  Index begin, end;

  SW_INLINE static Span inside(Index origin, Index step, Index count, Index size) {
    const Index first = step == 1 ? -origin : ceil_div(-origin, step);
    const Index past = step == 1 ? size - origin : ceil_div(size - origin, step);
    const Index begin = std::clamp<Index>(first, 0, count);
    return {begin, std::clamp(past, begin, count)};
  }
  Index size() const { return end - begin; }
  bool operator==(const Span&) const = default;
  bool holds(Index i) const { return begin <= i && i < end; }
};

// Piece `i` of [0, total), cut into pieces of `size`.
inline Span piece(Index i, Index size, Index total) { return {i * size, std::min(total, (i + 1) * size)}; }

// A contiguous array of images.
struct Layout {
  int rank;
  Coord size, stride;
  Index channels, channel_stride, image_stride, elements;
  bool planar;  // Whether neighbouring cells of a row are neighbours in memory.

  Layout(Index batch, Index channels, int rank, const Coord& size, bool channels_last)
      : rank(rank),
        size(size),
        stride(dense_strides(rank, size, channels_last ? channels : 1)),
        channels(channels),
        channel_stride(channels_last ? 1 : volume(rank, size)),
        image_stride(channels * volume(rank, size)),
        elements(batch * image_stride),
        planar(!channels_last || channels == 1) {
    if (volume(rank, size) == 1 && channels > 1) planar = false, stride.fill(channels);
  }

  // One side of a window op: `field` picks the sizes.
  Layout(Index batch, Index channels, const std::vector<Axis>& axes, Index Axis::* field, bool channels_last)
      : Layout(batch, channels, int(axes.size()), values_of(axes, field), channels_last) {}

  Index offset(Index image, const Coord& cell) const { return image * image_stride + dot(rank, cell, stride); }
};

}  // namespace stridewise

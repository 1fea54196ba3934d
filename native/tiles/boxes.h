// Staging with lanes over boxes, and what it shares with the other kinds.
#pragma once

#include "tiles/stage.h"

namespace stridewise {

// The part of a placed frame that lies inside the image.
struct Clip {
  Span spans[kMaxRank];
  Coord counts, strides;  // Of the cells inside, and between them in the array.
  Index first;            // The first of them, in the array.
  bool whole = true;

  Clip() = default;
  Clip(const Layout& layout, const Frame& frame, const Place& place) : first(place.image * layout.image_stride) {
    for (int a = 0; a < frame.rank; ++a) {
      spans[a] = Span::inside(place.origin[a], frame.step[a], frame.cells[a], layout.size[a]);
      counts[a] = spans[a].size(), strides[a] = frame.step[a] * layout.stride[a];
      if (counts[a]) first += (place.origin[a] + spans[a].begin * frame.step[a]) * layout.stride[a];
      whole &= counts[a] == frame.cells[a];
    }
  }
};

template <class T>
SW_INLINE void fill_cells(T* tile, Index begin, Index end, Vec<T> fill) {
  // The empty asm keeps this from becoming a call to memset: most runs are a cell or two.
  for (Index cell = begin; cell < end; ++cell) {
    store(tile + cell * kLanes<T>, fill);
    asm("");
  }
}

// As `Stage::load` and `Stage::store`.
template <class T>
void load_boxes(const Stage<T>&, const T* array, std::span<const Place>, Span range, T* tile, Index slot_stride,
                T fill);

template <class T>
void store_boxes(const Stage<T>&, T* array, std::span<const Place>, Span range, const T* tile, Index slot_stride);

}  // namespace stridewise

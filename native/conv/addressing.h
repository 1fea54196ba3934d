// How a product finds a channel of a cell: in a tile or, where staging would change nothing, in the array itself.
#pragma once

#include "tiles/rows.h"
#include "tiles/stage.h"

namespace stridewise {

struct Addressing {
  bool in_place;
  Coord cell;
  Index slot, lane, box;

  // For a tile of `stacked` boxes.
  template <class T>
  static Addressing of(const Stage<T>& stage, Index stacked, bool in_place) {
    constexpr Index V = kLanes<T>;
    const Frame& frame = stage.frame;
    if (!in_place)
      return {false, dense_strides(frame.rank, frame.cells, V), odd_lines<T>(stacked * frame.volume() * V), 1,
              frame.volume() * V};
    Addressing view{true, {}, V * stage.layout.channel_stride, stage.layout.channel_stride, 0};
    for (int a = 0; a < frame.rank; ++a) view.cell[a] = frame.step[a] * stage.layout.stride[a];
    return view;
  }

  Index start(const Layout& layout, const Place& place, Index stacked) const {
    return in_place ? layout.offset(place.image, place.origin) : stacked * box;
  }

  // Of a unit's channel `i`, where a slot holds `width` of them.
  Index channel(Index i, Index width) const { return i / width * slot + i % width * lane; }
};

}  // namespace stridewise

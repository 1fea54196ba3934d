// Tiles of channels-first arrays with vectors along the row, which need no transposition.
//
// A row is split by the phases of its stride, so that neighbouring steps are neighbours in the tile.
#pragma once

#include "runtime/memory.h"
#include "tiles/sweep.h"

namespace stridewise {

// One channel of a box, as [row][phase][step].
template <class T>
class RowTile {
 public:
  RowTile() = default;
  RowTile(const Layout&, const Frame&, Index phases);

  // The offset of a cell of the box, along one axis.
  Index offset(int axis, Index cell) const {
    return axis < frame_.rank - 1 ? cell * strides_[axis] : cell % phases_ * pitch_ + cell / phases_;
  }

  // The part of a box that lies inside the image. It serves every channel.
  struct Inside {
    Index rows, *in_array, *in_tile;
    Index origin;  // Of each row, in the image.
    Span* steps;   // Of each phase.
  };
  Inside allocate(Scratch&) const;
  Inside clip(const Place&, Inside room) const;
  Inside clip(const Place& place, Scratch& scratch) const { return clip(place, allocate(scratch)); }

  // Cells outside the image stay as they are. `channel` is its start in the first image.
  void read(const T* channel, const Inside&, T* tile) const;
  void write(T* channel, const Inside&, const T* tile) const;

  Index size = 0;

 private:
  const Layout* layout_;
  Frame frame_;
  Index phases_, pitch_;
  Coord strides_;
};

}  // namespace stridewise

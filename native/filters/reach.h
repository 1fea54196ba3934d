// What a tile reads along one axis, and where it keeps it.
#pragma once

#include "filters/arrangement.h"

namespace stridewise {

// The tile's results read the positions from `first` to `end`, and it stores those from `low` to `high`. Mostly the
// others are borders, which copy stored cells after the earlier passes have filtered them.
struct TileReach {
  Index start, count;  // The results.
  Index first, end, low, high;
  Index size;
  Border border;

  TileReach(const Dimension& axis, Index tile, bool stores_borders)
      : start(tile * axis.tile),
        count(std::min(axis.tile, axis.out - start)),
        first(start - axis.before),
        end(first + count + axis.taps - 1),
        low(std::clamp<Index>(0, first, end)),
        high(std::clamp(axis.size, low, end)),
        size(axis.size),
        border(axis.border) {
    for_each_border([&](Index position) {
      const Index source = cell(position);
      stores_borders |= source >= 0 && (source < low || source >= high);
    });
    if (stores_borders) low = first, high = end;
  }

  Index stored() const { return high - low; }
  bool is_inside() const { return low >= 0 && high <= size; }
  Index cell(Index position) const { return source_cell(position, size, border); }

  // Which stored position holds this one's value, counted from `low`, or -1 for the constant.
  Index slot(Index position) const {
    if (position >= low && position < high) return position - low;
    return border == Border::constant ? -1 : cell(position) - low;
  }

  // Visits the positions that are not stored.
  template <class Visit>
  void for_each_border(Visit&& visit) const {
    for (Index position = first; position < low; ++position) visit(position);
    for (Index position = high; position < end; ++position) visit(position);
  }
};

}  // namespace stridewise

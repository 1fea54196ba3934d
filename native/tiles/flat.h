// Tiles of channels-first arrays whose vectors run on from one row into the next, so that short rows waste no lanes.
//
// A box holds whole rows. It is split by the phases of the stride into planes of one pitch, in which each tap is a
// constant offset. Rows have no padding between them, so a lane whose tap leaves its row must be masked.
#pragma once

#include "tiles/prefetcher.h"
#include "tiles/sweep.h"

namespace stridewise {

// The steps of one channel that are computed together.
struct FlatBox {
  Span slices, rows;
};

// A sweep as three axes, cut into boxes.
struct FlatSweep {
  static bool applies(const Sweep&);

  // `channels` are staged together, at `bytes` for each element.
  FlatSweep(const Sweep&, Index channels, Index bytes);

  FlatBox box(Index i) const {
    return {piece(i / bands, box_slices, slice.steps), piece(i % bands, box_rows, row.steps)};
  }

  // Where a tap lies in the source's tile. Along the row, `shift` is how many columns on that is.
  Index slice_offset(Index step, const Tap& tap) const {
    return (step * slice.stride + tap.offset - slice.low) * row.stride * column.stride * plane;
  }
  Index row_phase(const Tap& tap) const { return (tap.offset - row.low) % row.stride; }
  Index row_shift(const Tap& tap) const { return (tap.offset - row.low) / row.stride * pitch; }
  Index row_offset(const Tap& tap) const { return row_phase(tap) * column.stride * plane + row_shift(tap); }
  Index shift(const Tap& tap) const { return floor_div(tap.offset, column.stride); }
  Index column_offset(const Tap& tap) const { return (tap.offset - shift(tap) * column.stride) * plane + shift(tap); }

  // The rows of a slice of the target that a box fills.
  Span target_rows(const FlatBox& box) const {
    return {box.rows.begin * row.pitch, std::min(box.rows.end * row.pitch, row.target)};
  }

  // Calls `body(step within the box, phase, slice)` for each slice of the target.
  template <class Body>
  SW_INLINE void for_each_slice(const FlatBox& box, Body&& body) const {
    for (Index z = box.slices.begin * slice.pitch; z < std::min(box.slices.end * slice.pitch, slice.target); ++z)
      body(z / slice.pitch - box.slices.begin, z % slice.pitch, z);
  }

  Index source_channel() const { return slice.source * row.source * column.source; }
  Index target_channel() const { return slice.target * row.target * column.target; }

  // Whether a plane of results is laid out as the target is.
  bool is_like_target() const { return row.pitch * column.pitch == 1 && pitch == column.target; }

  // Of moving the source in and the target out, for one channel of one image.
  double reading_cycles(Index width) const;
  double writing_cycles(Index width) const;
  double plane_vectors(Index width) const;  // Of all the steps.

  SweepAxis slice, row, column;
  Index pitch, box_slices, box_rows, bands, boxes;
  Index staged_slices, staged_rows;
  Index plane, size;  // The elements of one phase of a slice, and of a channel's tile.
  Index margin;       // What masked lanes may read before and after the tiles.
};

template <class T>
class FlatTile : public FlatSweep {
 public:
  // `inputs` and `outputs` are the channels that belong together in each array.
  FlatTile(const Sweep&, Index inputs, Index outputs, Index copies = 1);

  // Room for so many elements and the margins, all cleared.
  T* allocate(Index elements, Scratch&) const;

  // Writes the whole tile, with `fill` outside the image. `end` is that of the array.
  void read(const T* channel, const T* end, const FlatBox&, T fill, T* tile, Ahead&) const;

  // About how many vectors that stores, fetching once for each.
  Index reads() const { return staged_slices * row.stride * column.stride * ceil_div(staged_rows * pitch, kLanes<T>); }

  // The source of a box that comes soon, to be fetched in so many steps.
  Ahead next_source(const T* channel, const FlatBox& box, Index steps) const {
    const Index first = box.slices.begin * slice.stride * row.source + box.rows.begin * row.stride;
    return {channel, std::min(ceil_div(source_bytes_, steps), tuning::kCacheLineBytes),
            first * column.source * Index(sizeof(T)) + round_up(tuning::staging::kLeadBytes, source_apart_)};
  }

  // Planes [phase of the rows][phase of the columns] become `rows` whole rows at `target`.
  void write(const T* planes, Index rows, T* target) const;

  // The column of each lane, from element `i` of a plane on.
  SW_INLINE Mask<T> columns(Index i) const { return load(columns_.data<IntLike<T>>() + i); }

  // `inside` in the lanes that stay within their row when they move by `shift`, and `outside` in the others.
  SW_INLINE Vec<T> masked(Mask<T> columns, Index shift, Vec<T> inside, Vec<T> outside) const {
    using Unsigned = std::make_unsigned_t<IntLike<T>>;
    return Vec<Unsigned>(columns + IntLike<T>(shift)) < Unsigned(pitch) ? inside : outside;
  }

  Index target_lead;  // The bytes from a cell to the same one of a box that comes soon.

 private:
  Block columns_;
  Index source_bytes_, source_apart_;  // That one box adds to a channel, and from there to the next box.
};

// Covers `count` elements, which are at least a vector's worth, with `body(vectors, first)` on up to `Most` vectors.
template <class T, int Most, class Body>
SW_INLINE void for_each_block(Index count, Body&& body) {
  constexpr Index V = kLanes<T>;
  Index i = 0;
  for (; i + (Most - 1) * V < count && count >= Most * V; i += Most * V)
    body(std::integral_constant<int, Most>{}, std::min(i, count - Most * V));
  if constexpr (Most > 4)
    for (; i + (Most / 2 - 1) * V < count && count >= Most / 2 * V; i += Most / 2 * V)
      body(std::integral_constant<int, Most / 2>{}, std::min(i, count - Most / 2 * V));
  for (; i < count; i += V) body(std::integral_constant<int, 1>{}, std::min(i, count - V));
}

}  // namespace stridewise

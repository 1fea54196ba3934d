// The tile of a source whose channels are too few to fill a vector, as a stem's are. It is padded, but keeps its
// layout.
#pragma once

#include "conv/addressing.h"
#include "conv/method.h"

namespace stridewise {

// With channels last, a row of cells is moved as one run, so it can have no gaps.
inline bool has_thin_source(const ConvJob& job, Lanes lanes, Index width) {
  const Axis& row = job.axes.back();
  const bool has_runs = job.source.planar || (row.dilation == 1 && (row.kernel > 1 || row.stride == 1));
  return lanes == Lanes::channels && job.inputs < width && job.groups == 1 && has_runs;
}

template <class T>
class ThinTile {
 public:
  ThinTile(const Layout& source, const Frame& frame)
      : last_(frame.rank - 1),
        depth_(source.planar ? 1 : source.channels),
        planes_(source.channels / depth_),
        layout_(source),
        frame_(frame),
        rows_(widened()) {}
  ThinTile(const ThinTile&) = delete;  // `rows_` points into it.

  // For a tile of `stacked` boxes.
  Addressing addressing(Index stacked) const {
    const Index box = planes_ * rows_.size;
    Addressing view{false, {}, stacked * box, depth_ > 1 ? 1 : rows_.size, box};
    for (int a = 0; a <= last_; ++a) view.cell[a] = a < last_ ? rows_.offset(a, 1) : depth_;
    return view;
  }

  using Room = typename RowTile<T>::Inside;
  Room allocate(Scratch& scratch) const { return rows_.allocate(scratch); }

  void load(const T* source, std::span<const Place> places, T* tile, const Room& room) const {
    for (Place place : places) {
      place.origin[last_] *= depth_;
      const auto inside = rows_.clip(place, room);
      if (inside.rows < volume(last_, frame_.cells) || inside.steps[0].size() < frame_.cells[last_])
        std::fill_n(tile, planes_ * rows_.size, T(0));
      for (Index i = 0; i < planes_; ++i, tile += rows_.size)
        rows_.read(source + i * layout_.channel_stride, inside, tile);
    }
  }

 private:
  // Takes the channels of a row's cells for a longer row.
  RowTile<T> widened() {
    layout_.size[last_] *= depth_, layout_.stride[last_] = 1, frame_.cells[last_] *= depth_;
    return {layout_, frame_, 1};
  }

  int last_;
  Index depth_, planes_;  // The channels in a cell, and those that lie apart.
  Layout layout_;
  Frame frame_;
  RowTile<T> rows_;
};

}  // namespace stridewise

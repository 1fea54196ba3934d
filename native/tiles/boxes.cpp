#include "tiles/boxes.h"

#include "tiles/transpose.h"

namespace stridewise {
namespace {

// Visits each stretch of cells over which the same lanes are inside their images,
// as (first cell, cells, the lanes' offsets in the array, a bit for each lane that is inside).
template <Index V, class Visit>
void for_each_stretch(const Layout& layout, const Frame& frame, std::span<const Place> places, Visit&& visit) {
  const int last = frame.rank - 1;
  const Index lanes = std::ssize(places), width = frame.cells[last];
  Clip clips[V];
  for (Index l = 0; l < lanes; ++l) clips[l] = Clip(layout, frame, places[l]);
  Index row = 0;
  for_each_point(last, frame.cells, [&](const Coord& at) {
    Index starts[V];
    unsigned present = 0;
    for (Index l = 0; l < lanes; ++l) {
      bool inside = true;
      starts[l] = clips[l].first;
      for (int a = 0; a < last; ++a) {
        inside &= clips[l].spans[a].holds(at[a]);
        starts[l] += (at[a] - clips[l].spans[a].begin) * clips[l].strides[a];
      }
      present |= unsigned(inside) << l;
    }
    for (Index begin = 0, end; begin < width; begin = end) {
      Index offsets[V];
      unsigned inside = 0;
      end = width;
      for (Index l = 0; l < lanes; ++l) {
        const Span span = clips[l].spans[last];
        if (!(present >> l & 1) || begin >= span.end) continue;
        end = std::min(end, begin < span.begin ? span.begin : span.end);
        if (begin >= span.begin)
          inside |= 1u << l, offsets[l] = starts[l] + (begin - span.begin) * clips[l].strides[last];
      }
      visit(row + begin, end - begin, offsets, inside);
    }
    row += width;
  });
}

}  // namespace

template <class T>
void load_boxes(const Stage<T>& stage, const T* array, std::span<const Place> places, Span range, T* tile,
                Index slot_stride, T fill) {
  constexpr Index V = kLanes<T>;
  const Layout& layout = stage.layout;
  const Index step = stage.frame.step[layout.rank - 1] * layout.stride[layout.rank - 1], count = range.size();
  const auto visit = [&](Index cell, Index cells, const Index* offsets, unsigned inside) {
    T* const first = tile + cell * V;
    if (!inside) {
      for (Index s = 0; s < count; ++s) fill_cells(first + s * slot_stride, 0, cells, splat(fill));
      return;
    }
    const T* rows[V];
    Mask<T> keep = {};
    for (Index l = 0; l < V; ++l) {
      keep[l] = inside >> l & 1 ? -1 : 0;
      rows[l] = array + offsets[keep[l] ? l : __builtin_ctz(inside)] + range.begin * layout.channel_stride;
    }
    if (layout.planar) {
      for (Index s = 0; s < count; ++s)
        rows_to_lanes(rows, s * layout.channel_stride, step, cells, 0, first + s * slot_stride, V);
    } else {
      const Index room = array + layout.elements - *std::max_element(rows, rows + V) - count;
      for (Index i = 0; i < cells; ++i)
        rows_to_lanes(rows, i * step, 1, count, room - i * step, first + i * V, slot_stride);
    }
    if (inside != (1u << V) - 1)
      for (Index s = 0; s < count; ++s)
        for (T* at = first + s * slot_stride; at < first + s * slot_stride + cells * V; at += V)
          store(at, keep ? load(at) : splat(fill));
  };
  for_each_stretch<V>(layout, stage.frame, places, visit);
}

template <class T>
void store_boxes(const Stage<T>& stage, T* array, std::span<const Place> places, Span range, const T* tile,
                 Index slot_stride) {
  constexpr Index V = kLanes<T>;
  const Layout& layout = stage.layout;
  const Index step = stage.frame.step[layout.rank - 1] * layout.stride[layout.rank - 1], count = range.size();
  const auto visit = [&](Index cell, Index cells, const Index* offsets, unsigned inside) {
    while (inside) {
      // Neighbouring lanes are stored together; the tile has a vector of slack for the shifted loads.
      const int skipped = __builtin_ctz(inside), lanes = __builtin_ctz(~(inside >> skipped));
      inside &= ~(((1u << lanes) - 1) << skipped);
      const T* const first = tile + cell * V + skipped;
      T* rows[V] = {};
      for (Index l = 0; l < lanes; ++l) rows[l] = array + offsets[skipped + l] + range.begin * layout.channel_stride;
      if (layout.planar) {
        for (Index s = 0; s < count; ++s)
          lanes_to_rows(first + s * slot_stride, V, cells, rows, lanes, s * layout.channel_stride, step);
      } else {
        for (Index i = 0; i < cells; ++i) lanes_to_rows(first + i * V, slot_stride, count, rows, lanes, i * step, 1);
      }
    }
  };
  for_each_stretch<V>(layout, stage.frame, places, visit);
}

template void load_boxes(const Stage<float>&, const float*, std::span<const Place>, Span, float*, Index, float);
template void load_boxes(const Stage<double>&, const double*, std::span<const Place>, Span, double*, Index, double);
template void store_boxes(const Stage<float>&, float*, std::span<const Place>, Span, const float*, Index);
template void store_boxes(const Stage<double>&, double*, std::span<const Place>, Span, const double*, Index);

}  // namespace stridewise

#include "tiles/rows.h"

#include "tiles/transpose.h"

namespace stridewise {
namespace {

// Copies `count` adjacent elements of each row. The method is chosen once, outside the loop over rows.
template <class T, class ForEachRow>
SW_INLINE void copy_rows(Index count, const ForEachRow& for_each_row) {
  if (count >= kLanes<T>)
    for_each_row([=](const T* from, T* to) SW_LAMBDA {
      for_each_vector<T>(count, [=](Index i) SW_LAMBDA { store(to + i, load(from + i)); });
    });
  else
    for_each_row([=](const T* from, T* to) SW_LAMBDA { copy_short<T>(to, from, count); });
}

}  // namespace

template <class T>
RowTile<T>::RowTile(const Layout& layout, const Frame& frame, Index phases)
    : layout_(&layout),
      frame_(frame),
      phases_(phases),
      pitch_(round_up(ceil_div(frame.cells[frame.rank - 1], phases), kLanes<T>)),
      strides_(dense_strides(frame.rank - 1, frame.cells, phases * pitch_)) {
  size = odd_lines<T>(volume(frame.rank - 1, frame.cells) * phases * pitch_);
}

template <class T>
typename RowTile<T>::Inside RowTile<T>::allocate(Scratch& scratch) const {
  const Index most = volume(frame_.rank - 1, frame_.cells);
  return {0, scratch.take<Index>(most), scratch.take<Index>(most), 0, scratch.take<Span>(phases_)};
}

template <class T>
typename RowTile<T>::Inside RowTile<T>::clip(const Place& place, Inside inside) const {
  const int last = frame_.rank - 1;
  const Index gap = frame_.step[last];
  inside.origin = place.origin[last];
  Coord counts, steps;
  Index in_array = place.image * layout_->image_stride, in_tile = 0;
  for (int a = 0; a < last; ++a) {
    const Span span = Span::inside(place.origin[a], frame_.step[a], frame_.cells[a], layout_->size[a]);
    counts[a] = span.size(), steps[a] = frame_.step[a] * layout_->stride[a];
    in_array += place.origin[a] * layout_->stride[a] + span.begin * steps[a], in_tile += span.begin * strides_[a];
  }
  list_offsets(last, counts, steps, in_array, inside.in_array);
  inside.rows = list_offsets(last, counts, strides_, in_tile, inside.in_tile);
  for (Index phase = 0; phase < phases_; ++phase)
    inside.steps[phase] = Span::inside(inside.origin + phase * gap, phases_ * gap,
                                       ceil_div(frame_.cells[last] - phase, phases_), layout_->size[last]);
  return inside;
}

template <class T>
void RowTile<T>::read(const T* channel, const Inside& inside, T* tile) const {
  constexpr Index V = kLanes<T>;
  const Index gap = frame_.step[frame_.rank - 1], stride = phases_ * gap;
  for (Index phase = 0; phase < phases_; ++phase) {
    const Index begin = inside.steps[phase].begin, count = inside.steps[phase].size();
    const auto for_each_row = [&](auto&& copy) SW_LAMBDA {
      const T* const first = channel + inside.origin + phase * gap + begin * stride;
      T* const target = tile + phase * pitch_ + begin;
      const Index rows = inside.rows, *const in_array = inside.in_array, *const in_tile = inside.in_tile;
      for (Index r = 0; r < rows; ++r) copy(first + in_array[r], target + in_tile[r]);
    };
    if (count == 0) continue;
    if (stride == 1)
      copy_rows<T>(count, for_each_row);
    else if (stride == 2 && count >= V)
      for_each_row([=](const T* from, T* to) SW_LAMBDA {
        for_each_vector<T>(count, [=](Index i) SW_LAMBDA { store(to + i, load_alternate(from + 2 * i)); });
      });
    else
      for_each_row([=](const T* from, T* to) SW_LAMBDA {
        for (Index i = 0; i < count; ++i) to[i] = from[i * stride];
      });
  }
}

// A box of a target starts inside its image, and has no gaps along the row.
template <class T>
void RowTile<T>::write(T* channel, const Inside& inside, const T* tile) const {
  constexpr Index V = kLanes<T>;
  const Index phases = phases_, pitch = pitch_, count = inside.steps[phases - 1].end;
  const auto for_each_row = [&](auto&& copy) SW_LAMBDA {
    const Index rows = inside.rows, *const in_array = inside.in_array, *const in_tile = inside.in_tile;
    T* const first = channel + inside.origin;
    for (Index r = 0; r < rows; ++r) copy(tile + in_tile[r], first + in_array[r]);
  };
  Index done = count;
  if (phases == 1)
    copy_rows<T>(count, for_each_row);
  else if (phases == 2 && count >= V)
    for_each_row([=](const T* from, T* to) SW_LAMBDA {
      for_each_vector<T>(count,
                         [=](Index i) SW_LAMBDA { store_woven(to + 2 * i, load(from + i), load(from + pitch + i)); });
    });
  else
    done = 0;
  for (Index phase = 0; phase < phases && done < inside.steps[phase].end; ++phase)
    for_each_row([=, end = inside.steps[phase].end](const T* from, T* to) SW_LAMBDA {
      for (Index i = done; i < end; ++i) to[i * phases + phase] = from[phase * pitch + i];
    });
}

template class RowTile<float>;
template class RowTile<double>;

}  // namespace stridewise

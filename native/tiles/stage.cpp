#include "tiles/stage.h"

#include "tiles/boxes.h"
#include "tiles/transpose.h"

namespace stridewise {
namespace {

// Visits the rows of a frame that are inside the image, as (offset in the array, first cell of the tile,
// cells). Rows that follow one another in both are visited as one.
template <class Visit>
SW_INLINE void for_each_row(const Frame& frame, const Clip& clip, Visit&& visit) {
  if (volume(frame.rank, clip.counts) == 0) return;
  const Coord cell_strides = dense_strides(frame.rank, frame.cells, 1);
  int outer = frame.rank - 1;
  Index run = clip.counts[outer], cell = 0;
  while (outer > 0 && run == cell_strides[outer - 1] && clip.strides[outer - 1] == run * clip.strides[frame.rank - 1])
    run *= clip.counts[--outer];
  for (int a = 0; a < frame.rank; ++a) cell += clip.spans[a].begin * cell_strides[a];
  const int rank = std::max(outer - 1, 0);
  const Index rows = outer ? clip.counts[rank] : 1, array_step = clip.strides[rank], cell_step = cell_strides[rank];
  for_each_point(rank, clip.counts, [&](const Coord& at) SW_LAMBDA {
    const Index array_base = clip.first + dot(rank, at, clip.strides), cell_base = cell + dot(rank, at, cell_strides);
    for (Index row = 0; row < rows; ++row) visit(array_base + row * array_step, cell_base + row * cell_step, run);
  });
}

// A short stretch of each of many planes ends before the processor has noticed it, so while one slot
// is moved, that of the next is asked for.
template <class T>
void prefetch_planes(const Stage<T>& stage, const T* array, const Clip& clip, Index slot) {
  Index bytes = sizeof(T);
  for (int a = 0; a < stage.frame.rank; ++a) bytes += (clip.counts[a] - 1) * clip.strides[a] * Index(sizeof(T));
  if (bytes > tuning::staging::kShortStretchBytes || bytes >= stage.layout.channel_stride * Index(sizeof(T))) return;
  const auto [channel, lanes] = stage.slots.at(slot);
  for (Index l = 0; l < lanes; ++l) {
    const Index first = clip.first + (channel + l * stage.slots.lane_step()) * stage.layout.channel_stride;
    for (Index line = 0; line < bytes + 32; line += 64) prefetch(array, first * Index(sizeof(T)) + line);
  }
}

// Slots whose channels follow one another in a channels-last cell: `count` vectors of neighbouring
// channels, or with `depth` above 1, `count` of the channels of each of `lanes` groups.
struct SlotRun {
  Index channel, count, lanes, depth;

  SlotRun(const Slots& slots, Index slot, Index end) : depth(slots.lane_step()) {
    const Slots::Slot first = slots.at(slot);
    channel = first.channel, lanes = first.lanes;
    const Index unit_left = slots.per_unit() - slot % slots.per_unit();
    const bool seamless = slots.lanes == Lanes::groups || slots.channels % slots.width == 0;
    const Index full_left = seamless ? (slots.groups * slots.channels - channel) / slots.width : unit_left - 1;
    count = std::min(end - slot, depth > 1 ? unit_left : lanes < slots.width ? 1 : full_left);
  }
};

template <class T>
void load_cells(const T* array, const T* end, Index step, Index cells, const SlotRun run, T* tile, Index slot_stride) {
  constexpr Index V = kLanes<T>;
  array += run.channel;
  if (run.depth == 1 && run.lanes == V) {
    for (Index i = 0; i < cells; ++i)
      for (Index s = 0; s < run.count; ++s) store(tile + i * V + s * slot_stride, load(array + i * step + s * V));
  } else if (run.depth == 1) {
    for (Index i = 0; i < cells; ++i) store(tile + i * V, load_some(array + i * step, run.lanes, end));
  } else if (run.depth == 2 && run.count == 2 && run.lanes == V) {
    for (Index i = 0; i < cells; ++i) {
      const Vec<T> a = load(array + i * step), b = load(array + i * step + V);
      store(tile + i * V, shuffle<V, alternate_lane<0>>(a, b));
      store(tile + i * V + slot_stride, shuffle<V, alternate_lane<1>>(a, b));
    }
  } else {
    const EvenRows lanes(array, run.depth, run.lanes);
    for (Index i = 0; i < cells; ++i)
      rows_to_lanes(lanes.rows, i * step, 1, run.count, end - lanes.last() - i * step - run.count, tile + i * V,
                    slot_stride);
  }
}

template <class T>
void store_cells(T* array, Index step, Index cells, const SlotRun run, const T* tile, Index slot_stride) {
  constexpr Index V = kLanes<T>;
  array += run.channel;
  if (run.depth == 1 && run.lanes == V) {
    for (Index i = 0; i < cells; ++i)
      for (Index s = 0; s < run.count; ++s) store(array + i * step + s * V, load(tile + i * V + s * slot_stride));
  } else if (run.depth == 1) {
    for (Index i = 0; i < cells; ++i) copy_short<T>(array + i * step, tile + i * V, run.lanes);
  } else if (run.depth == 2 && run.count == 2 && run.lanes == V) {
    for (Index i = 0; i < cells; ++i)
      store_woven(array + i * step, load(tile + i * V), load(tile + i * V + slot_stride));
  } else {
    const EvenRows lanes(array, run.depth, run.lanes);
    for (Index i = 0; i < cells; ++i)
      lanes_to_rows(tile + i * V, slot_stride, run.count, lanes.rows, run.lanes, i * step, 1);
  }
}

}  // namespace

const char* name_of(Lanes lanes) {
  return lanes == Lanes::channels ? "channels" : lanes == Lanes::groups ? "groups" : "boxes";
}

double staging_cycles(const Layout& layout, const Slots& slots) {
  using namespace tuning::staging;
  const double wide = slots.width > 8 ? kWideFactor : 1;
  if (slots.lanes == Lanes::boxes)
    return wide * (layout.planar ? kPlanarBoxCycles : slots.channels < kThinChannels ? kThinBoxCycles : kBoxCycles);
  if (layout.planar) return wide * kTransposeCycles;
  const Index depth = slots.lane_step();
  return depth == 1 ? kCopyCycles : depth == 2 ? kPairCycles : wide * (depth == 3 ? kTripleCycles : kApartCycles);
}

template <class T>
void Stage<T>::load(const T* array, std::span<const Place> places, Span range, T* tile, Index slot_stride,
                    T fill) const {
  constexpr Index V = kLanes<T>;
  if (slots.lanes == Lanes::boxes) return load_boxes(*this, array, places, range, tile, slot_stride, fill);
  const T* const end = array + layout.elements;
  const Index cells = frame.volume();
  const Vec<T> padding = splat(fill);
  for (const Place& place : places) {
    const Clip clip(layout, frame, place);
    const Index step = clip.strides[frame.rank - 1];
    Index done = 0;
    if (layout.planar) {
      for (Index slot = range.begin; slot < range.end; ++slot) {
        if (slot + 1 < range.end) prefetch_planes(*this, array, clip, slot + 1);
        const Slots::Slot at = slots.at(slot);
        const EvenRows lanes(array + at.channel * layout.channel_stride, slots.lane_step() * layout.channel_stride,
                             at.lanes);
        T* const plane = tile + (slot - range.begin) * slot_stride;
        const Index room = end - lanes.last();
        done = 0;
        for_each_row(frame, clip, [&](Index offset, Index cell, Index count) SW_LAMBDA {
          fill_cells(plane, done, cell, padding);
          rows_to_lanes(lanes.rows, offset, step, count, room - offset - count, plane + cell * V, V);
          done = cell + count;
        });
        fill_cells(plane, done, cells, padding);
      }
    } else {
      const auto pad = [&](Index until) {
        for (Index s = 0; done < until && s < range.size(); ++s)
          fill_cells(tile + s * slot_stride, done, until, padding);
      };
      const SlotRun head(slots, range.begin, range.end);
      for_each_row(frame, clip, [&](Index offset, Index cell, Index count) {
        pad(cell);
        for (Index s = 0; s < range.size();) {
          const SlotRun run = s ? SlotRun(slots, range.begin + s, range.end) : head;
          load_cells(array + offset, end, step, count, run, tile + s * slot_stride + cell * V, slot_stride);
          s += run.count;
        }
        done = cell + count;
      });
      pad(cells);
    }
    tile += cells * V;
  }
}

template <class T>
void Stage<T>::store(T* array, std::span<const Place> places, Span range, const T* tile, Index slot_stride) const {
  constexpr Index V = kLanes<T>;
  if (slots.lanes == Lanes::boxes) return store_boxes(*this, array, places, range, tile, slot_stride);
  for (const Place& place : places) {
    const Clip clip(layout, frame, place);
    const Index step = clip.strides[frame.rank - 1];
    if (layout.planar) {
      for (Index slot = range.begin; slot < range.end; ++slot) {
        if (slot + 1 < range.end) prefetch_planes(*this, array, clip, slot + 1);
        const Slots::Slot at = slots.at(slot);
        const EvenRows lanes(array + at.channel * layout.channel_stride, slots.lane_step() * layout.channel_stride,
                             at.lanes);
        const T* const plane = tile + (slot - range.begin) * slot_stride;
        for_each_row(frame, clip, [&](Index offset, Index cell, Index count) SW_LAMBDA {
          lanes_to_rows(plane + cell * V, V, count, lanes.rows, at.lanes, offset, step);
        });
      }
    } else {
      const SlotRun head(slots, range.begin, range.end);
      for_each_row(frame, clip, [&](Index offset, Index cell, Index count) {
        for (Index s = 0; s < range.size();) {
          const SlotRun run = s ? SlotRun(slots, range.begin + s, range.end) : head;
          store_cells(array + offset, step, count, run, tile + s * slot_stride + cell * V, slot_stride);
          s += run.count;
        }
      });
    }
    tile += frame.volume() * V;
  }
}

template <class T>
void Stage<T>::list_lines(const T* array, std::span<const Place> places, Span range, Prefetcher& prefetcher) const {
  if (layout.elements * Index(sizeof(T)) < tuning::staging::far_bytes()) return;
  const Span channels = slots.channels_of(range);
  const Index planes = layout.planar ? channels.size() : 1, depth = layout.planar ? 1 : channels.size();
  array += channels.begin * layout.channel_stride;
  prefetcher.add(planes, layout.channel_stride * Index(sizeof(T)), [&](auto&& add) SW_LAMBDA {
    for (const Place& place : places) {
      const Clip clip(layout, frame, place);
      const Index step = clip.strides[frame.rank - 1];
      const bool dense = (step - depth) * Index(sizeof(T)) < 64;
      for_each_row(frame, clip, [&](Index offset, Index, Index count) SW_LAMBDA {
        const Index runs = dense ? 1 : count, elements = dense ? (count - 1) * step + depth : depth;
        for (Index i = 0; i < runs; ++i) add(array + offset + i * step, elements * Index(sizeof(T)));
      });
    }
  });
}

template <class T>
void Stage<T>::for_each_run(std::span<const Place> places, Span range, const PostOps& post_ops) const {
  const Span channels = slots.channels_of(range);
  const Index planes = layout.planar ? channels.size() : 1, depth = layout.planar ? 1 : channels.size();
  Runs pending{0, 0, 0, 0};
  const auto flush = [&] {
    if (pending.rows) post_ops(pending.first, pending.count, pending.rows, pending.pitch);
  };
  const auto add = [&](const Runs& next) {
    const Index pitch = pending.rows > 1 ? pending.pitch : next.first - pending.first;
    if (pending.rows == 1 && next.rows == 1 && pitch == pending.count) {
      pending.count += next.count;
    } else if (next.count == pending.count && next.first == pending.first + pending.rows * pitch &&
               (next.rows == 1 || next.pitch == pitch)) {
      pending.rows += next.rows, pending.pitch = pitch;
    } else {
      flush();
      pending = next;
    }
  };
  for (const Place& place : places) {
    const Clip clip(layout, frame, place);
    const Index step = clip.strides[frame.rank - 1];
    for (Index plane = 0; plane < planes; ++plane)
      for_each_row(frame, clip, [&](Index offset, Index, Index count) {
        offset += (channels.begin + plane) * layout.channel_stride;
        add(step == depth ? Runs{offset, count * depth} : Runs{offset, depth, count, step});
      });
  }
  flush();
}

template struct Stage<float>;
template struct Stage<double>;

}  // namespace stridewise

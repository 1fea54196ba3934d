// Tiles: blocks of an array, padded and turned into whole vectors, [slot][cell][lane].
//
// All layouts, paddings and channel counts end here, so the arithmetic kernels see only one form.
#pragma once

#include <span>

#include "tiles/prefetcher.h"
#include "tiles/sweep.h"

namespace stridewise {

// What the lanes of a vector run over.
enum class Lanes {
  channels,  // The channels of one group: dense convolutions.
  groups,    // The same channel of neighbouring groups: depthwise convolutions and pooling.
  boxes,     // The same channel of different boxes: anything with too few channels to fill a vector.
};

// How an array's channels fall into slots. A unit is the slots that one set of weights connects.
struct Slots {
  Lanes lanes;
  Index width, groups, channels;  // Lanes in a vector; the array's groups, and the channels in each.
  Index overlap = 0;  // With lanes over channels, how far the last slot of a group reaches back to be whole.

  Index units() const { return lanes == Lanes::groups ? ceil_div(groups, width) : groups; }
  Index per_unit() const { return lanes == Lanes::channels ? ceil_div(channels, width) : channels; }
  Index count() const { return units() * per_unit(); }
  Index lane_step() const { return lanes == Lanes::channels ? 1 : lanes == Lanes::groups ? channels : 0; }

  // The channel in a slot's first lane, and the lanes that are in use.
  struct Slot {
    Index channel, lanes;
  };
  Slot at(Index slot) const {
    if (lanes == Lanes::boxes) return {slot, width};
    const Index unit = slot / per_unit(), within = slot % per_unit();
    if (lanes == Lanes::groups) return {unit * width * channels + within, std::min(width, groups - unit * width)};
    if (overlap && within == per_unit() - 1) return {(unit + 1) * channels - width, width};
    return {unit * channels + within * width, std::min(width, channels - within * width)};
  }
  // The channels of these slots, which are whole units if the lanes run over groups.
  Span channels_of(Span slots) const {
    const Slot last = at(slots.end - 1);
    return {at(slots.begin).channel, last.channel + (last.lanes - 1) * lane_step() + 1};
  }
};

const char* name_of(Lanes);

// Roughly the cycles that it takes to move a vector between such an array and a tile.
double staging_cycles(const Layout&, const Slots&);

// Where a stack of consecutive boxes lies.
struct Stack {
  Index size = 0;
  Place *sources, *targets;
  Coord* steps;

  Stack(Index most, Scratch& scratch)
      : sources(scratch.take<Place>(most)), targets(scratch.take<Place>(most)), steps(scratch.take<Coord>(most)) {}

  void locate(const Tiling& tiling, Span boxes) {
    size = boxes.size();
    for (Index i = 0; i < size; ++i) tiling.locate(boxes.begin + i, sources[i], targets[i], steps[i]);
  }
  std::span<const Place> source_places() const { return {sources, std::size_t(size)}; }
  std::span<const Place> target_places() const { return {targets, std::size_t(size)}; }
};

// Whether threads that take `tasks` tasks of one size finish at about the same time.
inline bool balanced(Index tasks, int threads) {
  return tasks % threads == 0 || tasks >= tuning::threads::kBalancedTasks * threads;
}

// Moves blocks between an array and a tile. With lanes over boxes, `places` fill the lanes;
// otherwise their blocks follow one another within each slot.
template <class T>
struct Stage {
  Layout layout;
  Frame frame;
  Slots slots;

  // Cells outside the image take `fill`. Unused lanes hold values of the array, or zero.
  void load(const T* array, std::span<const Place>, Span slot_range, T* tile, Index slot_stride, T fill) const;

  // Cells outside the image, and unused lanes, are dropped.
  void store(T* array, std::span<const Place>, Span slot_range, const T* tile, Index slot_stride) const;

  // Lists what `load` would read or `store` write.
  void list_lines(const T* array, std::span<const Place>, Span slot_range, Prefetcher&) const;

  // Finishes the runs of the array that `store` writes.
  void for_each_run(std::span<const Place>, Span slot_range, const PostOps&) const;
};

}  // namespace stridewise

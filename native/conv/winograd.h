// Winograd convolution at any rank, kernel size, stride and dilation.
//
// On each axis the taps are split into parts: by their phase of the stride, then into runs of r.
// Each part is a plain correlation with r taps, and the parts add up as further channels do.
#pragma once

#include <optional>

#include "conv/method.h"
#include "conv/transform.h"

namespace stridewise {

struct WinogradDesign {
  Sweep sweep;
  std::vector<TileShape> shapes;
  std::vector<std::vector<Index>> starts;  // On each axis, the first cell of each part within a box.
  double cycles;
  bool packs_on_the_fly = false;  // With few tiles, the transformed weights are used at once and never stored.

  Coord of(Index TileShape::* field) const { return values_of(shapes, field); }
  Index count(Index TileShape::* field) const { return volume(sweep.rank(), of(field)); }
  Coord part_counts() const;
  Index parts() const { return volume(sweep.rank(), part_counts()); }
  Tiling tiling(Index batch) const;
  std::string name() const;

  // For each [phase][part][tap of the part], its position in the kernel, or -1 where it has none.
  std::vector<Index> tap_positions() const;

  // A part that lacks its first or last tap has a weight of zero at the first or last point. For each
  // [point][run of `shared` phases], these are the parts that are left to multiply.
  std::vector<Span> live_parts(Index shared) const;

  // Visits the parts in an order that keeps the live ones together.
  template <class Body>
  void for_each_part(Body&& body) const {
    const int last = sweep.rank() - 1;
    for_each_point(last + 1, part_counts(), [&](Coord part) {
      if (last > 0 && part[last - 1] % 2 == 0) part[last] = std::ssize(starts[last]) - 1 - part[last];
      body(part);
    });
  }
};

// Without dilation, and with every phase of a step reading the same cells.
Sweep winograd_sweep(const ConvJob&);

// The cheapest design within the error budget, if any saves multiplications. `most_points` caps each axis.
std::optional<WinogradDesign> design_winograd(const ConvJob&, Index width, bool weight_grad, bool prepacked,
                                              Index most_points);

// How many phases share one vector of columns: several, where the outputs are too few to fill it.
inline Index phases_per_vector(const ConvJob& job, Index width) { return std::max<Index>(1, width / job.outputs); }

// Stages a stack of boxes of the source and transforms it into [point][tile][part][slot][lane].
template <class T>
class WinogradInput {
 public:
  WinogradInput() = default;
  WinogradInput(const ConvJob&, const WinogradDesign&, const Tiling&, Index stack, Index slots);

  // A task's working memory, and the tiles that `run` last found.
  struct Work {
    T *staged, *between, *points;
    Index* cells;
    Index tiles;
  };
  Work allocate(Scratch&) const;
  void run(const T* source, const Stack&, Span slots, Work&) const;

  void list_lines(const T* source, const Stack& stack, Span slots, Prefetcher& prefetcher) const {
    stage_->list_lines(source, stack.source_places(), slots, prefetcher);
  }

  // The offset within a tile of each [part][channel].
  std::vector<Index> channel_offsets(Index channels) const;

  // Lists the tiles of a stack, given the distances between tiles and where each box starts.
  Index list_tiles(const Stack&, const Coord& tile_strides, Index* offsets,
                   const std::function<Index(Index)>& box_start) const;

  Index most_tiles, tile_stride, point_stride;

 private:
  std::optional<Stage<T>> stage_;
  TransformChain<T> chain_;
  Coord outputs_, tile_steps_;
  std::vector<Index> part_cells_;
  Index slots_, slot_stride_, points_;
};

template <class T>
std::unique_ptr<ConvMethod<T>> plan_winograd(const ConvJob&, const WinogradDesign&, int threads);

template <class T>
std::unique_ptr<WeightGradMethod<T>> plan_winograd_weight_grad(const ConvJob&, const WinogradDesign&, int threads);

}  // namespace stridewise

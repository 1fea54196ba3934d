// A window op seen from its target: which source cells each target cell gathers, and how to cut
// that work into boxes. A forward op and its adjoint are both sweeps, so they share every kernel.
#pragma once

#include <functional>

#include "tiles/grid.h"

namespace stridewise {

struct Tap {
  Index index;   // Along the kernel.
  Index offset;  // In the source.
};

// Step q fills target cells q * pitch + phase - shift, from source cells q * stride + tap.offset.
// A forward op has one phase. An adjoint has one for each cell of the stride, and a stride of 1.
struct SweepAxis {
  Index source, target, kernel, steps, stride, pitch, shift;
  std::vector<std::vector<Tap>> phases;  // Each by ascending offset.
  Index low, high;                       // The least and greatest offset.
  Index gap;                             // The offsets' common spacing; 0 if there is one offset.

  // Dilation is removed by giving a box every `interleave`-th step, which leaves its taps adjacent.
  Index interleave = 1;

  // Source cells between two cells of a box.
  Index cell_step() const;
  // Cells of a box between two of its steps.
  Index box_stride() const { return stride * interleave / cell_step(); }
  Index box_offset(const Tap& tap) const { return (tap.offset - low) / cell_step(); }
  Index box_reach() const { return (high - low) / cell_step() + 1; }
  Index steps_in_class() const { return ceil_div(steps, interleave); }
  // No window holds a cell past these. It must not enter a transform, where it could swamp the others.
  Index cells_in_reach() const { return std::clamp<Index>((steps - 1) * stride + high + 1, 0, source); }
  bool has_adjacent_taps() const;
  void remove_dilation();
};

struct Sweep {
  std::vector<SweepAxis> axes;

  static Sweep forward(const std::vector<Axis>&);
  // With `aligned`, all phases of a step read the same source cells, at the price of one more step.
  static Sweep adjoint(const std::vector<Axis>&, bool aligned = false);

  int rank() const { return int(axes.size()); }
  Coord of(Index SweepAxis::* field) const { return values_of(axes, field); }
  Coord phase_counts() const;
  bool reads_padding() const;
  // Removes dilation only where the halo that it adds to a box is the greater evil.
  Sweep without_wide_dilation(Index widest_row_reach = tuning::staging::kWidestRowReach) &&;
};

// The same window over fewer axes: neighbours that the window does not act on become one.
std::vector<Axis> merge_axes(const std::vector<Axis>&);

// The shape of a block of an image: `cells` on each axis, `step` cells of the image apart.
struct Frame {
  int rank;
  Coord cells, step;

  Index volume() const { return stridewise::volume(rank, cells); }
};

// Where a frame lies. It may reach outside the image.
struct Place {
  Index image;
  Coord origin;
};

class Tiling {
 public:
  // Boxes hold a multiple of `granule` steps, and `reach` source cells from the last step on.
  Tiling(const Sweep&, Index batch, const Coord& granule, const Coord& reach);
  Tiling(const Sweep&, Index batch);

  // Cuts the boxes, where that adds the least halo, until `small_enough` or until they cannot shrink.
  // `row_cost` is the overhead of starting a row, in cells.
  void shrink(Index row_cost, const std::function<bool(const Tiling&)>& small_enough);

  // Where box `i` lies, and its steps, which are fewer at a far edge.
  void locate(Index i, Place& source, Place& target, Coord& steps) const;

  Index box_steps() const { return volume(source.rank, steps); }

  Coord steps;
  Frame source, target;
  Index boxes;

 private:
  struct Cut {
    Index steps, granule, reach, box_stride, interleave, classes, class_steps, stride, low, pitch, phases, shift, count;
    Index cells(Index n) const { return (n - 1) * box_stride + reach; }
  };
  void set_steps(int axis, Index steps);

  std::vector<Cut> cuts_;
  Index batch_;
};

}  // namespace stridewise

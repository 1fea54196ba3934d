// How a filter is computed: in which type, with its axes in which order, and in tiles of which size.
#pragma once

#include "filters/elements.h"
#include "filters/filter.h"

namespace stridewise {

struct Precision {
  Index bytes;             // Of the type of the sums: `Word`, float or double.
  bool truncates_between;  // Whether each pass's results are cut to the result's integer type.
  bool nudges;             // Whether a sum that should be a whole number may fall just short of it.
  bool commutes;           // Whether the passes may run in another order.
};

Precision choose_precision(const Filter&, Element x, Element y, bool exact);

struct Dimension {
  Index size, out, x_step, y_step;  // The steps are in bytes.
  Index pass = -1;                  // Its place among the filter's axes, if it is filtered.
  Index taps = 1, before = 0;
  Border border = Border::edge;
  Index group = 1;  // The results that are computed together.
  Index tile = 1;   // The results in a tile: whole groups, so that no bit depends on it.
  Index room = 1;   // The most cells that a tile stores.

  Index tiles() const { return (out + tile - 1) / tile; }
};

// A tile is streamed along the first of the `levels`. Each level's pass leaves slabs of rows for the next.
// Vectors run along the `row`, whose cells take in the array's last axes if those are short and not filtered.
struct Arrangement {
  std::vector<Dimension> batch, levels;
  Dimension row;
  RowFormat x_row, y_row;
  Index depth;  // The elements in a cell of the row.
  Index images = 1, images_per_task = 1;
  double elements;  // Of the result.
  int threads;

  Arrangement(const Filter&, const ArrayView& x, const ArrayView& y, const Precision&, int threads);

  Index tiles() const;

 private:
  void order_axes(const Filter&, const ArrayView& x, const ArrayView& y, bool commutes);
  void fit_caches(const Filter&, Index element_bytes);
  void share_out(const Filter&);
};

}  // namespace stridewise

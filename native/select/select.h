// Kernels that choose elements: by their positions, by their order, or by the overlap of boxes.
#pragma once

#include <stdexcept>

#include "fused/fused.h"

namespace stridewise {

// The one fault that a kernel can find in its inputs' values.
struct OutOfRange : std::runtime_error {
  using runtime_error::runtime_error;
};

// An array [outer][sizes...][row_bytes], and for each of `sizes` an array of int64 that is broadcast to `shape`.
struct GatherProblem {
  Index outer;
  std::vector<Index> sizes;
  Index row_bytes;
  std::vector<Index> shape;
  std::vector<std::vector<Index>> index_shapes;  // Of that rank.
  bool from_end;                                 // Whether a negative index counts from the end.
  std::string where;                             // Ends the message about an index that is out of range.
};

// (x, indices...) -> [outer][shape...][row_bytes]
KernelPtr plan_gather(const GatherProblem&, const Options&);

// (x, updates, indices...) -> x with the updates where the gather would read them. `outer` is 1.
KernelPtr plan_scatter(const GatherProblem&);

// (x [planes][cells][channels], places [planes][count][channels]) -> each channel's cells at those places, or 0 at a
// negative one. The elements of each have 8 bytes if it is wide, and otherwise 4.
KernelPtr plan_plane_pick(bool wide, bool wide_places, Index planes, Index cells, Index count, Index channels,
                          const Options&);

// x -> each group's largest or smallest, or a NaN if it has one. With `places`, the int64 position of the first such,
// and then either `rows` or `run` is 1.
KernelPtr plan_extremes(const Grouping&, bool largest, bool places, const Options&);

// x [outer][length][inner] -> the int64 positions [outer][k][inner] of the k largest or smallest, in that order.
// Equal elements keep their order, and NaN is the largest. The elements are float32, float64 or int64.
KernelPtr plan_top_indices(Element, Index outer, Index length, Index inner, Index k, bool largest, const Options&);

// (boxes [images][count][4], scores [images][classes][count], int64 most, IoU threshold, score threshold or NaN)
// -> int64 [images][classes][count]: the kept boxes, from the highest score down, and then -1.
KernelPtr plan_suppression(Element, Index images, Index classes, Index count, const Options&);

// x -> x in another type, as NumPy converts. Null if there is no kernel for the two.
KernelPtr plan_cast(Element source, Element target, Index count, const Options&);

}  // namespace stridewise

// Reading images between their cells. An image is [lead][cells...][trail], and every channel is read alike.
#pragma once

#include "kernel.h"

namespace stridewise {

// What a coordinate finds past the ends. The first five extend the cells, as `numpy.pad` does.
enum class Beyond {
  constant,
  edge,
  symmetric,
  reflect,
  wrap,
  cut,      // The constant, as soon as the coordinate passes an end cell. Taps reflect.
  overlap,  // The coordinate wraps round, the last cell lying on the first. Taps reflect.
};

struct Images {
  Element element;
  Index batch, lead, trail;
  std::vector<Index> sizes;  // Their product fits 31 bits, with room for a filter's reach.

  Index cells() const {
    Index count = 1;
    for (const Index size : sizes) count *= size;
    return count;
  }
};

struct SampledAxis {
  // For each tap, as many coefficients as there are taps, the highest power first. The variable is the distance
  // from the cell below the point, or with an odd number of taps, from the nearest cell.
  std::vector<double> polynomials;
  Index derivative;     // How often the polynomials have been differentiated.
  double scale, shift;  // In a grid, a coordinate g stands for the cell (g + 1) * scale + shift.
};

struct SampleProblem {
  enum class Points {
    cells,   // [batch][axis][points...]
    grid,    // [batch][points...][axis], the last axis first
    affine,  // [batch][axis][1 + out's rank], a matrix whose last column is the offset
  };

  Images images;
  std::vector<SampledAxis> axes;
  std::vector<Index> out;
  Points points;
  Element coordinate;  // No narrower than the images' element.
  Index taps;
  bool half_even;  // Which cell is the nearest in a tie. Otherwise it is the upper one.
  Beyond beyond;
  double fill;
};

constexpr int kMostSampleTaps = 6;

// (x, points) -> y, or the `adjoint`, (dy, points) -> dx
KernelPtr plan_sample(const SampleProblem&, bool adjoint, const Options&);

// Boxes are [count][2][axis], the last axis first, and an int64 for each names its image. Each is cut into `out` bins.
struct RegionProblem {
  enum class Kind {
    mean,      // Of evenly spaced linear samples.
    max_term,  // The largest of the terms of those samples.
    max_cell,  // The largest cell, after the box is rounded to whole cells.
  };
  enum class Slope { none, start, length };  // A mean's derivative by the box, along one axis.

  Images images;
  Index count;
  std::vector<Index> out;
  std::vector<Slope> slopes;
  Kind kind;
  double scale;
  Index samples;  // Along each axis of a bin. 0 takes one for each cell.
  bool aligned;
};

enum class RegionPass {
  pool,     // (x, boxes, images) -> y
  adjoint,  // (dy, boxes, images) -> dx, of a mean
  winners,  // (x, boxes, images) -> (int64 cells within the image, weights), whose products are the maxima
};

KernelPtr plan_regions(const RegionProblem&, RegionPass, const Options&);

// A causal recursion c[i] = x[i] + z * c[i - 1], then d[i] = z * (d[i + 1] - c[i]), with the gain that keeps a
// constant.
struct Pole {
  using Start = std::vector<std::pair<Index, double>>;  // Cells and their weights.

  double z;
  Start causal, anticausal;  // The first c from x, and the last d from c.
};

// x -> y along the one axis of the images, or the `adjoint`
KernelPtr plan_spline_filter(const Images&, const std::vector<Pole>&, bool adjoint, const Options&);

// float32 -> integers of 1 or 2 `bytes`, clipped to their range. A tie goes away from zero, and NaN gives 0.
KernelPtr plan_saturate(Index count, Index bytes, float low, float high, const Options&);

}  // namespace stridewise

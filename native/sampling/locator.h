// From a block of points to the cells that they read and the weights of those.
#pragma once

#include <cstdint>
#include <limits>

#include "runtime/memory.h"
#include "sampling/terms.h"
#include "tiles/transpose.h"

namespace stridewise {

// What all the tasks of a problem share.
template <class T>
struct Stencil {
  explicit Stencil(const SampleProblem& problem) : problem(problem), rank(std::ssize(problem.axes)), strides(rank, 1) {
    for (Index a = rank - 1; a > 0; --a) strides[a - 1] = strides[a] * problem.images.sizes[a];
    for (const Index size : problem.out) points *= size;
    for (Index a = 0; a < rank; ++a) {
      polynomials.insert(polynomials.end(), problem.axes[a].polynomials.begin(), problem.axes[a].polynomials.end());
      if (problem.axes[a].derivative) outside = 0;
      if (a == rank - 1) break;
      const std::vector<Index> before = std::exchange(rows, {});
      for (const Index row : before)
        for (Index t = 0; t < problem.taps; ++t) rows.push_back(row + t * strides[a]);
    }
    terms = std::ssize(rows) * problem.taps;
  }

  SampleProblem problem;
  Index rank, points = 1, terms;
  std::vector<Index> strides;
  std::vector<Index> rows{0};  // From a point's first tap to each of its runs of taps along the last axis.
  std::vector<T> polynomials;
  T outside = T(problem.fill);  // The result where no tap reads a cell.
};

// Each array has a lane for each point of the block, and is filled to whole vectors.
template <class T>
class Locator {
  static constexpr Index V = kLanes<T>;
  using Cell = std::int32_t;
  using Cells = Vec<Cell, V * sizeof(Cell)>;

 public:
  Locator(const Stencil<T>& stencil, Index block, Scratch& scratch)
      : block(block),
        gains(scratch.take<T>(block)),
        corners(scratch.take<Cell>(block)),
        weights(scratch.take<T>(stencil.rank * stencil.problem.taps * block)),
        row_weights(stencil.rank > 2 ? scratch.take<T>(std::ssize(stencil.rows) * block) : weights),
        last_weights(weights + (stencil.rank - 1) * stencil.problem.taps * block),
        stencil_(stencil),
        places_(scratch.take<double>(block)),
        firsts_(scratch.take<Cell>(stencil.rank * block)) {}

  const Index block;
  T* const gains;        // A factor of the result: 0 where no tap reads a cell, and NaN for a point that is NaN.
  Cell* const corners;   // The first tap's cell, or -1 where a tap passes an end.
  T* const weights;      // [axis][tap]
  T* const row_weights;  // [row], the products over all axes but the last. A single axis has none.
  T* const last_weights;

  // Locates `count` points of an image from `first` on. Affine points must lie in one row.
  void locate(const void* points, Index image, Index first, Index count) {
    const SampleProblem& problem = stencil_.problem;
    const Index padded = round_up(count, V);
    for (Index p = 0; p < padded; p += V) store(gains + p, splat(T(1))), store(corners + p, Cells{});
    for (Index a = 0; a < stencil_.rank; ++a) {
      if (sizeof(T) == sizeof(double) || problem.coordinate == Element::float64)
        place(static_cast<const double*>(points), image, a, first, count);
      else if constexpr (sizeof(T) == sizeof(float))
        place(static_cast<const float*>(points), image, a, first, count);
      with_constant<kMostSampleTaps>(problem.taps, [&](auto taps) { weigh<taps>(a, padded); });
    }
    if (stencil_.rank > 2) multiply_rows(padded);
  }

  // Writes the terms of a point, and gives their number. `constant` gets what the taps outside add.
  SW_INLINE Index terms_of(Index p, Term<T>* terms, T& constant) const {
    const T gain = gains[p];
    constant = gain == 0 ? stencil_.outside : T(-0.0);
    if (gain == 0) return 0;
    if (corners[p] < 0) return border_terms(p, terms, constant);
    const Index taps = stencil_.problem.taps, corner = corners[p];
    const T* row_weight = row_weights + p;
    for (const Index row : stencil_.rows) {
      const T weight = stencil_.rank > 1 ? gain * *row_weight : gain;
      for (Index t = 0; t < taps; ++t) *terms++ = {corner + row + t, weight * last_weights[t * block + p]};
      row_weight += block;
    }
    return stencil_.terms;
  }

 private:
  // A product is rounded before it is added, as in SciPy and PyTorch, so that ties and ends fall as they do there.
  template <class P>
  void read(const P* points, Index image, Index a, Index first, Index count, P* places) const {
    constexpr Index W = kLanes<P>;
    const SampleProblem& problem = stencil_.problem;
    const Index rank = stencil_.rank, padded = round_up(count, V);
    if (problem.points == SampleProblem::Points::affine) {
      const Index columns = std::ssize(problem.out);
      const P* const row = points + (image * rank + a) * (columns + 1);
      Vec<P> origin = splat(row[columns]), index;
      for (Index c = 0, span = stencil_.points; c < columns - 1; ++c) {
        span /= problem.out[c];
        origin += in_register(splat(P(first / span)) * row[c]), first %= span;
      }
      SW_EACH(l, W) index[l] = P(l);
      index += P(first);
      const P step = row[columns - 1];
      for (Index p = 0; p < padded; p += W, index += P(W)) store(places + p, origin + in_register(index * step));
      return;
    }
    if (problem.points == SampleProblem::Points::cells) {
      std::copy_n(points + (image * rank + a) * stencil_.points + first, count, places);
    } else {
      const P* const grid = points + (image * stencil_.points + first) * rank + (rank - 1 - a);
      Index p = 0;
      for (; rank == 2 && p + W <= count; p += W) store(places + p, load_alternate(grid + 2 * p));
      for (; p < count; ++p) places[p] = grid[p * rank];
    }
    std::fill(places + count, places + padded, places[0]);
    if (problem.points == SampleProblem::Points::grid) {
      const P scale = P(problem.axes[a].scale), shift = P(problem.axes[a].shift);
      for (Index p = 0; p < padded; p += W) store(places + p, in_register((load(places + p) + 1) * scale) + shift);
    }
  }

  // Brings coordinates that lie past an end of a periodic axis next to the cells.
  template <class P>
  void fold(Index a, Index count, P* places) const {
    const Beyond beyond = stencil_.problem.beyond;
    const P size = P(stencil_.problem.images.sizes[a]), gap = beyond == Beyond::symmetric;
    const P period = beyond == Beyond::wrap ? size : beyond == Beyond::overlap ? size - 1 : 2 * (size - 1 + gap);
    const T mirrored = stencil_.problem.axes[a].derivative % 2 ? -1 : 1;
    for (Index p = 0; p < count; ++p) {
      P at = places[p];
      if (at >= 0 && at <= size - 1) continue;
      const bool is_before = at < 0;
      if (period == 0) {
        at = at - at;  // 0, or NaN for a place that is not finite.
      } else if (beyond == Beyond::wrap || beyond == Beyond::overlap) {
        if (std::abs(at) >= period) at = std::fmod(at, period);
        if (is_before) at += period;
      } else {
        if (at < -gap / 2) at = -at - gap, gains[p] *= mirrored;
        if (at >= period) at = std::fmod(at, period);
        if (is_before ? at > size - 1 + gap / 2 : at >= size) at = period - gap - at, gains[p] *= mirrored;
      }
      places[p] = at;
    }
  }

  // Finds each point's first tap along an axis, and leaves its distance in the place of that tap's weight.
  template <class P>
  void place(const P* points, Index image, Index a, Index first, Index count) {
    constexpr Index W = kLanes<P>;
    using Narrow = Vec<T, W * sizeof(T)>;
    using Whole = Vec<Cell, W * sizeof(Cell)>;
    const SampleProblem& problem = stencil_.problem;
    const Beyond beyond = problem.beyond;
    P* const places = static_cast<P*>(places_);
    read(points, image, a, first, count, places);
    if (beyond != Beyond::constant && beyond != Beyond::edge && beyond != Beyond::cut) fold(a, count, places);

    const Index padded = round_up(count, V), taps = problem.taps;
    const P last = P(problem.images.sizes[a] - 1), reach = beyond == Beyond::cut ? 0 : P(taps) / 2 + 1;
    const Vec<P> zero{}, one = splat(P(1)), low = splat(-reach), high = splat(last + reach);
    const Vec<P> if_outside = beyond == Beyond::constant || beyond == Beyond::cut ? zero : one;
    const Vec<P> if_nan = beyond == Beyond::cut ? zero : splat(std::numeric_limits<P>::quiet_NaN());
    const P half = taps % 2 ? 0.5 : 0;
    const bool half_even = problem.half_even;
    T *const distances = weights + a * taps * block, *const gain = gains;
    Cell* const firsts = firsts_ + a * block;
    for (Index p = 0; p < padded; p += W) {
      const Vec<P> given = load(places + p), clamped = at_most(at_least(given, low), high);
      const Vec<P> at = given == given ? clamped : zero;
      const Vec<P> factor = given == clamped ? one : given == given ? if_outside : if_nan;
      const Whole truncated = __builtin_convertvector(at + half, Whole);
      Vec<P> cell = __builtin_convertvector(truncated, Vec<P>);
      cell = cell > at + half ? cell - 1 : cell;
      if (half_even) {
        const Vec<P> parity = __builtin_convertvector(__builtin_convertvector(cell, Whole) & 1, Vec<P>);
        cell -= cell - at >= half ? parity : zero;
      }
      store(firsts + p, __builtin_convertvector(cell, Whole) - Cell((taps - 1) / 2));
      store(distances + p, __builtin_convertvector(at - cell, Narrow));
      store(gain + p, load<sizeof(Narrow)>(gain + p) * __builtin_convertvector(factor, Narrow));
    }
  }

  template <int Taps>
  void weigh(Index a, Index padded) {
    const T* const polynomials = stencil_.polynomials.data() + a * Taps * Taps;
    T* const axis_weights = weights + a * Taps * block;
    const Cell most = Cell(stencil_.problem.images.sizes[a] - Taps), stride = Cell(stencil_.strides[a]);
    const Cell* const firsts = firsts_ + a * block;
    Cell* const corner_cells = corners;
    const Index pitch = block;
    for (Index p = 0; p < padded; p += V) {
      const Vec<T> distance = load(axis_weights + p);
      SW_EACH(t, Taps) {
        Vec<T> weight = splat(polynomials[t * Taps]);
        SW_EACH(power, Taps - 1) weight = weight * distance + polynomials[t * Taps + power + 1];
        store(axis_weights + t * pitch + p, weight);
      }
      const Cells cell = load<sizeof(Cells)>(firsts + p), corner = load<sizeof(Cells)>(corner_cells + p);
      const Cells passes = (cell | (most - cell) | corner) >> 31;
      store(corner_cells + p, (corner + (cell & ~passes) * stride) | passes);
    }
  }

  void multiply_rows(Index padded) {
    const Index taps = stencil_.problem.taps;
    const T* source = weights;
    for (Index a = 1, rows = taps; a < stencil_.rank - 1; ++a, rows *= taps, source = row_weights) {
      // From the last, so that each row is read before it is replaced.
      for (Index row = rows * taps - 1; row >= 0; --row) {
        const T *const earlier = source + row / taps * block, *const own = weights + (a * taps + row % taps) * block;
        for (Index p = 0; p < padded; p += V) store(row_weights + row * block + p, load(earlier + p) * load(own + p));
      }
    }
  }

  // The cell that a tap reads, or -1 for the constant.
  static Index tapped_cell(Index i, Index size, Beyond beyond) {
    if (i >= 0 && i < size) return i;
    if (beyond == Beyond::constant) return -1;
    if (beyond == Beyond::edge || size == 1) return i < 0 ? 0 : size - 1;
    const Index gap = beyond == Beyond::symmetric, period = beyond == Beyond::wrap ? size : 2 * (size - 1 + gap);
    while (i < 0) i += period;
    while (i >= period) i -= period;
    return i < size ? i : period - gap - i;
  }

  Index border_terms(Index p, Term<T>* terms, T& constant) const {
    const SampleProblem& problem = stencil_.problem;
    Index count = 1;
    terms[0] = {0, gains[p]};
    for (Index a = 0; a < stencil_.rank; ++a) {
      Term<T> taps[kMostSampleTaps];
      Index kept = 0;
      for (Index t = 0; t < problem.taps; ++t) {
        const Index cell = tapped_cell(firsts_[a * block + p] + t, problem.images.sizes[a], problem.beyond);
        if (cell >= 0) taps[kept++] = {cell * stencil_.strides[a], weights[(a * problem.taps + t) * block + p]};
      }
      for (Index i = count - 1; i >= 0; --i) {
        const Term<T> term = terms[i];
        for (Index t = 0; t < kept; ++t) terms[i * kept + t] = {term.cell + taps[t].cell, term.weight * taps[t].weight};
      }
      count *= kept;
    }
    if (count == 0) constant = stencil_.outside * gains[p];
    if (count > 0 && count < stencil_.terms && problem.fill != 0) {
      // All weights add up to 1, or in a derivative to 0.
      T rest = std::ranges::any_of(problem.axes, &SampledAxis::derivative) ? 0 : 1;
      for (Index i = 0; i < count; ++i) rest -= terms[i].weight;
      constant = T(problem.fill) * rest;
    }
    return count;
  }

  const Stencil<T>& stencil_;
  void* const places_;
  Cell* const firsts_;  // [axis]
};

}  // namespace stridewise

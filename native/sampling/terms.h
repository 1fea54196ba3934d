// A weighted sum of cells and its adjoint, with vectors across the channels that trail each cell.
#pragma once

#include <algorithm>
#include <span>

#include "sampling/sampling.h"
#include "simd.h"
#include "tuning.h"

namespace stridewise {

template <class T>
struct Term {
  Index cell;
  T weight;
};

// Folds the terms into `width` channels of y, from `start`. Cells lie `pitch` apart, in an array that ends at `end`.
template <class T, class Fold>
SW_INLINE void fold_terms(std::span<const Term<T>> terms, T start, const T* x, Index pitch, const T* end, Index width,
                          T* y, Fold&& fold) {
  constexpr Index V = kLanes<T>;
  if (width == 1) {
    for (const auto& [cell, weight] : terms) start = fold(start, x[cell * pitch], weight);
    return void(*y = start);
  }
  Index c = 0;
  for (; c + 4 * V <= width; c += 4 * V) {
    Vec<T> totals[4];
    SW_EACH(i, 4) totals[i] = splat(start);
    for (const auto& [cell, weight] : terms) {
      SW_EACH(i, 4) totals[i] = fold(totals[i], load(x + cell * pitch + c + i * V), weight);
    }
    SW_EACH(i, 4) store(y + c + i * V, totals[i]);
  }
  for (; c < width; c += V) {
    Vec<T> total = splat(start);
    for (const auto& [cell, weight] : terms)
      total = fold(total, load_some(x + cell * pitch + c, width - c, end), weight);
    store_some(y + c, total, width - c);
  }
}

template <class T>
SW_INLINE void sum_terms(std::span<const Term<T>> terms, T start, const T* x, Index pitch, const T* end, T* y) {
  fold_terms(terms, start, x, pitch, end, pitch, y,
             [](auto total, auto value, T weight) SW_LAMBDA { return total + value * weight; });
}

template <class T>
SW_INLINE void spread_terms(std::span<const Term<T>> terms, const T* dy, Index width, T* dx, Index pitch) {
  constexpr Index V = kLanes<T>;
  const Index whole = width / V * V;
  for (const auto& [cell, weight] : terms) {
    T* const target = dx + cell * pitch;
    for (Index c = 0; c < whole; c += V) store(target + c, load(target + c) + load(dy + c) * weight);
    for (Index c = whole; c < width; ++c) target[c] += dy[c] * weight;
  }
}

// How the tasks of an adjoint share the channels out. Each goes through every point in order, so its sums do too.
struct ChannelShares {
  Index lead, trail, lead_shares, trail_shares;  // The first two are one share's.

  ChannelShares(const Images&, int threads);
  Index count() const { return lead_shares * trail_shares; }

  // Clears one share of an image, then calls `body(first lead, past lead, first trailing channel, width)`.
  template <class T, class Body>
  void clear_and_run(const Images& images, Index share, T* dx, Body&& body) const {
    const Index first = share / trail_shares * lead, past = std::min(first + lead, images.lead);
    const Index channel = share % trail_shares * trail, width = std::min(trail, images.trail - channel);
    const Index cells = images.cells();
    if (width == images.trail)
      std::fill(dx + first * cells * width, dx + past * cells * width, T(0));
    else
      for (Index i = first * cells; i < past * cells; ++i) std::fill_n(dx + i * images.trail + channel, width, T(0));
    body(first, past, channel, width);
  }
};

// The same images with their leading channels moved behind the cells, if `terms` sums for each channel repay that.
std::optional<Images> interleaved(const Images&, double terms);

// Runs a kernel that was planned for `interleaved` images. The first input is [source_batch][channels][cells], and
// the result [target_batch][channels][cells].
KernelPtr with_planar_channels(KernelPtr, const Images& planar, Index source_batch, Index target_batch, int threads);

}  // namespace stridewise

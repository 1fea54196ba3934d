// A transform would spread an inf or a NaN over its whole tile. So they are taken out of the inputs, and put back into
// the results whose windows hold them.
#pragma once

#include "fourier/tiles.h"

namespace stridewise {

template <class T>
class NonFiniteCells {
  static constexpr Index V = kLanes<T>;

 public:
  explicit NonFiniteCells(const FftTiles<T>& tiles) : tiles_(tiles) {}

  bool found() const { return nans_ || !infinities_.empty(); }

  // Each infinity costs a pass over the taps.
  bool is_too_many() const { return std::ssize(infinities_) * tuning::fft::kCellsForEachInfinity > tiles_.cells(); }

  void take_from(T* tile, Index input, Scratch& scratch) {
    for (Index first = 0; first < tiles_.cells(); first += V) {
      T* const values = tile + tiles_.fourier.place(first);
      const Vec<T> value = load(values);
      const Mask<T> is_nan = value != value, is_finite = value - value == 0;
      if (!any(~is_finite)) continue;
      if (any(is_nan)) {
        if (!nans_) nans_ = scratch.take<T>(tiles_.cells() + V), std::fill_n(nans_, tiles_.cells() + V, T(0));
        store(nans_ + first, is_nan ? value : load(nans_ + first));
      }
      for (Index l = 0; any(~is_finite & ~is_nan) && l < V && !is_too_many(); ++l)
        if (std::isinf(values[l])) infinities_.push_back({input, first + l, values[l]});
      store(values, is_finite ? value : Vec<T>{});
    }
  }

  // Sums the NaNs over each window, whose width doubles with each pass. One that runs off its row meets only padding.
  void spread() {
    const Coord strides = dense_strides(tiles_.rank, tiles_.sizes(), 1);
    for (int a = 0; nans_ && a < tiles_.rank; ++a)
      for (Index width = 1, more; (more = std::min(width, tiles_.kernel[a] - width)); width += more)
        for (Index i = 0, shift = more * strides[a]; i + shift < tiles_.cells(); i += V)
          store(nans_ + i, load(nans_ + i) + load(nans_ + i + shift));
  }

  // For one output's results and its filters, which lie `w_input` apart. Says whether the results were finite.
  bool put_back(T* tile, const Clip& results, const T* w, Index w_input) const {
    FiniteCheck<T> check;
    for (Index first = 0; first < tiles_.cells(); first += V) {
      T* const values = tile + tiles_.fourier.place(first);
      check(load(values));
      if (nans_) store(values, load(values) + load(nans_ + first));
    }
    for (const Infinity& infinity : infinities_) add(infinity, tile, results, w + infinity.input * w_input);
    return check.passed();
  }

 private:
  struct Infinity {
    Index input, cell;
    T value;
  };

  void add(const Infinity& infinity, T* tile, const Clip& results, const T* w) const {
    Clip reached = tiles_.taps;
    Span cells{0, 1};
    for (Index a = tiles_.rank - 1, rest = infinity.cell, stride = 1; a >= 0; rest /= tiles_.sizes()[a--]) {
      const Index at = rest % tiles_.sizes()[a];
      Span& span = reached.spans[a];
      span = {std::max<Index>(0, at - tiles_.kernel[a] + 1), std::min(at + 1, results.spans[a].end)};
      if (span.size() <= 0) return;
      reached.first += (at - span.begin) * reached.strides[a], reached.strides[a] *= -1;
      cells.begin += span.begin * stride, cells.end += (span.end - 1) * stride, stride *= tiles_.sizes()[a];
    }
    const Index half = tiles_.fourier.points(), step = reached.strides[tiles_.rank - 1];
    for (const Span part : {Span{cells.begin, std::min(cells.end, half)}, Span{std::max(cells.begin, half), cells.end}})
      tiles_.for_each_run(reached, part, [&](Index at, Index offset, Index count) {
        for (Index i = 0; i < count; ++i) tile[at + i] += infinity.value * w[offset + i * step];
      });
  }

  const FftTiles<T>& tiles_;
  T* nans_ = nullptr;  // Zero in the other cells.
  std::vector<Infinity> infinities_;
};

}  // namespace stridewise

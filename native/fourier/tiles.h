// How all passes of a convolution by FFT cut the images into boxes, and move those to and from tiles.
#pragma once

#include "fourier/fft.h"
#include "fourier/fourier.h"
#include "tiles/boxes.h"

namespace stridewise {

// Whether the threads take whole tasks, or else work together on each tile.
struct FftThreads {
  int across, within;

  FftThreads(Index tasks, Index tile_bytes, int threads) {
    const bool is_even = tasks % threads == 0 || tasks >= tuning::threads::kFewTasks * threads;
    const bool is_shared = !is_even && tile_bytes >= tuning::fft::kSharedTileBytes;
    across = is_shared ? 1 : threads, within = is_shared ? threads : 1;
  }
};

template <class T>
class FftTiles {
  static constexpr Index V = kLanes<T>;

 public:
  FftTiles(const ConvJob& job, const FftDesign& design)
      : rank(int(design.axes.size())),
        kernel(values_of(design.axes, &FftAxis::kernel)),
        source{job.source, {rank, design.sizes, {}}, job.source_slots(Lanes::boxes, V)},
        target{job.target, {rank, {}, {}}, job.target_slots(Lanes::boxes, V)},
        fourier(rank, design.sizes),
        boxes(job.batch),
        low_(values_of(design.axes, &FftAxis::low)) {
    source.frame.step.fill(1), target.frame.step.fill(1);
    for (int a = 0; a < rank; ++a) {
      const FftAxis& axis = design.axes[a];
      source.layout.size[a] = axis.source, target.frame.cells[a] = axis.steps(design.sizes[a]);
      boxes *= counts_[a] = ceil_div(axis.target, target.frame.cells[a]);
    }
    taps = Clip(Layout(1, 1, rank, kernel, false), source.frame, {});
    if (!job.transposed) return;
    taps.first = job.taps - 1;
    for (Index& stride : taps.strides) stride = -stride;
  }

  struct Box {
    Place place;  // In the target.
    Clip source, target;
  };

  Box locate(Index box) const {
    Place from{}, to{};
    for (int a = rank - 1; a >= 0; box /= counts_[a--])
      to.origin[a] = box % counts_[a] * target.frame.cells[a], from.origin[a] = to.origin[a] + low_[a];
    from.image = to.image = box;
    return {to, {source.layout, source.frame, from}, {target.layout, target.frame, to}};
  }

  const Coord& sizes() const { return source.frame.cells; }
  Index cells() const { return 2 * fourier.points(); }
  Index bytes() const { return cells() * sizeof(T); }

  // Fills a tile with the cells of `clip` times `scale`, and zeros round them. Says whether all are finite.
  bool stage(const T* array, const Clip& clip, T scale, T* tile, int threads) const {
    return in_pieces(threads, [&](Span cells, FiniteCheck<T>& check) {
      Index cleared = fourier.place(cells.begin);
      for_each_run(clip, cells, [&](Index at, Index offset, Index count) SW_LAMBDA {
        std::fill(tile + std::exchange(cleared, at + count), tile + at, T(0));
        move(array + offset, clip.strides[rank - 1], tile + at, 1, count, check,
             [scale](auto value) SW_LAMBDA { return value * scale; });
      });
      std::fill(tile + cleared, tile + fourier.place(cells.end - 1) + 1, T(0));
    });
  }

  // The other way, with `change` applied to each value. Says whether all were finite before it.
  template <class Change>
  bool unstage(const T* tile, const Clip& clip, T* array, int threads, Change change) const {
    return in_pieces(threads, [&](Span cells, FiniteCheck<T>& check) {
      for_each_run(clip, cells, [&](Index at, Index offset, Index count) SW_LAMBDA {
        move(tile + at, 1, array + offset, clip.strides[rank - 1], count, check, change);
      });
    });
  }

  // Visits the runs of `clip` among some cells of one half of a tile, as (place in the tile, in the array, count).
  template <class Visit>
  SW_INLINE void for_each_run(const Clip& clip, Span cells, Visit&& visit) const {
    const int last = rank - 1;
    const Index width = sizes()[last], shift = fourier.place(cells.begin) - cells.begin;
    Coord at;
    for (Index a = last - 1, rest = cells.begin / width; a >= 0; rest /= sizes()[a--]) at[a] = rest % sizes()[a];
    for (Index row = cells.begin / width * width; row < cells.end; row += width, advance(last, sizes(), at)) {
      Index offset = clip.first;
      bool is_inside = true;
      for (int a = 0; a < last; ++a)
        is_inside &= clip.spans[a].holds(at[a]), offset += (at[a] - clip.spans[a].begin) * clip.strides[a];
      const Index start = row + clip.spans[last].begin;
      const Index begin = std::max(start, cells.begin), end = std::min(row + clip.spans[last].end, cells.end);
      if (is_inside && begin < end) visit(begin + shift, offset + (begin - start) * clip.strides[last], end - begin);
    }
  }

  int rank;
  Coord kernel;
  Stage<T> source, target;
  Fourier<T> fourier;
  Index boxes;
  Clip taps;  // Of one filter, in the order of a correlation.

 private:
  template <class Change>
  SW_INLINE static void move(const T* from, Index from_step, T* to, Index to_step, Index count, FiniteCheck<T>& total,
                             Change change) {
    FiniteCheck<T> check = total;  // A store could alias that one, which would then go through memory.
    const auto put = [&](Index i, Vec<T> value) SW_LAMBDA { check(value), store(to + i, change(value)); };
    if (from_step == 1 && to_step == 1 && count >= V) {
      for_each_vector<T>(count, [&](Index i) SW_LAMBDA { put(i, load(from + i)); });
    } else {
      Index i = 0;
      // Such as the parts of complex numbers.
      for (; from_step == 2 && i + V <= count; i += V) put(i, load_alternate(from + 2 * i));
      for (; i < count; ++i) check(splat(from[i * from_step])), to[i * to_step] = change(from[i * from_step]);
    }
    total = check;
  }

  template <class Work>
  bool in_pieces(int threads, Work&& work) const {
    const Index half = fourier.points(), size = round_up(ceil_div(half, threads), V), pieces = ceil_div(half, size);
    std::atomic<bool> is_finite = true;
    parallel_for(2 * pieces, threads, [&](Index task) {
      const Span span = piece(task % pieces, size, half);
      FiniteCheck<T> check;
      work(Span{span.begin + task / pieces * half, span.end + task / pieces * half}, check);
      if (!check.passed()) is_finite = false;
    });
    return is_finite;
  }

  Coord low_, counts_{};
};

}  // namespace stridewise

// Visits each window where it lies, clipped to the image, so that pooling needs no tile.
#pragma once

#include <limits>

#include "pool/source_rows.h"
#include "runtime/threads.h"

namespace stridewise {

// Sums are carried in T over this many terms at most, and in double beyond.
constexpr Index kShortSum = 64;

// The source cells of one target cell: a run in each of several rows. Offsets count cells, not elements.
template <class T>
struct Reach {
  const Index* rows;
  Index row_count;
  Run run;
  const T *row_shares, *run_shares;  // Backward, the two factors of one over each window's divisor.
  double divisor;
  Index repeats;  // Backward, how many neighbouring target cells have this reach.
  Index target;

  Index cells() const { return row_count * run.count; }

  template <class Visit>
  SW_INLINE void for_each_cell(Visit&& visit) const {
    for (Index r = 0; r < row_count; ++r)
      for (Index i = 0, cell = rows[r] + run.first; i < run.count; ++i, cell += run.step) visit(cell, r, i);
  }
};

template <class T>
constexpr T kLowest = std::numeric_limits<T>::has_infinity ? -std::numeric_limits<T>::infinity()
                                                           : std::numeric_limits<T>::min();

template <class T>
class WindowWalk {
  static constexpr Index V = kLanes<T>;
  using Buffers = PoolBuffers<T>;

 public:
  // `job` must outlive it.
  WindowWalk(const PoolJob& job, bool by_vectors, int threads)
      : job_(job), last_(job.rank() - 1), vectors_(by_vectors) {
    using namespace tuning::walked_pool;
    const Layout& target = job.target();
    const double per_cell = kStoreCycles + job.window_cells() * job.y.elements / target.elements;
    const double per_channel = per_cell * (vectors_                    ? 1.0 / V
                                           : job.kind == Pooling::norm ? kPowerCycles
                                                                       : kLeastTapCycles);
    threads_ = threads_for(per_channel * target.elements, threads);
    // A task takes channels first, as far as they share cache lines, then cells, then rows.
    double wanted = kTaskCycles / per_channel;
    const auto take = [&](Index total, double least, double most) {
      const Index taken = even_piece(total, Index(std::clamp(wanted, least, most)));
      wanted /= taken;
      return taken;
    };
    rows_ = volume(last_, target.size);
    const Index cells = rows_ * target.size[last_];
    channels_ = job.x.planar ? take(job.channels, 1, cells == 1 ? kTaskSide : kTaskPlanes)
                             : round_up(take(job.channels, kTaskVectors * V, kTaskSide), V);
    width_ = take(target.size[last_], 1, kTaskSide), height_ = take(rows_, 1, kTaskSide);
  }

  // Calls `task(walk_with, channels)` on the threads. `walk_with(reduce)` then visits that task's windows.
  template <class Task>
  void run(const Buffers& buffers, Task&& run_task) const {
    const Index width = job_.target().size[last_];
    const Index across = ceil_div(width, width_), down = ceil_div(rows_, height_),
                blocks = ceil_div(job_.channels, channels_);
    parallel_for(job_.batch * blocks * down * across, threads_, [&](Index task) {
      Span channels = piece(task / across / down % blocks, channels_, job_.channels);
      const Index image = task / across / down / blocks;
      if (vectors_) {
        // A last block narrower than a vector joins the one before it.
        if (channels.size() < V) return;
        if (job_.channels - channels.end < V) channels.end = job_.channels;
      }
      const Span rows = piece(task / across % down, height_, rows_), cells = piece(task % across, width_, width);
      run_task([&](auto&& reduce) { walk(buffers, image, rows, cells, reduce); }, channels);
    });
  }

 private:
  // Calls `reduce` for target cells, with the buffers moved to their image and cell. What the inner loop reads is
  // copied first, since the compiler would load it again after every store.
  template <class Reduce>
  void walk(const Buffers buffers, Index image, Span rows, Span cells, const Reduce reduce) const {
    const Layout &source = job_.source(), &target = job_.target();
    const Coord strides = dense_strides(job_.rank(), source.size, 1);
    const bool averages = job_.kind == Pooling::average && !job_.backward;
    const bool shares = job_.kind == Pooling::average && job_.backward;
    const bool merges = shares || (job_.kind == Pooling::indexed_max && job_.backward);
    struct Stretch {
      Run run;
      Index repeats, counted, first_share;
    };
    std::vector<Stretch> stretches;
    std::vector<Index> offsets;
    std::vector<T> row_shares, run_shares;
    stretches.reserve(cells.size());
    for (Index i = cells.begin; i < cells.end; ++i) {
      const Run run = job_.source_run(last_, i);
      if (merges && i > cells.begin && run == stretches.back().run) {
        ++stretches.back().repeats;
        continue;
      }
      stretches.push_back({run, 1, averages ? job_.counted(last_, i) : 1, std::ssize(run_shares)});
      for (Index j = 0; shares && j < run.count; ++j)
        run_shares.push_back(T(1) / T(job_.counted(last_, run.first + j * run.step)));
    }
    const Index from = image * source.image_stride, start = image * target.image_stride, step = target.stride[last_];
    for (Index row = rows.begin; row < rows.end; ++row) {
      const SourceRows sources(job_, row, strides);
      offsets.resize(sources.count());
      sources.write_offsets(offsets.data());
      if (shares) {
        row_shares.resize(offsets.size());
        sources.write_shares(row_shares.data());
      }
      const double divisor = averages ? sources.divisor() : 1;
      const T* const all_shares = run_shares.data();
      Reach<T> reach{offsets.data(), std::ssize(offsets), {}, row_shares.data(), nullptr, 1, 1, 0};
      reach.target = row * target.size[last_] + cells.begin;
      for (const Stretch& stretch : stretches) {
        reach.run = stretch.run, reach.repeats = stretch.repeats;
        reach.run_shares = all_shares + stretch.first_share, reach.divisor = divisor * stretch.counted;
        const Index to = start + reach.target * step;
        const auto moved = [](auto* pointer, Index offset) SW_LAMBDA { return pointer ? pointer + offset : pointer; };
        reduce(Buffers{buffers.source + from, buffers.target + to, moved(buffers.indices, to), moved(buffers.y, from),
                       moved(buffers.x, to), moved(buffers.winners, from)},
               reach);
        reach.target += reach.repeats;
      }
    }
  }

  const PoolJob& job_;
  int last_, threads_;
  bool vectors_;
  Index rows_;
  Index channels_, height_, width_;  // What one task takes.
};

template <class T>
std::unique_ptr<PoolMethod<T>> plan_walk_by_vectors(const PoolJob&, int threads);

}  // namespace stridewise

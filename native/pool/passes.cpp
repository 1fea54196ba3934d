#include "pool/passes.h"

#include "pool/method.h"

namespace stridewise {
namespace {

constexpr Index kRadix = 4;

// What a stage does along one axis: `steps` times, `stride` cells apart, it reduces the taps of each phase.
struct AxisPass {
  Index steps, stride;
  std::vector<std::vector<Index>> phases;

  static AxisPass identity(Index cells) { return {cells, 1, {{0}}}; }
  Index cells() const { return steps * std::ssize(phases); }
};

// Appends the stage to `stages`, and updates `extent` to that of its result.
void add_stage(std::vector<std::vector<PoolPass>>& stages, Coord& extent, const std::vector<AxisPass>& axes) {
  const int rank = int(axes.size());
  const Coord from = dense_strides(rank, extent, 1);
  Coord phases{}, steps{}, from_steps{}, to_steps{};
  for (int a = 0; a < rank; ++a) extent[a] = axes[a].cells(), phases[a] = std::ssize(axes[a].phases);
  const Coord to = dense_strides(rank, extent, 1);
  for (int a = 0; a < rank; ++a)
    steps[a] = axes[a].steps, from_steps[a] = axes[a].stride * from[a], to_steps[a] = phases[a] * to[a];
  // Lines that continue one another are one line.
  int inner = rank - 1;
  Index width = steps[inner];
  while (inner > 0 && from_steps[inner - 1] == width * from_steps[rank - 1] &&
         to_steps[inner - 1] == width * to_steps[rank - 1])
    width *= steps[--inner];
  auto& passes = stages.emplace_back();
  for_each_point(rank, phases, [&](const Coord& phase) {
    PoolPass pass{{}, width, from_steps[rank - 1], to_steps[rank - 1], {}};
    for_each_point(inner, steps, [&](const Coord& at) {
      pass.lines.emplace_back(dot(inner, at, from_steps), dot(inner, at, to_steps) + dot(rank, phase, to));
    });
    Coord counts{};
    for (int a = 0; a < rank; ++a) counts[a] = std::ssize(axes[a].phases[phase[a]]);
    for_each_point(rank, counts, [&](const Coord& tap) {
      pass.taps.push_back(0);
      for (int a = 0; a < rank; ++a) pass.taps.back() += axes[a].phases[phase[a]][tap[a]] * from[a];
    });
    passes.push_back(std::move(pass));
  });
}

// Calls `reduce(from, to, taps, count)` for each result, with offsets in elements. Few taps are unrolled.
template <Index V, class Reduce>
SW_INLINE void for_each_result(const PoolPass& pass, Reduce&& reduce) {
  const auto run = [&](auto&& tap, auto count) SW_LAMBDA {
    const Index width = pass.width, from_step = pass.from_step * V, to_step = pass.to_step * V;
    for (const auto& [from_line, to_line] : pass.lines)
      for (Index i = 0, from = from_line * V, to = to_line * V; i < width; ++i, from += from_step, to += to_step)
        reduce(from, to, tap, count);
  };
  const Index count = std::ssize(pass.taps);
  if (count == 0 || count > kUnrolledTaps)
    return run([taps = pass.taps.data()](Index t) SW_LAMBDA { return taps[t] * V; }, count);
  with_constant<kUnrolledTaps>(count, [&](auto fixed) SW_LAMBDA {
    Index taps[fixed];
    for (Index t = 0; t < fixed; ++t) taps[t] = pass.taps[t] * V;
    run([&](Index t) SW_LAMBDA { return taps[t]; }, fixed);
  });
}

}  // namespace

bool is_faster_by_axes(const Sweep& sweep, const Tiling& tiling) {
  double together = 1, apart = 0, cells = tiling.source.volume();
  for (int a = sweep.rank() - 1; a >= 0; --a) {
    const double taps = double(sweep.axes[a].kernel) / std::ssize(sweep.axes[a].phases);
    cells = cells / tiling.source.cells[a] * tiling.target.cells[a];
    together *= taps, apart += cells * (taps + tuning::tiled_pool::kPassCycles);
  }
  return cells * (together + tuning::tiled_pool::kPassCycles) > apart || together > 2 * kRadix;
}

PoolPasses::PoolPasses(const Sweep& sweep, const Tiling& tiling, bool overlap, bool by_axes) {
  const int rank = sweep.rank();
  std::vector<AxisPass> whole;
  for (int a = 0; a < rank; ++a) {
    whole.push_back({tiling.steps[a], sweep.axes[a].box_stride(), {}});
    for (const auto& phase : sweep.axes[a].phases) {
      auto& cells_read = whole[a].phases.emplace_back();
      for (const Tap& tap : phase) cells_read.push_back(sweep.axes[a].box_offset(tap));
    }
  }
  Coord extent = tiling.source.cells;
  if (!by_axes) {
    add_stage(stages, extent, whole);
    return;
  }
  // The last axis goes first, so that of equal maxima the first in row-major order wins.
  for (int a = rank - 1; a >= 0; --a) {
    const auto add_along_axis = [&](const AxisPass& along) {
      std::vector<AxisPass> axes;
      for (int b = 0; b < rank; ++b) axes.push_back(b == a ? along : AxisPass::identity(extent[b]));
      if (!stages.empty()) between = std::max(between, volume(rank, extent));
      add_stage(stages, extent, axes);
    };
    AxisPass along = whole[a];
    const Index kernel = sweep.axes[a].kernel;
    if (overlap && kernel > 2 * kRadix) {
      // Each cell comes to hold the maximum of `held` taps, and a few such cells then cover the window.
      const Index gap = along.phases[0][1];
      Index held = 1;
      for (; held * kRadix < kernel && (kernel / held) * along.steps > 2 * kRadix * extent[a]; held *= kRadix) {
        AxisPass widen{extent[a] - (kRadix - 1) * held * gap, 1, {{}}};
        for (Index t = 0; t < kRadix; ++t) widen.phases[0].push_back(t * held * gap);
        add_along_axis(widen);
      }
      along.phases[0].clear();
      for (Index t = 0; t < kernel; t += held) along.phases[0].push_back(std::min(t, kernel - held) * gap);
    }
    if (kernel > 1 || along.cells() != extent[a] || along.phases.size() > 1 || along.phases[0].empty() ||
        (a == 0 && stages.empty()))
      add_along_axis(along);
  }
}

template <class T>
void sum_pass(const PoolPass& pass, const T* from, T* to) {
  for_each_result<kLanes<T>>(pass, [=](Index in, Index out, auto&& tap, auto count) SW_LAMBDA {
    const auto sum = [&](Index first, Index end) SW_LAMBDA {
      Vec<T> part = load(from + in + tap(first));
      for (Index t = first + 1; t < end; ++t) part += load(from + in + tap(t));
      return part;
    };
    // Blocks keep a long sum from drifting.
    constexpr Index block = 32;
    Vec<T> total = count ? sum(0, std::min<Index>(count, block)) : Vec<T>{};
    for (Index t = block; t < count; t += block) total += sum(t, std::min<Index>(count, t + block));
    store(to + out, total);
  });
}

template <class T>
void max_pass(const PoolPass& pass, const T* from, T* to) {
  for_each_result<kLanes<T>>(pass, [=](Index in, Index out, auto&& tap, auto count) SW_LAMBDA {
    Maximum<T> best(load(from + in + tap(0)));
    for (Index t = 1; t < count; ++t) best.add(load(from + in + tap(t)));
    store(to + out, best.result());
  });
}

template <class T>
void indexed_max_pass(const PoolPass& pass, const T* from, const IntLike<T>* from_indices, T* to,
                      IntLike<T>* to_indices) {
  for_each_result<kLanes<T>>(pass, [=](Index in, Index out, auto&& tap, auto count) SW_LAMBDA {
    Vec<T> best = load(from + in + tap(0));
    Mask<T> where = load(from_indices + in + tap(0));
    for (Index t = 1; t < count; ++t) {
      const Vec<T> next = load(from + in + tap(t));
      const Mask<T> wins = ~((next <= best) | (best != best)) | where;
      best = select(wins, next, best), where = select(wins, load(from_indices + in + tap(t)), where);
    }
    store(to + out, best), store(to_indices + out, where);
  });
}

template void sum_pass(const PoolPass&, const float*, float*);
template void sum_pass(const PoolPass&, const double*, double*);
template void max_pass(const PoolPass&, const float*, float*);
template void max_pass(const PoolPass&, const double*, double*);
template void indexed_max_pass(const PoolPass&, const float*, const std::int32_t*, float*, std::int32_t*);
template void indexed_max_pass(const PoolPass&, const double*, const std::int64_t*, double*, std::int64_t*);

}  // namespace stridewise

#include "tiles/sweep.h"

#include <limits>
#include <numeric>

namespace stridewise {
namespace {

void measure_offsets(SweepAxis& axis) {
  bool first = true;
  axis.low = axis.high = axis.gap = 0;
  for (const auto& phase : axis.phases)
    for (const Tap& tap : phase) {
      if (std::exchange(first, false)) axis.low = axis.high = tap.offset;
      axis.gap = std::gcd(axis.gap, tap.offset - axis.low);
      axis.low = std::min(axis.low, tap.offset), axis.high = std::max(axis.high, tap.offset);
    }
}

bool is_pointwise(const Axis& a) {
  return a.kernel == 1 && a.before == 0 && a.out == a.size && (a.stride == 1 || a.size == 1);
}

Coord filled(Index value) {
  Coord coord;
  coord.fill(value);
  return coord;
}

Coord box_reaches(const Sweep& sweep) {
  Coord reach{};
  for (int a = 0; a < sweep.rank(); ++a) reach[a] = sweep.axes[a].box_reach();
  return reach;
}

}  // namespace

Index SweepAxis::cell_step() const { return std::gcd(stride * interleave, gap); }

bool SweepAxis::has_adjacent_taps() const {
  return std::all_of(phases.begin(), phases.end(), [&](const auto& taps) {
    return taps.size() < 2 || taps[1].offset - taps[0].offset == cell_step();
  });
}

void SweepAxis::remove_dilation() {
  if (pitch == 1 && gap > 1) interleave = gap / std::gcd(stride, gap);
}

Sweep Sweep::forward(const std::vector<Axis>& axes) {
  Sweep sweep;
  for (const Axis& a : axes) {
    SweepAxis axis{a.size, a.out, a.kernel, a.out, a.stride, 1, 0, {{}}, 0, 0, 0};
    for (Index t = 0; t < a.kernel; ++t) axis.phases[0].push_back({t, t * a.dilation - a.before});
    measure_offsets(axis);
    sweep.axes.push_back(std::move(axis));
  }
  return sweep;
}

Sweep Sweep::adjoint(const std::vector<Axis>& axes, bool aligned) {
  Sweep sweep;
  for (const Axis& a : axes) {
    const Index shift = aligned ? a.before - floor_div(a.before, a.stride) * a.stride : 0;
    SweepAxis axis{a.out, a.size, a.kernel, ceil_div(a.size + shift, a.stride), 1, a.stride, shift, {}, 0, 0, 0};
    axis.phases.resize(std::clamp<Index>(a.size + shift, 1, a.stride));
    for (Index t = a.kernel - 1; t >= 0; --t) {
      const Index cell = t * a.dilation - a.before + shift, step = floor_div(cell, a.stride);
      if (const Index phase = cell - step * a.stride; phase < std::ssize(axis.phases))
        axis.phases[phase].push_back({t, -step});
    }
    measure_offsets(axis);
    sweep.axes.push_back(std::move(axis));
  }
  return sweep;
}

Coord Sweep::phase_counts() const {
  Coord counts{};
  for (int a = 0; a < rank(); ++a) counts[a] = std::ssize(axes[a].phases);
  return counts;
}

bool Sweep::reads_padding() const {
  return std::any_of(axes.begin(), axes.end(),
                     [](const SweepAxis& a) { return a.low < 0 || (a.steps - 1) * a.stride + a.high >= a.source; });
}

Sweep Sweep::without_wide_dilation(Index widest_row_reach) && {
  for (SweepAxis& axis : axes)
    if (axis.high - axis.low > (&axis == &axes.back() ? widest_row_reach : tuning::staging::kWidestOuterReach))
      axis.remove_dilation();
  return std::move(*this);
}

std::vector<Axis> merge_axes(const std::vector<Axis>& axes) {
  std::vector<Axis> merged;
  for (const Axis& axis : axes) {
    if (is_pointwise(axis) && !merged.empty() && (axis.size == 1 || is_pointwise(merged.back()))) {
      if (axis.size != 1)
        merged.back() = {merged.back().size * axis.size, merged.back().size * axis.size, 1, 1, 1, 0, 0};
    } else if (!merged.empty() && is_pointwise(merged.back()) && merged.back().size == 1) {
      merged.back() = axis;
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

Tiling::Tiling(const Sweep& sweep, Index batch) : Tiling(sweep, batch, filled(1), box_reaches(sweep)) {}

Tiling::Tiling(const Sweep& sweep, Index batch, const Coord& granule, const Coord& reach)
    : steps{}, source{sweep.rank(), {}, {}}, target{sweep.rank(), {}, {}}, batch_(batch) {
  for (int a = 0; a < sweep.rank(); ++a) {
    const SweepAxis& axis = sweep.axes[a];
    cuts_.push_back({axis.steps, granule[a], reach[a], axis.box_stride(), axis.interleave,
                     std::min(axis.interleave, axis.steps), axis.steps_in_class(), axis.stride, axis.low, axis.pitch,
                     std::ssize(axis.phases), axis.shift, 1});
    source.step[a] = axis.cell_step(), target.step[a] = axis.interleave;
    set_steps(a, round_up(std::max<Index>(axis.steps_in_class(), 1), granule[a]));
  }
}

void Tiling::set_steps(int axis, Index n) {
  Cut& cut = cuts_[axis];
  steps[axis] = n;
  source.cells[axis] = cut.cells(n), target.cells[axis] = n * cut.phases;
  cut.count = cut.classes * ceil_div(cut.class_steps, n);
  boxes = batch_;
  for (const Cut& each : cuts_) boxes *= each.count;
}

void Tiling::shrink(Index row_cost, const std::function<bool(const Tiling&)>& small_enough) {
  while (true) {
    // A product of sizes may overflow until the boxes are of a sane size.
    double cells = 1;
    for (int a = 0; a < source.rank; ++a) cells *= double(std::max(source.cells[a], target.cells[a]));
    if (cells < 1e12 && small_enough(*this)) return;
    int best = -1;
    Index best_steps = 0;
    double least = std::numeric_limits<double>::infinity();
    for (int a = 0; a < source.rank; ++a) {
      const Cut& cut = cuts_[a];
      const Index granules = steps[a] / cut.granule;
      if (granules == 1) continue;
      const Index fewer = cut.granule * even_piece(ceil_div(cut.class_steps, cut.granule), granules - 1 - granules / 5);
      const Index overhead = a == source.rank - 1 ? row_cost : 0;
      const auto cost = [&](Index n) { return double(cut.cells(n) + overhead) / double(n); };
      // Halo added for each halving of the box. Ties go to the outer axis.
      const double added = (cost(fewer) / cost(steps[a]) - 1) / (double(steps[a]) / double(fewer) - 1);
      if (added < least) least = added, best = a, best_steps = fewer;
    }
    if (best < 0) {
      if (cells >= 1e12) throw std::bad_alloc();
      return;
    }
    set_steps(best, best_steps);
  }
}

void Tiling::locate(Index i, Place& from, Place& to, Coord& taken) const {
  for (int a = source.rank - 1; a >= 0; --a) {
    const Cut& cut = cuts_[a];
    const Index along = i % cut.count;
    i /= cut.count;
    const Index first = along % cut.classes + along / cut.classes * steps[a] * cut.interleave;
    from.origin[a] = first * cut.stride + cut.low;
    to.origin[a] = first * cut.pitch - cut.shift;
    taken[a] = std::clamp<Index>(ceil_div(cut.steps - first, cut.interleave), 0, steps[a]);
  }
  from.image = to.image = i;
}

}  // namespace stridewise

// Choosing the tile shapes of a Winograd convolution, and the input stage that all of its passes share.
#include <map>

#include "conv/winograd.h"
#include "tiles/product.h"

namespace stridewise {
namespace {

constexpr int kMaxTransformedAxes = 3;

// How much a transform magnifies rounding errors, and what the product over the axes may be in each type.
double error_growth(Index points) { return points == 1 ? 1 : points == 4 ? 1.4 : points == 6 ? 3.5 : 9; }
constexpr double kMaxErrorGrowth = 18, kMaxDoubleErrorGrowth = 360;

std::vector<Index> part_starts(const SweepAxis& axis, Index taps) {
  std::vector<Index> cells, starts;
  for (const auto& phase : axis.phases)
    for (const Tap& tap : phase) cells.push_back(axis.box_offset(tap));
  std::sort(cells.begin(), cells.end());
  std::map<Index, Index> covered;  // For each phase of the stride, the first cell past its last part.
  for (const Index cell : cells)
    if (Index& past = covered[cell % axis.box_stride()]; cell >= past) {
      starts.push_back(cell);
      past = cell + taps * axis.box_stride();
    }
  return starts;
}

Index tiles_along(const SweepAxis& axis, Index outputs) {
  const Index longer = axis.steps % axis.interleave, shorter = axis.interleave - longer;
  return longer * ceil_div(axis.steps_in_class(), outputs) + shorter * ceil_div(axis.steps / axis.interleave, outputs);
}

// The tap of a phase that reads a cell of a box, if there is one.
const Tap* tap_at(const SweepAxis& axis, Index phase, Index cell) {
  const auto& taps = axis.phases[phase];
  const Index offset = axis.low + cell * axis.cell_step();
  const auto found = std::partition_point(taps.begin(), taps.end(), [&](const Tap& t) { return t.offset < offset; });
  return found != taps.end() && found->offset == offset ? &*found : nullptr;
}

// The points at which a part's weight may differ from zero.
Span live_points(const SweepAxis& axis, const TileShape& shape, Index phase, Index start) {
  if (shape.points == 1) return {0, tap_at(axis, phase, start) ? 1 : 0};
  return {tap_at(axis, phase, start) ? 0 : 1,
          shape.points - (tap_at(axis, phase, start + (shape.taps - 1) * axis.box_stride()) ? 0 : 1)};
}

struct AxisOption {
  TileShape shape;
  std::vector<Index> starts;
  Index tiles;
  double live = 0;  // The share of its points that are multiplied.

  AxisOption(const SweepAxis& axis, const TileShape& shape)
      : shape(shape), starts(part_starts(axis, shape.taps)), tiles(tiles_along(axis, shape.outputs)) {
    for (Index phase = 0; phase < std::ssize(axis.phases); ++phase)
      for (const Index start : starts)
        live += double(live_points(axis, shape, phase, start).size()) /
                double(shape.points * starts.size() * axis.phases.size());
  }
  double products() const { return double(tiles) * double(shape.points) * double(starts.size()) * live; }
};

// No transform, and for each number of points the split that multiplies least, if that is less.
std::vector<AxisOption> axis_options(const SweepAxis& axis, Index most_points) {
  std::vector<AxisOption> options{{axis, {}}};
  for (Index points = 4; points <= most_points; points += 2) {
    AxisOption best = options[0];
    for (Index taps = 2; taps < points && taps <= axis.kernel; ++taps) {
      const AxisOption option(axis, {points, points - taps + 1, taps});
      if (option.products() < best.products()) best = option;
    }
    if (best.shape.points > 1) options.push_back(best);
  }
  return options;
}

// What it adds to staging a vector that the cells of a row lie in cache lines, or pages, of their own.
double dilation_cycles(const WinogradDesign& design, const Layout& layout, Index width) {
  using namespace tuning::winograd;
  const double gap =
      double(design.sweep.axes.back().cell_step()) * layout.stride[layout.rank - 1] * kVectorBytes / width;
  if (!layout.planar) return gap >= tuning::kPageBytes ? kLonePageCycles : 0;
  return width * kLoneLineCycles * std::min(1.0, gap / tuning::kCacheLineBytes);
}

double estimate(const ConvJob& job, const WinogradDesign& design, double tiles, double live, Index width,
                bool weight_grad, bool prepacked) {
  using namespace tuning::winograd;
  using tuning::weight_grad::kWinogradChannels, tuning::staging::box_bytes, tuning::staging::far_bytes;
  const Slots from = job.source_slots(Lanes::channels, width), to = job.target_slots(Lanes::channels, width);
  const Index phases = volume(design.sweep.rank(), design.sweep.phase_counts());
  const Index columns = to.per_unit() * ceil_div(phases, phases_per_vector(job, width));
  const double parts = design.parts(), points = design.count(&TileShape::points), depth = parts * job.inputs;
  const auto transform = [&](Transform kind, Index items) {
    return transform_cycles(kind, design.shapes) * (items + kTransformSetupItems) + kTransformSetupCycles;
  };
  double cells = design.count(&TileShape::outputs), halo = kHaloFactor;
  for (const SweepAxis& axis : design.sweep.axes) halo *= axis.box_stride();
  const bool is_dilated = design.sweep.axes.back().cell_step() > 1;
  // A task takes one group, which with channels last may be only a sliver of each cell.
  const bool is_narrow = job.groups > 1 && from.per_unit() * kVectorBytes < kSliverBytes;
  const auto staging = [&](const Layout& layout, const Slots& slots) {
    const bool is_gathered = layout.planar ? is_dilated : is_narrow;
    const double moving = staging_cycles(layout, slots) * (is_gathered ? kGatherFactor : 1);
    return cells * slots.per_unit() * (moving + (is_dilated ? dilation_cycles(design, layout, width) : 0));
  };
  double in = parts * transform(Transform::input, from.per_unit()) + halo * staging(job.source, from);
  double out = transform(weight_grad ? Transform::output_adjoint : Transform::output, columns) +
               phases * staging(job.target, to);
  if (weight_grad)
    in *= ceil_div(job.outputs, kWinogradChannels), out *= ceil_div(design.parts() * job.inputs, kWinogradChannels);
  // The points pass through L2 or L3 on their way to and from the products.
  const double vectors = points * (parts * from.per_unit() + columns + 2);
  const double moved = vectors * (vectors * kVectorBytes > box_bytes() ? kFarPointCycles : kNearPointCycles);
  if (phases > 1 && phases_per_vector(job, width) > 1) live = 1;
  if (weight_grad && parts > 1) live *= kPartsFactor;
  const double bytes = points * depth * columns * kVectorBytes;
  const double products = live * points * depth * columns / tuning::kMultiplyAddsPerCycle /
                          product_efficiency(columns) * (bytes > far_bytes() ? kFarWeightsFactor : kNearWeightsFactor);
  const double weights =
      (weight_grad ? 2 : 1) * depth * columns *
      (prepacked ? 0 : transform_cycles(Transform::weight, design.shapes) + tuning::packing::kCycles * points);
  // With few tiles, the time goes to fetching the transformed weights. Those packed ahead of
  // time belong to a whole network, which no cache holds.
  const double fetched =
      design.packs_on_the_fly ? 0 : live * bytes / (prepacked ? kMemoryBytesPerCycle : kCacheBytesPerCycle);
  // Weights transformed for one call may also outgrow the share of L3 that can be counted on.
  const double spilled =
      prepacked || design.packs_on_the_fly ? 0 : std::max(0.0, bytes - l3_share_bytes()) / kMemoryBytesPerCycle;
  const double stored = bytes / (design.packs_on_the_fly ? kOnTheFlyBytesPerCycle : kStoredBytesPerCycle) + spilled;
  // In a network, the short products of a kernel in parts were measured not to hide that fetching.
  const double multiplied = prepacked && parts > 1 ? tiles * products + fetched : std::max(tiles * products, fetched);
  const double cycles = tiles * (in + out + moved) + multiplied + stored + weights;
  if (prepacked || !tuning::has_distant_l3()) return job.groups * cycles + kSetupCycles;
  // Nothing hides the traffic between the cores there, nor that of a task which outgrows L2.
  const double handed = design.packs_on_the_fly ? 0 : bytes * (weight_grad ? kSummedByteCycles : kHandedByteCycles);
  const double outside = std::clamp((bytes + kFewestFarTiles * vectors * kVectorBytes) / caches().l2 - 0.5, 0.0, 1.0);
  const double distant = outside * tiles * (bytes * kDistantByteCycles + vectors * kDistantPointCycles);
  const double factor = 2 * std::min(job.inputs, job.outputs) <= width ? 1 : kWithinL2Factor;
  return job.groups * (cycles + handed + distant) * factor + kSetupCycles;
}

}  // namespace

Sweep winograd_sweep(const ConvJob& job) {
  Sweep sweep = job.sweep(true);
  for (SweepAxis& axis : sweep.axes) axis.remove_dilation();
  return sweep;
}

std::optional<WinogradDesign> design_winograd(const ConvJob& job, Index width, bool weight_grad, bool prepacked,
                                              Index most_points) {
  using namespace tuning::packing;
  using tuning::winograd::kMostTilesOnTheFly, tuning::winograd::on_the_fly_bytes;
  WinogradDesign design{winograd_sweep(job), {}, {}, 0};
  const int rank = design.sweep.rank();
  std::vector<std::vector<AxisOption>> options;
  Coord counts{};
  for (int a = 0; a < rank; ++a) {
    options.push_back(axis_options(design.sweep.axes[a], a < rank - kMaxTransformedAxes ? 1 : most_points));
    counts[a] = std::ssize(options[a]);
  }
  design.shapes.resize(rank), design.starts.resize(rank);
  std::optional<WinogradDesign> best;
  for_each_point(rank, counts, [&](const Coord& at) {
    double growth = 1, live = 1, tiles = job.batch;
    for (int a = 0; a < rank; ++a) {
      const AxisOption& option = options[a][at[a]];
      design.shapes[a] = option.shape, design.starts[a] = option.starts;
      growth *= error_growth(option.shape.points), tiles *= option.tiles, live *= option.live;
    }
    const double allowed = width == kLanes<float> ? kMaxErrorGrowth : kMaxDoubleErrorGrowth;
    if (growth == 1 || growth > allowed || design.parts() == 0) return;
    const double weights = double(design.count(&TileShape::points)) * job.inputs * job.outputs * kVectorBytes / width;
    const bool grows = design.count(&TileShape::points) * design.parts() > kLargeFormGrowth * job.taps;
    if (prepacked && grows && weights * design.parts() > kLargeFormBytes) return;
    design.packs_on_the_fly = !prepacked && !weight_grad && design.parts() == 1 && tiles <= kMostTilesOnTheFly &&
                              weights > on_the_fly_bytes();
    design.cycles = estimate(job, design, tiles, live, width, weight_grad, prepacked);
    if (!best || design.cycles < best->cycles) best = design;
  });
  return best;
}

Coord WinogradDesign::part_counts() const {
  Coord counts{};
  for (int a = 0; a < sweep.rank(); ++a) counts[a] = std::ssize(starts[a]);
  return counts;
}

Tiling WinogradDesign::tiling(Index batch) const {
  Coord reach{};
  for (int a = 0; a < sweep.rank(); ++a)
    reach[a] = starts[a].back() + (shapes[a].taps - 1) * sweep.axes[a].box_stride() + 1;
  return {sweep, batch, of(&TileShape::outputs), reach};
}

std::string WinogradDesign::name() const {
  std::string text = "winograd";
  for (const TileShape& shape : shapes) text += {'-', char('0' + shape.outputs), ',', char('0' + shape.taps)};
  return text;
}

std::vector<Index> WinogradDesign::tap_positions() const {
  const int rank = sweep.rank();
  const Coord kernel_strides = dense_strides(rank, sweep.of(&SweepAxis::kernel), 1);
  std::vector<Index> positions;
  for_each_point(rank, sweep.phase_counts(), [&](const Coord& phase) {
    for_each_part([&](const Coord& part) {
      for_each_point(rank, of(&TileShape::taps), [&](const Coord& tap) {
        Index position = 0;
        for (int a = 0; a < rank && position >= 0; ++a) {
          const SweepAxis& axis = sweep.axes[a];
          const Tap* const found = tap_at(axis, phase[a], starts[a][part[a]] + tap[a] * axis.box_stride());
          position = found ? position + found->index * kernel_strides[a] : -1;
        }
        positions.push_back(position);
      });
    });
  });
  return positions;
}

std::vector<Span> WinogradDesign::live_parts(Index shared) const {
  const int rank = sweep.rank();
  const Index columns = ceil_div(volume(rank, sweep.phase_counts()), shared);
  const Coord strides = dense_strides(rank, of(&TileShape::points), columns);
  std::vector<Span> live(count(&TileShape::points) * columns, Span{0, 0});
  std::vector<Index> entries(count(&TileShape::points));
  Index phases = 0;
  for_each_point(rank, sweep.phase_counts(), [&](const Coord& phase) {
    Index parts = 0;
    for_each_part([&](const Coord& part) {
      Coord counts;
      Index first = phases / shared;
      for (int a = 0; a < rank; ++a) {
        const Span points = live_points(sweep.axes[a], shapes[a], phase[a], starts[a][part[a]]);
        counts[a] = points.size(), first += points.begin * strides[a];
      }
      for (const Index entry : std::span(entries).first(list_offsets(rank, counts, strides, first, entries.data()))) {
        Span& span = live[entry];
        span = {span.size() ? std::min(span.begin, parts) : parts, std::max(span.end, parts + 1)};
      }
      ++parts;
    });
    ++phases;
  });
  return live;
}

template <class T>
WinogradInput<T>::WinogradInput(const ConvJob& job, const WinogradDesign& design, const Tiling& tiling, Index stack,
                                Index slots)
    : stage_(Stage<T>{job.source, tiling.source, job.source_slots(Lanes::channels, kLanes<T>)}),
      outputs_(design.of(&TileShape::outputs)),
      tile_steps_{},
      slots_(slots),
      slot_stride_(odd_lines<T>(stack * tiling.source.volume() * kLanes<T>)),
      points_(design.count(&TileShape::points)) {
  const int rank = design.sweep.rank();
  const Coord cell = dense_strides(rank, tiling.source.cells, kLanes<T>);
  Coord step{};
  for (int a = 0; a < rank; ++a) {
    const SweepAxis& axis = design.sweep.axes[a];
    step[a] = axis.box_stride() * cell[a], tile_steps_[a] = outputs_[a] * step[a];
    stage_->layout.size[a] = axis.cells_in_reach();
  }
  design.for_each_part([&](const Coord& part) {
    part_cells_.push_back(0);
    for (int a = 0; a < rank; ++a) part_cells_.back() += design.starts[a][part[a]] * cell[a];
  });
  most_tiles = stack * tiling.box_steps() / volume(rank, outputs_);
  tile_stride = design.parts() * slots * kLanes<T>;
  if (tile_stride * sizeof(T) % 512 == 0) tile_stride = odd_lines<T>(tile_stride);
  point_stride = odd_lines<T>(most_tiles * tile_stride);
  chain_ = {Transform::input,
            design.shapes,
            {step, slot_stride_},
            {dense_strides(rank, design.of(&TileShape::points), point_stride), kLanes<T>}};
}

template <class T>
typename WinogradInput<T>::Work WinogradInput<T>::allocate(Scratch& scratch) const {
  return {scratch.take<T>(std::min(slots_, chain_.kMaxItems) * slot_stride_), scratch.take<T>(chain_.scratch_size()),
          scratch.take<T>(points_ * point_stride), scratch.take<Index>(most_tiles), 0};
}

template <class T>
Index WinogradInput<T>::list_tiles(const Stack& stack, const Coord& tile_strides, Index* offsets,
                                   const std::function<Index(Index)>& box_start) const {
  const int rank = stage_->frame.rank;
  Index tiles = 0;
  for (Index b = 0; b < stack.size; ++b) {
    Coord counts;
    for (int a = 0; a < rank; ++a) counts[a] = ceil_div(stack.steps[b][a], outputs_[a]);
    tiles += list_offsets(rank, counts, tile_strides, box_start(b), offsets + tiles);
  }
  return tiles;
}

template <class T>
void WinogradInput<T>::run(const T* source, const Stack& stack, Span slots, Work& work) const {
  work.tiles =
      list_tiles(stack, tile_steps_, work.cells, [&](Index box) { return box * stage_->frame.volume() * kLanes<T>; });
  const Index batch = even_piece(slots.size(), chain_.kMaxItems);
  for (Index first = 0; first < slots.size(); first += batch) {
    const Index items = std::min(batch, slots.size() - first);
    stage_->load(source, stack.source_places(), {slots.begin + first, slots.begin + first + items}, work.staged,
                 slot_stride_, 0);
    for (Index tile = 0; tile < work.tiles; ++tile)
      for (Index part = 0; part < std::ssize(part_cells_); ++part)
        chain_.run(work.staged + work.cells[tile] + part_cells_[part],
                   work.points + tile * tile_stride + (part * slots_ + first) * kLanes<T>, items, work.between);
  }
}

template <class T>
std::vector<Index> WinogradInput<T>::channel_offsets(Index channels) const {
  std::vector<Index> offsets(part_cells_.size() * channels);
  list_offsets(2, {std::ssize(part_cells_), channels}, {slots_ * kLanes<T>, 1}, 0, offsets.data());
  return offsets;
}

template class WinogradInput<float>;
template class WinogradInput<double>;

}  // namespace stridewise

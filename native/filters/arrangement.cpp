#include "filters/arrangement.h"

#include <limits>

#include "filters/sums.h"
#include "runtime/threads.h"

namespace stridewise {
namespace {

struct Range {
  double least, most;
};

Range range_of(Element integers) {
  if (integers == Element::boolean) return {0, 1};
  const double count = std::ldexp(1.0, 8 * size_of(integers));
  const bool is_signed = integers == Element::int8 || integers == Element::int16 || integers == Element::int32 ||
                         integers == Element::int64;
  return is_signed ? Range{-count / 2, count / 2 - 1} : Range{0, count - 1};
}

bool fits_float(double value) {
  using Limits = std::numeric_limits<float>;
  return value == 0 || !std::isfinite(value) || (std::abs(value) >= Limits::min() && std::abs(value) <= Limits::max());
}

// Joins `inner` to `outer` if the two are not filtered and step through both arrays as one axis.
bool join(Dimension& outer, const Dimension& inner) {
  if (outer.pass >= 0 || inner.pass >= 0) return false;
  if (outer.x_step != inner.x_step * inner.size || outer.y_step != inner.y_step * inner.size) return false;
  outer = {outer.size * inner.size, outer.size * inner.size, inner.x_step, inner.y_step};
  return true;
}

void set_tile(Dimension& axis, Index wanted) {
  axis.tile = round_up(even_piece(axis.out, std::max<Index>(wanted, 1)), axis.group);
}

}  // namespace

Precision choose_precision(const Filter& filter, Element x, Element y, bool exact) {
  const bool is_box = filter.kind == Filter::Kind::box;
  bool has_constant = false, weights_fit = true, is_whole = true, averages = true;
  double gain = 1;  // The most by which a sum on the way exceeds the values.
  for (const FilterAxis& axis : filter.axes) {
    has_constant |= axis.border == Border::constant;
    if (is_box) gain = std::max<double>(gain, axis.taps);
  }
  for (const auto weights : filter.weights) {
    double total = 0;
    for (const double weight : weights) {
      weights_fit &= fits_float(weight), is_whole &= weight == std::trunc(weight), averages &= weight >= 0;
      total += std::abs(weight);
    }
    averages &= total <= 1 + 1e-6, gain *= std::max(total, 1.0);
  }
  const double constant = has_constant ? filter.constant : 0;
  const bool is_double = exact || y == Element::float64 || (size_of(x) > 2 && x != Element::float32) || !weights_fit ||
                         !fits_float(constant);
  // A pass does not turn the constant into itself, unless that is zero or the pass takes a mean.
  const bool commutes = constant == 0 || (is_box && filter.is_mean);
  if (is_float(y)) return {is_double ? 8 : 4, false, false, commutes};
  if (is_float(x)) return {8, true, !is_whole, false};

  const Range from = range_of(x), to = range_of(y);
  const double least = std::min(from.least, constant), most = std::max(from.most, constant);
  is_whole &= constant == std::trunc(constant);
  const bool is_exact_in_float = is_whole && std::max(-least, most) * gain <= 0x1p24;
  // Whole numbers wrap round at the end to what they would have after each pass.
  const bool is_narrow = is_whole && size_of(x) <= 2 && size_of(y) <= 2 && y != Element::boolean;
  if (is_narrow && !is_box && std::max(-least, most) * gain < 0x1p31) return {2, false, false, commutes};
  if (is_whole && !is_box) return {is_double || !is_exact_in_float ? 8 : 4, false, false, commutes};
  const bool stays_in_range = averages && least >= to.least && most <= to.most;
  const bool float_serves = stays_in_range && (is_box ? is_exact_in_float : std::max(-least, most) <= 0x1p16);
  // Means that are all rounded down stay within 1 for each pass, in any order.
  const bool word_serves =
      is_narrow && is_box && stays_in_range && least >= 0 && most <= 255 && gain <= MeanDivisor<Word>::kMost;
  const Index bytes = word_serves ? 2 : is_double || !float_serves ? 8 : 4;
  return {bytes, true, !is_box, commutes && stays_in_range && least >= 0};
}

Arrangement::Arrangement(const Filter& filter, const ArrayView& x, const ArrayView& y, const Precision& precision,
                         int threads)
    : threads(threads) {
  order_axes(filter, x, y, precision.commutes || filter.kind == Filter::Kind::dense);
  for (Dimension& level : levels)
    level.group = filter.kind == Filter::Kind::box ? BoxDown<float>::group_for(level.taps) : kRowGroup;
  fit_caches(filter, precision.bytes);
  share_out(filter);
}

Index Arrangement::tiles() const {
  Index count = row.tiles();
  for (const Dimension& level : levels) count *= level.tiles();
  return count;
}

// Which axis is summed along rows decides the last bits, so that depends on the shape alone and not on the strides.
void Arrangement::order_axes(const Filter& filter, const ArrayView& x, const ArrayView& y, bool commutes) {
  using namespace tuning::filters;
  std::vector<Dimension> axes;
  for (std::size_t a = 0; a < x.shape.size(); ++a) axes.push_back({x.shape[a], y.shape[a], x.strides[a], y.strides[a]});
  for (Index pass = 0; pass < std::ssize(filter.axes); ++pass) {
    const FilterAxis& given = filter.axes[pass];
    Dimension& axis = axes[given.axis];
    // Dense weights come to no harm from losing an axis of one tap, as long as another is left.
    const bool is_idle = filter.kind == Filter::Kind::dense && given.taps == 1 && axis.out == axis.size &&
                         !given.before && Index(filter.weights[0].size()) > 1;
    if (!is_idle) axis.pass = pass, axis.taps = given.taps, axis.before = given.before, axis.border = given.border;
  }
  std::erase_if(axes, [](const Dimension& axis) { return axis.pass < 0 && axis.size == 1; });

  Index last = std::ssize(axes) - 1, trailing = 1;
  for (; axes[last].pass < 0; --last) trailing *= axes[last].size;
  const auto may_be_row = [&](const Dimension& axis) {
    return commutes || axis.pass < 0 || axis.pass == std::ssize(filter.axes) - 1;
  };
  Index chosen = last;
  std::vector<Index> x_offsets{0}, y_offsets{0};
  if (trailing >= kShortRowElements) {
    while (std::ssize(axes) > last + 2 && join(axes[axes.size() - 2], axes.back())) axes.pop_back();
    chosen = std::ssize(axes) - 1;
  } else if (may_be_row(axes[last]) && axes[last].out * trailing >= kShortRowElements) {
    for (; std::ssize(axes) > last + 1; axes.pop_back()) {
      const Index inner = std::ssize(x_offsets);
      for (Index i = inner; i < inner * axes.back().size; ++i) {
        x_offsets.push_back(x_offsets[i - inner] + axes.back().x_step);
        y_offsets.push_back(y_offsets[i - inner] + axes.back().y_step);
      }
    }
  } else {
    chosen = -1;
    for (Index a = std::ssize(axes) - 1; a >= 0; --a)
      if (may_be_row(axes[a]) &&
          (chosen < 0 || (axes[chosen].out < kShortRowElements && axes[a].out > axes[chosen].out)))
        chosen = a;
  }
  row = axes[chosen], depth = std::ssize(x_offsets);
  x_row = {x, row.x_step, std::move(x_offsets)}, y_row = {y, row.y_step, std::move(y_offsets)};
  axes.erase(axes.begin() + chosen);

  for (const Dimension& axis : axes) {
    if (axis.pass >= 0 && commutes) levels.push_back(axis);
    if (axis.pass < 0 && (batch.empty() || !join(batch.back(), axis))) batch.push_back(axis);
  }
  for (Index pass = 0; pass < std::ssize(filter.axes) && !commutes; ++pass)
    for (const Dimension& axis : axes)
      if (axis.pass == pass) levels.push_back(axis);
  for (const Dimension& axis : batch) images *= axis.size;
}

void Arrangement::fit_caches(const Filter& filter, Index element_bytes) {
  using namespace tuning::filters;
  const Index cell_bytes = depth * element_bytes;
  double bytes = ring_bytes();
  if (!levels.empty()) bytes /= std::min(levels[0].taps, levels[0].size) + 2 * levels[0].group;
  const Index strip_bytes =
      levels.size() > 1 ? kLeastStripBytes : std::clamp<Index>(bytes, kLeastStripBytes, kMostStripBytes);
  row.group = kLeastRun<float>;
  set_tile(row, std::max(strip_bytes / cell_bytes, kStripOverHalo * (row.taps - 1)));
  row.room = std::min(row.tile, row.out) + row.taps - 1;
  bytes /= row.room * cell_bytes;
  for (Index a = std::ssize(levels) - 1; a > 0; --a) {
    Dimension& level = levels[a];
    const Index halo = level.taps - 1;
    set_tile(level, std::max<Index>(std::pow(bytes, 1.0 / a) - halo, std::max(kTileOverHalo * halo, level.group)));
    // A whole axis needs no halo, since its borders are its own cells.
    const bool is_whole = level.tile >= level.out && level.out + halo - level.before >= level.size;
    level.room = is_whole && filter.kind != Filter::Kind::dense ? level.size : std::min(level.tile, level.out) + halo;
    bytes /= level.room;
  }
}

void Arrangement::share_out(const Filter& filter) {
  using namespace tuning::filters;
  double taps = row.taps;
  elements = double(images) * row.out * depth;
  for (const Dimension& level : levels) {
    elements *= level.out;
    taps = filter.kind == Filter::Kind::dense ? taps * level.taps : taps + level.taps;
  }
  if (filter.kind == Filter::Kind::box) taps = kBoxTaps * filter.axes.size();
  threads = threads_for(elements * filter.terms() * (taps + kMoveTaps) / kLeastRun<float>, threads);
  const Index wanted = threads > 1 ? tuning::threads::kFewTasks * threads : 1;
  if (!levels.empty()) {
    Dimension& streamed = levels[0];
    set_tile(streamed, streamed.out);
    const Index others = tiles() * images, most = std::max<Index>(streamed.out / (kTileOverHalo * streamed.taps), 1);
    Index bands = std::min(ceil_div(wanted, others), most);
    if (bands * others < wanted && others % threads) bands = round_up(bands, threads);
    set_tile(streamed, ceil_div(streamed.out, bands));
    streamed.room = std::min(streamed.taps + streamed.group - 1, streamed.size);
  }
  images_per_task = ceil_div(images, ceil_div(threads > 1 ? tuning::threads::kManyTasks * threads : 1, tiles()));
}

}  // namespace stridewise

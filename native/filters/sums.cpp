#include "filters/sums.h"

#include <algorithm>

#include "tuning.h"

namespace stridewise {
namespace {

constexpr int kPhases = 4, kWidestPhasedStep = 4;
constexpr Index kBoxRadix = 4, kBoxLevels = 3, kBoxUnit = 64;

// The taps that are summed by themselves, which keeps a long sum from drifting.
Index block_for(Index taps) { return taps <= 128 * 128 ? 128 : Index(std::sqrt(taps)); }

template <int Count>
struct Vectors {};

// Covers a run with strips of `Wide` vectors, then of `Narrow` ones. The last may overlap the one before it.
template <class T, int Wide, int Narrow, class Strip>
SW_INLINE void for_each_strip(Index count, Strip&& strip) {
  constexpr Index V = kLanes<T>;
  count = std::max(count, kLeastRun<T>);
  Index i = 0;
  // A narrow strip waits for its own sums, so more than one of them takes as long as a wide one.
  for (; count >= Wide * V && count - i > Narrow * V; i += Wide * V)
    strip(std::min(i, count - Wide * V), Vectors<Wide>{});
  for (; i < count; i += Narrow * V) strip(std::min(i, count - Narrow * V), Vectors<Narrow>{});
}

template <class T, int Width>
SW_INLINE void add_chain_down(Vec<T> (&sums)[kRowGroup][Width], const T* const* rows, Index at, const T* weights,
                              Index length) {
  // Adds row `j` to the results from `first` to `last`.
  const auto add_row = [&](Index j, int first, int last) SW_LAMBDA {
    const T *row = rows[j] + at, *weight = opaque(weights + j);
    Vec<T> values[Width];
    SW_EACH(v, Width) values[v] = in_register(load(row + v * kLanes<T>));
    SW_EACH(r, kRowGroup) {
      if (r < first || r > last) continue;
      const Vec<T> factor = splat(weight[-r]);
      SW_EACH(v, Width) sums[r][v] = pinned(sums[r][v] + factor * values[v]);
    }
  };
  if (length < kRowGroup - 1) {
    for (Index t = 0; t < length; ++t) {
      const Vec<T> factor = splat(weights[t]);
      SW_EACH(r, kRowGroup)
        SW_EACH(v, Width) sums[r][v] += factor * load(rows[t + r] + at + v * kLanes<T>);
    }
    return;
  }
  SW_EACH(j, kRowGroup - 1) add_row(j, 0, j);
  for (Index j = kRowGroup - 1; j < length; ++j) add_row(j, 0, kRowGroup - 1);
  SW_EACH(j, kRowGroup - 1) add_row(length + j, j + 1, kRowGroup - 1);
}

template <int First>
constexpr int lane_after(int lane) {
  return First + lane;
}

// sums[p] takes sums[p - 1] from `Step` lanes earlier, for each phase in turn. `last` holds the vectors before these.
template <int Step, class T, int Width>
SW_INLINE void join_phases(Vec<T> (&sums)[kPhases][Width], Vec<T> (&last)[kPhases - 1]) {
  constexpr int V = kLanes<T>, first = std::max(V - Step, 0);
  SW_EACH(p, kPhases - 1) {
    SW_EACH(v, Width) sums[p + 1][v] += shuffle<V, lane_after<first>>(v ? sums[p][v - 1] : last[p], sums[p][v]);
    last[p] = sums[p][Width - 1];
  }
}

// A load that straddles cache lines takes as long as two products. So four neighbouring taps share one, each with sums
// of its own, which are shifted into place at the end.
template <class T>
void sum_in_phases(const T* row, const T* all_weights, Span taps, Index step, Index count, T* target,
                   Prefetcher& prefetcher) {
  constexpr Index V = kLanes<T>;
  const Index lag = (kPhases - 1) * step, rest = taps.size() % kPhases;
  const T *const weights = all_weights + taps.begin, *const end = weights + taps.size() - rest;
  row += taps.begin * step + lag;
  Vec<T> last[kPhases - 1] = {};
  const auto strip = [&]<int Width>(Index i, Vectors<Width>) SW_LAMBDA {
    Vec<T> sums[kPhases][Width];
    SW_EACH(p, kPhases)
      SW_EACH(v, Width) sums[p][v] = Vec<T>{};
    const T *cells = row + i, *weight = weights;
    const auto add = [&](Index phases) SW_LAMBDA {
      Vec<T> values[Width];
      SW_EACH(v, Width) values[v] = in_register(load(cells + v * V));
      SW_EACH(p, kPhases) {
        if (p >= phases) break;
        const Vec<T> factor = splat(weight[p]);
        SW_EACH(v, Width) sums[p][v] = pinned(sums[p][v] + factor * values[v]);
      }
    };
    for (; weight != end; weight += kPhases, cells += kPhases * step) add(kPhases);
    if (rest) add(rest);
    with_constant<kWidestPhasedStep>(step, [&](auto s) SW_LAMBDA { join_phases<s, T, Width>(sums, last); });
    if (i < 0) return;
    SW_EACH(v, Width) {
      T* const results = target + i + v * V;
      Vec<T> sum = sums[kPhases - 1][v];
      if (taps.begin) sum += Width > 1 ? load(results) : load_some(results, count - i, target + count);
      store_some(results, sum, Width > 1 ? V : count - i);
    }
  };
  constexpr int wide = kRegisters >= 32 ? 4 : 3;
  for (Index i = -round_up(lag, V); i < count;) {
    if (i >= 0 && i + wide * V <= count)
      prefetcher.fetch_some(), strip(i, Vectors<wide>{}), i += wide * V;
    else
      strip(i, Vectors<1>{}), i += V;
  }
}

// A power of two that keeps a sum of so many values from overflowing, and changes none of its digits.
template <class T>
double headroom(Index taps) {
  return kIsWord<T> ? 1 : 1 / double(std::bit_ceil(std::uint64_t(taps)));
}

}  // namespace

template <class T>
Chains<T>::Chains(std::vector<WeightedTap> taps) {
  constexpr Index longest = tuning::filters::kLongestChainRows;
  const auto place = [](const WeightedTap& tap) { return std::tuple(tap.row / longest, tap.offset, tap.row); };
  std::ranges::sort(taps, {}, place);
  const Index block = block_for(std::ssize(taps));
  Index in_block = 0;
  for (const WeightedTap& tap : taps) {
    Chain* last = chains.empty() ? nullptr : &chains.back();
    if (last && last->length < longest && tap.row == last->row + last->length && tap.offset == last->offset) {
      ++last->length;
    } else {
      if (in_block >= block) block_ends.push_back(std::ssize(chains)), in_block = 0;
      chains.push_back({tap.row, tap.offset, 1});
    }
    weights.push_back(number_as<T>(tap.weight)), ++in_block;
  }
  block_ends.push_back(std::ssize(chains));
}

template <class T>
void sum_down(const Chains<T>& taps, const T* const* rows, Index start, Index count, T* const* targets,
              Truncation truncation, Prefetcher& prefetcher) {
  for_each_strip<T, 3, 1>(count, [&]<int Width>(Index i, Vectors<Width>) SW_LAMBDA {
    prefetcher.fetch_some();
    const auto* chain = taps.chains.data();
    const T* weights = taps.weights.data();
    bool adds = false;
    for (const Index end : taps.block_ends) {
      Vec<T> sums[kRowGroup][Width];
      SW_EACH(r, kRowGroup)
        SW_EACH(v, Width) sums[r][v] = Vec<T>{};
      for (const auto* last = taps.chains.data() + end; chain != last; weights += chain->length, ++chain)
        add_chain_down<T, Width>(sums, rows + chain->row, start + i + chain->offset, weights, chain->length);
      if (std::exchange(adds, true))
        SW_EACH(r, kRowGroup)
          SW_EACH(v, Width) sums[r][v] += load(targets[r] + i + v * kLanes<T>);
      if (truncation.applies && end == taps.block_ends.back())
        SW_EACH(r, kRowGroup)
          SW_EACH(v, Width) sums[r][v] = truncation(sums[r][v]);
      SW_EACH(r, kRowGroup) {
        T* target = targets[r] + i;
        SW_EACH(v, Width) store(target + v * kLanes<T>, sums[r][v]);
      }
    }
  });
}

template <class T>
SumAlong<T>::SumAlong(std::vector<WeightedTap> taps, T divisor) : taps_(std::move(taps)), divisor_{divisor} {
  if (std::ssize(taps_) > kPhases + 1 && divisor == 1 && !kIsWord<T>) step_ = taps_[1].offset;
  for (const WeightedTap& tap : taps_) {
    if (tap.row || tap.offset != std::ssize(weights_) * step_) step_ = 0;
    weights_.push_back(number_as<T>(tap.weight));
  }
  if (step_ > std::min<Index>(kWidestPhasedStep, kLanes<T>)) step_ = 0;
}

template <class T>
void SumAlong<T>::operator()(const T* const* rows, Index count, T* target, Prefetcher& prefetcher) const {
  if (!step_) return sum_plainly(rows, count, target, prefetcher);
  const Index taps = std::ssize(taps_), block = kPhases * block_for(taps / kPhases);
  if constexpr (!kIsWord<T>)
    for (Index b = 0; b * block < taps; ++b)
      sum_in_phases(rows[0], weights_.data(), piece(b, block, taps), step_, count, target, prefetcher);
}

template <class T>
void SumAlong<T>::sum_plainly(const T* const* rows, Index count, T* target, Prefetcher& prefetcher) const {
  const WeightedTap* const taps = taps_.data();
  const T* const weights = weights_.data();
  const MeanDivisor<T> divisor = divisor_;
  const Index end = std::ssize(taps_), block = block_for(end);
  for_each_strip<T, 8, 2>(count, [&]<int Width>(Index i, Vectors<Width>) SW_LAMBDA {
    prefetcher.fetch_some();
    for (Index first = 0; first == 0 || first < end; first += block) {
      Vec<T> sums[Width];
      SW_EACH(v, Width) sums[v] = Vec<T>{};
      for (Index t = first; t < std::min(first + block, end); ++t) {
        const T* cells = opaque(rows[taps[t].row] + i + taps[t].offset);
        SW_EACH(v, Width) sums[v] += weights[t] * load(cells + v * kLanes<T>);
      }
      if (divisor.value != 1)
        SW_EACH(v, Width) sums[v] = divisor(sums[v]);
      if (first)
        SW_EACH(v, Width) sums[v] += load(target + i + v * kLanes<T>);
      SW_EACH(v, Width) store(target + i + v * kLanes<T>, sums[v]);
    }
  });
}

template <class T>
Index BoxDown<T>::group_for(Index taps) {
  return std::min(taps, std::max<Index>(tuning::filters::kLeastBoxGroupRows, std::sqrt(taps)));
}

template <class T>
BoxDown<T>::BoxDown(Index taps, bool is_mean) : taps(taps), group(group_for(taps)), totals(taps / group - 1) {
  if (totals < 2) totals = 0;
  if (is_mean) scale = headroom<T>(taps), divisor = {T(taps * scale)};
}

template <class T>
void BoxDown<T>::operator()(Index index, const T* const* rows, Index start, Index count, T* const* targets, T* kept,
                            Index pitch, Truncation truncation, Prefetcher& prefetcher) const {
  constexpr Index V = kLanes<T>;
  const BoxDown box = *this;
  const Index oldest = totals ? index % totals : 0;
  const auto total = [&](Index t) SW_LAMBDA {
    return kept + (oldest + t < box.totals ? oldest + t : oldest + t - box.totals) * pitch;
  };
  for_each_strip<T, 4, 1>(count, [&]<int Width>(Index i, Vectors<Width>) SW_LAMBDA {
    Vec<T> sums[Width];
    const auto clear = [&]() SW_LAMBDA {
      SW_EACH(v, Width) sums[v] = Vec<T>{};
    };
    const auto add = [&](const T* row, T factor) SW_LAMBDA {
      SW_EACH(v, Width) sums[v] += (kIsWord<T> ? T(1) : factor) * load(row + v * V);
    };
    const auto keep = [&](T* row) SW_LAMBDA {
      SW_EACH(v, Width) store(row + v * V, sums[v]);
    };
    for (Index t = index && box.totals ? box.totals - 1 : 0; t < box.totals; ++t) {
      clear();
      for (Index j = (t + 1) * box.group; j < (t + 2) * box.group; ++j) add(rows[j] + start + i, box.scale);
      keep(total(t) + i);
    }
    clear();
    for (Index j = box.group - 1; j >= 0; --j) add(rows[j] + start + i, box.scale), keep(targets[j] + i);
    clear();
    for (Index t = 0; t < box.totals; ++t) add(total(t) + i, 1);
    for (Index j = (box.totals + 1) * box.group; j < box.taps; ++j) add(rows[j] + start + i, box.scale);
    for (Index j = 0; j < box.group; ++j) {
      if (j % 4 == 0) prefetcher.fetch_some();
      if (j) add(rows[box.taps + j - 1] + start + i, box.scale);
      T* target = targets[j] + i;
      SW_EACH(v, Width) {
        const Vec<T> sum = load(target + v * V) + sums[v];
        store(target + v * V, box.divisor.value == 1 ? sum : truncation(box.divisor(sum)));
      }
    }
  });
}

template <class T>
BoxAlong<T>::BoxAlong(Index taps, Index step, bool is_mean) : taps_(taps), step_(step) {
  std::vector<WeightedTap> window;
  Index unit = 1, left = taps, level = 0;
  const auto weight = [&] { return level || !is_mean ? 1 : headroom<T>(taps); };
  for (; level < kBoxLevels && left >= 2 * kBoxRadix * unit; ++level, unit *= kBoxRadix) {
    for (; left % (kBoxRadix * unit); left -= unit) window.push_back({level, (left - unit) * step, weight()});
    std::vector<WeightedTap> parts;
    for (Index t = 0; t < kBoxRadix; ++t) parts.push_back({level, t * unit * step, weight()});
    levels_.emplace_back(std::move(parts));
  }
  if (left >= 2 * kBoxRadix * unit) {
    top_.emplace(left / unit, false);
    window.push_back({level + 1, 0, 1});
  } else {
    for (; left; left -= unit) window.push_back({level, (left - unit) * step, weight()});
  }
  window_ = SumAlong<T>(std::move(window), is_mean ? taps * headroom<T>(taps) : 1);
}

template <class T>
auto BoxAlong<T>::take_buffers(Index count, Scratch& scratch) const -> Buffers {
  const Index width = kBoxUnit * step_;
  const Index room = count + taps_ * step_ + (top_ ? (top_->group + 1) * width : kLeastRun<T>);
  Buffers buffers{};
  for (std::size_t level = 1; level <= levels_.size() + top_.has_value(); ++level)
    buffers.levels[level] = scratch.take<T>(room);
  if (!top_) return buffers;
  buffers.rows = scratch.take<const T*>(room / width), buffers.targets = scratch.take<T*>(room / width);
  for (Index r = 0; r < room / width; ++r) {
    buffers.rows[r] = buffers.levels[kBoxLevels] + r * width;
    buffers.targets[r] = buffers.levels[kBoxLevels + 1] + r * width;
  }
  buffers.totals = scratch.take<T>(top_->totals * width);
  return buffers;
}

template <class T>
void BoxAlong<T>::operator()(T* row, Index count, T* target, Buffers& buffers, Prefetcher& prefetcher) const {
  buffers.levels[0] = row;
  Index unit = 1;
  for (std::size_t level = 0; level < levels_.size(); ++level) {
    unit *= kBoxRadix;
    levels_[level](buffers.levels, count + (taps_ - unit) * step_, buffers.levels[level + 1], prefetcher);
  }
  const Index width = kBoxUnit * step_;
  for (Index index = 0, r = 0; top_ && r * width < count; ++index, r += top_->group)
    (*top_)(index, buffers.rows + r, 0, width, buffers.targets + r, buffers.totals, width, {}, prefetcher);
  window_(buffers.levels, count, target, prefetcher);
}

#define SW_INSTANTIATE(T)     \
  template struct Chains<T>;  \
  template class SumAlong<T>; \
  template struct BoxDown<T>; \
  template class BoxAlong<T>; \
  template void sum_down(const Chains<T>&, const T* const*, Index, Index, T* const*, Truncation, Prefetcher&)
SW_INSTANTIATE(Word);
SW_INSTANTIATE(float);
SW_INSTANTIATE(double);
#undef SW_INSTANTIATE

}  // namespace stridewise

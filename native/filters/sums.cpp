#include "filters/sums.h"

#include <algorithm>
#include <bit>

#include "tuning.h"

namespace stridewise {
namespace {

constexpr Index kLongestChainDown = tuning::filters::kLongestChainRows;
constexpr int kLongestChainAlong = 4;  // Its weights stay in registers.
constexpr Index kLeastBlock = 128;

constexpr Index kBoxRadix = 4, kBoxLevels = 3, kBoxUnit = 64;

// Joins taps that follow one another by these steps. `band` puts together those that may share a chain.
template <class T>
Chains<T> link(std::vector<WeightedTap>& taps, Index row_step, Index offset_step, Index longest,
               Index (*band)(const WeightedTap&)) {
  const auto key = [band](const WeightedTap& tap) { return std::tuple(band(tap), tap.offset, tap.row); };
  std::sort(taps.begin(), taps.end(), [&](const auto& a, const auto& b) { return key(a) < key(b); });
  const Index block = std::max(kLeastBlock, Index(std::sqrt(taps.size())));
  Chains<T> linked;
  Index in_block = 0;
  for (const WeightedTap& tap : taps) {
    auto* last = linked.chains.empty() ? nullptr : &linked.chains.back();
    if (last && last->length < longest && tap.row == last->row + last->length * row_step &&
        tap.offset == last->offset + last->length * offset_step) {
      ++last->length;
    } else {
      if (in_block >= block) linked.block_ends.push_back(std::ssize(linked.chains)), in_block = 0;
      linked.chains.push_back({tap.row, tap.offset, 1});
    }
    linked.weights.push_back(T(tap.weight)), ++in_block;
  }
  linked.block_ends.push_back(std::ssize(linked.chains));
  return linked;
}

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

template <int Length, class T, int Width>
SW_INLINE void add_chain_along(Vec<T> (&sums)[Width], const T* row, const T* weights) {
  Vec<T> factors[Length];
  SW_EACH(t, Length) factors[t] = splat(weights[t]);
  SW_EACH(j, Width + Length - 1) {
    const Vec<T> value = Length > 1 ? pinned(load(row + j * kLanes<T>)) : load(row + j * kLanes<T>);
    SW_EACH(t, Length) {
      if (j - t >= 0 && j - t < Width) sums[j - t] += factors[t] * value;
    }
  }
}

// A power of two that keeps a sum of so many values from overflowing, and changes none of its digits.
double headroom(Index taps) { return 1.0 / double(std::bit_ceil(std::uint64_t(taps))); }

}  // namespace

template <class T>
Chains<T> Chains<T>::down(std::vector<WeightedTap> taps) {
  return link<T>(taps, 1, 0, kLongestChainDown, [](const WeightedTap& tap) { return tap.row / kLongestChainDown; });
}

template <class T>
Chains<T> Chains<T>::along(std::vector<WeightedTap> taps) {
  return link<T>(taps, 0, kLanes<T>, kLongestChainAlong, [](const WeightedTap& tap) {
    return tap.offset / (kLongestChainAlong * kLanes<T>)*kLanes<T> + tap.offset % kLanes<T>;
  });
}

template <class T>
void sum_down(const Chains<T>& taps, const T* const* rows, Index start, Index count, T* const* targets) {
  for_each_strip<T, 3, 1>(count, [&]<int Width>(Index i, Vectors<Width>) SW_LAMBDA {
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
      SW_EACH(r, kRowGroup) {
        T* target = targets[r] + i;
        SW_EACH(v, Width) store(target + v * kLanes<T>, sums[r][v]);
      }
    }
  });
}

template <class T>
void sum_along(const Chains<T>& taps, const T* const* rows, Index count, T* target, T divisor) {
  for_each_strip<T, 8, 2>(count, [&]<int Width>(Index i, Vectors<Width>) SW_LAMBDA {
    const auto* chain = taps.chains.data();
    const T* weights = taps.weights.data();
    bool adds = false;
    for (const Index end : taps.block_ends) {
      Vec<T> sums[Width];
      SW_EACH(v, Width) sums[v] = Vec<T>{};
      for (const auto* last = taps.chains.data() + end; chain != last; weights += chain->length, ++chain) {
        const T* row = opaque(rows[chain->row] + i + chain->offset);
        switch (chain->length) {
          case 1: add_chain_along<1, T, Width>(sums, row, weights); break;
          case 2: add_chain_along<2, T, Width>(sums, row, weights); break;
          case 3: add_chain_along<3, T, Width>(sums, row, weights); break;
          default: add_chain_along<kLongestChainAlong, T, Width>(sums, row, weights);
        }
      }
      if (divisor != 1)
        SW_EACH(v, Width) sums[v] /= divisor;
      if (std::exchange(adds, true))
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
  if (is_mean) scale = headroom(taps), divisor = taps * scale;
}

template <class T>
void BoxDown<T>::operator()(Index index, const T* const* rows, Index start, Index count, T* const* targets, T* kept,
                            Index pitch) const {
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
      SW_EACH(v, Width) sums[v] += factor * load(row + v * V);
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
      if (j) add(rows[box.taps + j - 1] + start + i, box.scale);
      T* target = targets[j] + i;
      // A division leaves the mean of equal small numbers exact, where a reciprocal would not.
      SW_EACH(v, Width) store(target + v * V, (load(target + v * V) + sums[v]) / box.divisor);
    }
  });
}

template <class T>
BoxAlong<T>::BoxAlong(Index taps, Index step, bool is_mean) : taps_(taps), step_(step) {
  if (is_mean) divisor_ = taps * headroom(taps);
  std::vector<WeightedTap> window;
  Index unit = 1, left = taps, level = 0;
  const auto weight = [&] { return level || !is_mean ? 1 : headroom(taps); };
  for (; level < kBoxLevels && left >= 2 * kBoxRadix * unit; ++level, unit *= kBoxRadix) {
    for (; left % (kBoxRadix * unit); left -= unit) window.push_back({level, (left - unit) * step, weight()});
    std::vector<WeightedTap> parts;
    for (Index t = 0; t < kBoxRadix; ++t) parts.push_back({level, t * unit * step, weight()});
    levels_.push_back(Chains<T>::along(std::move(parts)));
  }
  if (left >= 2 * kBoxRadix * unit) {
    top_.emplace(left / unit, false);
    window.push_back({level + 1, 0, 1});
  } else {
    for (; left; left -= unit) window.push_back({level, (left - unit) * step, weight()});
  }
  window_ = Chains<T>::along(std::move(window));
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
void BoxAlong<T>::operator()(T* row, Index count, T* target, Buffers& buffers) const {
  buffers.levels[0] = row;
  Index unit = 1;
  for (std::size_t level = 0; level < levels_.size(); ++level) {
    unit *= kBoxRadix;
    sum_along(levels_[level], buffers.levels, count + (taps_ - unit) * step_, buffers.levels[level + 1]);
  }
  const Index width = kBoxUnit * step_;
  for (Index index = 0, r = 0; top_ && r * width < count; ++index, r += top_->group)
    (*top_)(index, buffers.rows + r, 0, width, buffers.targets + r, buffers.totals, width);
  sum_along(window_, buffers.levels, count, target, divisor_);
}

template struct Chains<float>;
template struct Chains<double>;
template struct BoxDown<float>;
template struct BoxDown<double>;
template class BoxAlong<float>;
template class BoxAlong<double>;
template void sum_down(const Chains<float>&, const float* const*, Index, Index, float* const*);
template void sum_down(const Chains<double>&, const double* const*, Index, Index, double* const*);
template void sum_along(const Chains<float>&, const float* const*, Index, float*, float);
template void sum_along(const Chains<double>&, const double* const*, Index, double*, double);

}  // namespace stridewise

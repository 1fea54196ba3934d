// Convolution with one input channel in each group, and `multiplier` filters on it.
//
// Weights are contiguous, with the filters first or last as the channels are. The bias is contiguous, or null.
// The problem counts the channels of the result.

// A fixed window's taps, which the compiler can count.
template <int a = 0>
__device__ constexpr int fixed_taps() {
  if constexpr (a == kRank) return 1;
  else return kWindow[a].kernel * fixed_taps<a + 1>();
}

template <int a = kRank - 1>
__device__ Index flat_tap(const Problem& problem, const Point& tap) {
  if constexpr (!kFixed) return flatten<&Axis::kernel>(problem, tap);
  else if constexpr (a == 0) return tap.at[0];
  else return flat_tap<a - 1>(problem, tap) * (fixed_taps<a>() / fixed_taps<a + 1>()) + tap.at[a];
}

extern "C" __global__ void depthwise(Problem problem, View<const T> x, const T* w, const T* bias, View<T> y, Index multiplier, Index taps) {
  for_own_tiles<&Axis::out>(problem, [&](Index image, Index filter, const Point& corner) {
    const WindowTile tile(problem, corner);
    const Index channel = multiplier == 1 ? filter : filter / multiplier;
    const T* weights = w + filter * (problem.channels_last ? 1 : taps);
    const Index step = problem.channels_last ? problem.channels : 1;
    Sum sums[kTile];
    tile.walk([&](const Point& cell, bool is_inside) { return x.read(image, channel, cell, is_inside); },
              [&](int place, T value, const Point&, const Point& tap, bool) { sums[place].add(value * read_if(advanced(weights, flat_tap(problem, tap) * step), true)); });
    const T offset = bias ? bias[filter] : T(-0.0);
    tile.for_each_place([&](int place, const Point& window) { y(image, filter, window) = sums[place].value() + offset; });
  });
}

extern "C" __global__ void depthwise_input_grad(Problem problem, View<const T> dy, const T* w, const T* bias, View<T> dx, Index multiplier, Index taps) {
  for_own_tiles<&Axis::size>(problem, [&](Index image, Index channel, const Point& corner) {
    const CellTile tile(problem, corner);
    const Index step = problem.channels_last ? problem.channels * multiplier : 1;
    Sum sums[kTile];
#pragma unroll 1
    for (Index filter = channel * multiplier; filter < (channel + 1) * multiplier; ++filter) {
      const T* weights = w + filter * (problem.channels_last ? 1 : taps);
      tile.walk([&](const Point& window, bool is_inside) { return dy.read(image, filter, window, is_inside); },
                [&](int place, T value, const Point&, const Point& tap, bool) { sums[place].add(value * read_if(advanced(weights, flat_tap(problem, tap) * step), true)); });
    }
    const T offset = bias ? bias[channel] : T(-0.0);
    tile.for_each_place([&](int place, const Point& cell) { dx(image, channel, cell) = sums[place].value() + offset; });
  });
}

// There are too few weights to keep a card busy, so their sums are dealt out in `parts`, which the caller adds.
// `partial` is contiguous, (part, filter, flat tap).
//
// A block takes one part of `lanes` neighbouring filters. With a fixed window its threads sum all the taps; otherwise one.
extern "C" __global__ void __launch_bounds__(kBlockThreads)
depthwise_weight_grad(Problem problem, View<const T> x, View<const T> dy, T* partial, Index multiplier, Index taps, Index parts, Index lanes) {
  constexpr int kTaps = kFixed ? fixed_taps() : 1, kShared = kTaps < 16 ? kTaps : 16;
  __shared__ T shared[kShared][kBlockThreads + 1];
  Index block = blockIdx.x, row = threadIdx.x;
  const Index rows = kBlockThreads / lanes, lane = take_digit(row, lanes);
  const Index first_tap = kFixed ? 0 : take_digit(block, taps);
  const Index filter = take_digit(block, ceil_divide(problem.channels, lanes)) * lanes + lane, part = block;
  const Index channel = filter / multiplier, tiles = filter < problem.channels ? problem.batch * count_tiles<&Axis::out>(problem) : 0;
  Index rest = first_tap;
  const Point only_tap = take_corner<&Axis::kernel>(problem, rest);
  Sum sums[kTaps];
  for (Index number = part * rows + row; number < tiles; number += parts * rows) {
    Index image = number;
    const Point corner = take_corner<&Axis::out>(problem, image);
    if constexpr (kFixed) {
      const WindowTile tile(problem, corner);
      T gradients[kTile] = {};
      bool is_real[kTile] = {};
      tile.for_each_place([&](int place, const Point& window) { gradients[place] = dy(image, filter, window), is_real[place] = true; });
      tile.walk([&](const Point& cell, bool is_inside) { return x.read(image, channel, cell, is_inside); },
                [&](int place, T value, const Point&, const Point& tap, bool) {
                  if (is_real[place]) sums[flat_tap(problem, tap)].add(value * gradients[place]);
                });
    } else {
      Point cell;
      bool is_inside = true;
      EACH_AXIS(a) {
        const Axis& axis = problem.axes[a];
        cell.at[a] = corner.at[a] * axis.stride - axis.before + only_tap.at[a] * axis.dilation;
        is_inside &= is_within(cell.at[a], axis.size);
      }
      if (is_inside) sums[0].add(x(image, channel, cell) * dy(image, filter, corner));
    }
  }
  UNROLLED for (int start = 0; start < kTaps; start += kShared) {
    const int count = kTaps - start < kShared ? kTaps - start : kShared;
    if (start) __syncthreads();
    UNROLLED for (int tap = 0; tap < count; ++tap) shared[tap][threadIdx.x] = sums[start + tap].value();
    __syncthreads();
    for (Index tap = row; tap < count && filter < problem.channels; tap += rows) {
      T total = 0;
      for (Index other = lane; other < kBlockThreads; other += lanes) total += shared[tap][other];
      partial[(part * problem.channels + filter) * taps + first_tap + start + tap] = total;
    }
  }
}

// What every kernel shares. The launch code puts the element type `T` and the spatial rank `kRank` before this text.
//
// One thread computes one result and reads whatever it needs, so there are no atomics and results repeat. No thread
// talks to another and no header is included, so NVRTC needs no toolkit and a plain loop can stand in for the grid.

using Index = long long;

// At low ranks, loops over the axes are unrolled so that points stay in registers. The highest would then take minutes to compile.
constexpr bool kUnrolled = kRank <= 4;
#define EACH_AXIS(a) _Pragma("unroll (kUnrolled ? kRank : 1)") for (int a = 0; a < kRank; ++a)

// The structs that kernels take by value hold only 8-byte members, in the order in which launch.py packs them.

// Tap t of window o reads cell o * stride - before + t * dilation. A kernel of 0 stands for adaptive bins.
struct Axis {
  Index size, out, kernel, stride, dilation, before, after;
  Index period;  // The windows that hold one cell are this far apart: dilation / gcd(stride, dilation).
};

struct Problem {
  Index batch, channels, channels_last;
  Axis axes[kRank];
};

struct Point {
  Index at[kRank];
};

// An array as (image, channel, *space), with strides in elements, of any sign.
template <class Element>
struct View {
  Element* data;
  Index image_stride, channel_stride, strides[kRank];

  __device__ Index offset(Index image, Index channel, const Point& point) const {
    Index total = image * image_stride + channel * channel_stride;
    EACH_AXIS(a) total += point.at[a] * strides[a];
    return total;
  }
  __device__ Element& operator()(Index image, Index channel, const Point& point) const { return data[offset(image, channel, point)]; }
};

// Pointers to members, to say whether a point lies among the cells, the windows or the taps.
using Extent = Index Axis::*;

template <Extent extent>
__device__ Index volume(const Problem& problem) {
  Index total = 1;
  EACH_AXIS(a) total *= problem.axes[a].*extent;
  return total;
}

template <Extent extent>
__device__ Index flatten(const Problem& problem, const Point& point) {
  Index flat = 0;
  EACH_AXIS(a) flat = flat * problem.axes[a].*extent + point.at[a];
  return flat;
}

// Takes the lowest digit, in base `base`, off `number`.
__device__ inline Index take_digit(Index& number, Index base) {
  const Index rest = number / base, digit = number - rest * base;
  number = rest;
  return digit;
}

template <Extent extent>
__device__ Point take_point(const Problem& problem, Index& number) {
  Point point;
  EACH_AXIS(back) point.at[kRank - 1 - back] = take_digit(number, problem.axes[kRank - 1 - back].*extent);
  return point;
}

// Shares the numbers below `count` among the threads of a grid of any size.
template <class Task>
__device__ void for_own_numbers(Index count, Task task) {
  const Index threads = Index(gridDim.x) * blockDim.x;
  for (Index number = Index(blockIdx.x) * blockDim.x + threadIdx.x; number < count; number += threads) task(number);
}

// Calls task(image, channel, point) for this thread's elements. Neighbouring threads get neighbours in memory.
template <Extent extent, class Task>
__device__ void for_own_elements(const Problem& problem, Task task) {
  for_own_numbers(problem.batch * problem.channels * volume<extent>(problem), [&](Index number) {
    Index channel = problem.channels_last ? take_digit(number, problem.channels) : 0;
    const Point point = take_point<extent>(problem, number);
    if (!problem.channels_last) channel = take_digit(number, problem.channels);
    task(number, channel, point);
  });
}

// Evenly spaced positions along one axis, each with the tap that joins it to the thread's own position.
struct Run {
  Index first, count, step, first_tap, tap_step;
};

// For a numerator of at least 0.
__device__ inline Index ceil_divide(Index numerator, Index divisor) { return divisor == 1 ? numerator : (numerator + divisor - 1) / divisor; }

// The cells of window `o` from `low` up to, but without, `high`.
__device__ inline Run cells_between(const Axis& axis, Index o, Index low, Index high) {
  if (!axis.kernel) {
    const Index first = o * axis.size / axis.out;
    return {first, ceil_divide((o + 1) * axis.size, axis.out) - first, 1, 0, 1};
  }
  const Index start = o * axis.stride - axis.before;
  const Index first_tap = start < low ? ceil_divide(low - start, axis.dilation) : 0;
  const Index reached = start < high ? ceil_divide(high - start, axis.dilation) : 0;
  const Index end_tap = reached < axis.kernel ? reached : axis.kernel;
  return {start + first_tap * axis.dilation, end_tap > first_tap ? end_tap - first_tap : 0, axis.dilation, first_tap, 1};
}

__device__ inline Run cells_of(const Axis& axis, Index o) { return cells_between(axis, o, 0, axis.size); }

// Every tap of window `o`, so that its cells may lie outside the input.
__device__ inline Run taps_of(const Axis& axis, Index o) { return {o * axis.stride - axis.before, axis.kernel, axis.dilation, 0, 1}; }

__device__ inline Run windows_of(const Axis& axis, Index cell) {
  if (!axis.kernel) {
    const Index first = cell * axis.out / axis.size;
    return {first, ceil_divide((cell + 1) * axis.out, axis.size) - first, 1, 0, 0};
  }
  // Window o holds the cell if padded - o * stride is tap * dilation for one of its taps.
  const Index padded = cell + axis.before, beyond = padded - (axis.kernel - 1) * axis.dilation;
  if (padded < 0) return {0, 0, 1, 0, 0};
  const Index last = padded / axis.stride < axis.out ? padded / axis.stride : axis.out - 1;
  Index first = beyond > 0 ? ceil_divide(beyond, axis.stride) : 0;
  if (axis.dilation == 1) return {first, first > last ? 0 : last - first + 1, 1, padded - first * axis.stride, -axis.stride};
  for (Index tried = 0; tried < axis.period && first <= last; ++tried, ++first) {
    const Index reach = padded - first * axis.stride;
    if (reach % axis.dilation == 0)
      return {first, (last - first) / axis.period + 1, axis.period, reach / axis.dilation, -axis.period * axis.stride / axis.dilation};
  }
  return {0, 0, 1, 0, 0};
}

// The points that one run on each axis spans.
template <Run (*run_of)(const Axis&, Index)>
class Box {
 public:
  __device__ Box(const Problem& problem, const Point& own) {
    EACH_AXIS(a) runs_[a] = run_of(problem.axes[a], own.at[a]);
  }

  // Calls visit(point, tap) in row-major order.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    Point point, tap;
    if constexpr (kUnrolled) walk<0>(point, tap, visit);
    else count_through(point, tap, visit);
  }

 private:
  template <int a, class Visit>
  __device__ void walk(Point& point, Point& tap, Visit& visit) const {
    if constexpr (a == kRank) {
      visit(point, tap);
    } else {
      point.at[a] = runs_[a].first, tap.at[a] = runs_[a].first_tap;
#pragma unroll 1
      for (Index left = runs_[a].count; left > 0; --left, point.at[a] += runs_[a].step, tap.at[a] += runs_[a].tap_step)
        walk<a + 1>(point, tap, visit);
    }
  }

  template <class Visit>
  __device__ void count_through(Point& point, Point& tap, Visit& visit) const {
    Index total = 1;
    EACH_AXIS(a) total *= runs_[a].count;
    for (Index number = 0; number < total; ++number) {
      Index rest = number;
      EACH_AXIS(back) {
        const int a = kRank - 1 - back;
        const Index steps = take_digit(rest, runs_[a].count);
        point.at[a] = runs_[a].first + steps * runs_[a].step, tap.at[a] = runs_[a].first_tap + steps * runs_[a].tap_step;
      }
      visit(point, tap);
    }
  }

  Run runs_[kRank];
};

using Cells = Box<cells_of>;
using Taps = Box<taps_of>;
using Windows = Box<windows_of>;

// A sum that does not drift. Most cards are slow in double, so short stretches are added in T.
class Sum {
 public:
  __device__ void add(T term) {
    stretch_ += term;
    if (--room_ == 0) earlier_ += stretch_, stretch_ = 0, room_ = kStretch, is_long_ = true;
  }
  __device__ T value() const { return is_long_ ? T(earlier_ + stretch_) : stretch_; }
  __device__ T over(T divisor) const { return is_long_ ? T((earlier_ + stretch_) / divisor) : stretch_ / divisor; }

 private:
  static constexpr int kStretch = 64;
  double earlier_ = 0;
  T stretch_ = 0;
  int room_ = kStretch;
  bool is_long_ = false;
};

// Flat positions, stored in 4 or 8 bytes.
struct Indices {
  View<char> view;  // Its strides count indices, not chars.
  Index bytes;

  __device__ Index get(Index image, Index channel, const Point& point) const {
    const Index offset = view.offset(image, channel, point);
    return bytes == 4 ? reinterpret_cast<const int*>(view.data)[offset] : reinterpret_cast<const Index*>(view.data)[offset];
  }
  __device__ void set(Index image, Index channel, const Point& point, Index value) const {
    const Index offset = view.offset(image, channel, point);
    if (bytes == 4) reinterpret_cast<int*>(view.data)[offset] = int(value);
    else reinterpret_cast<Index*>(view.data)[offset] = value;
  }
};

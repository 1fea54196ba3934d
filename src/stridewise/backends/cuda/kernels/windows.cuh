// Walking over windows. Each thread computes a tile of results, and reads whatever it needs.
//
// If `kFixed`, then `kWindow` repeats the problem's window as constants, and a tile is `kTile` results along `kTileAxis`.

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
  __device__ Element& operator()(Index image, Index channel, const Point& point) const { return *address(image, channel, point); }
  __device__ auto read(Index image, Index channel, const Point& point, bool is_inside) const { return read_if(address(image, channel, point), is_inside); }

  // In two steps, so that the points of a row share the first.
  __device__ Element* address(Index image, Index channel, Point point) const {
    const Index last = point.at[kRank - 1];
    point.at[kRank - 1] = 0;
    return advanced(advanced(data, offset(image, channel, point)), last * strides[kRank - 1]);
  }
};

// Pointers to members, to say whether a point lies among the cells, the windows or the taps.
using Extent = Index Axis::*;

template <Extent extent>
__device__ Index flatten(const Problem& problem, const Point& point) {
  Index flat = 0;
  EACH_AXIS(a) flat = flat * problem.axes[a].*extent + point.at[a];
  return flat;
}

// How many cells or windows along each axis one thread takes.
__device__ constexpr int tile_along(int a) { return a == kTileAxis ? kTile : 1; }

// Takes the lowest digits off `number`, which counts tiles, and gives the first point of that tile.
template <Extent extent>
__device__ Point take_corner(const Problem& problem, Index& number) {
  Point corner;
  EACH_AXIS(back) {
    const int a = kRank - 1 - back;
    corner.at[a] = take_digit(number, ceil_divide(problem.axes[a].*extent, tile_along(a))) * tile_along(a);
  }
  return corner;
}

template <Extent extent>
__device__ Index count_tiles(const Problem& problem) {
  Index total = 1;
  EACH_AXIS(a) total *= ceil_divide(problem.axes[a].*extent, tile_along(a));
  return total;
}

// Shares the numbers below `count` among the threads of a grid of any size.
template <class Task>
__device__ void for_own_numbers(Index count, Task task) {
  const Index threads = Index(gridDim.x) * blockDim.x;
  for (Index number = Index(blockIdx.x) * blockDim.x + threadIdx.x; number < count; number += threads) task(number);
}

// Calls task(image, channel, corner) for this thread's tiles. Neighbouring threads get neighbours in memory.
template <Extent extent, class Task>
__device__ void for_own_tiles(const Problem& problem, Task task) {
  for_own_numbers(problem.batch * problem.channels * count_tiles<extent>(problem), [&](Index number) {
    Index channel = problem.channels_last ? take_digit(number, problem.channels) : 0;
    const Point corner = take_corner<extent>(problem, number);
    if (!problem.channels_last) channel = take_digit(number, problem.channels);
    task(number, channel, corner);
  });
}

// Evenly spaced positions along one axis, each with the tap that joins it to the thread's own position.
struct Run {
  Index first, count, step, first_tap, tap_step;
};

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

// Some windows in a line and the cells that they hold, or the other way round.
//
// With a fixed window the walk is unrolled, and reads each value once for all the places in the tile that it is joined to.
// Otherwise a tile has one place.
template <Extent own>
class Tile {
 public:
  __device__ Tile(const Problem& problem, const Point& corner) : problem_(problem), corner_(corner) {}

  // Calls visit(place, load(point, is_inside), point, tap, is_inside) for the points joined to each place, in row-major order.
  // Points in the padding may be among them.
  template <class Load, class Visit>
  __device__ __forceinline__ void walk(Load load, Visit visit) const {
    if constexpr (kFixed) {
      Point point, tap;
      unroll<0>(point, tap, true, true, load, visit);
    } else {
      const auto visit_loaded = [&](const Point& point, const Point& tap) { visit(0, load(point, true), point, tap, true); };
      if constexpr (kIsForward) Box<cells_of>(problem_, corner_).for_each(visit_loaded);
      else Box<windows_of>(problem_, corner_).for_each(visit_loaded);
    }
  }

  // Calls visit(place, point) for the places that lie inside the array.
  template <class Visit>
  __device__ __forceinline__ void for_each_place(Visit visit) const {
    UNROLLED for (int place = 0; place < kTile; ++place) {
      Point point = corner_;
      point.at[kTileAxis] += place;
      if (!place || point.at[kTileAxis] < problem_.axes[kTileAxis].*own) visit(place, point);
    }
  }

 private:
  static constexpr bool kIsForward = own == &Axis::out;

  // `tap` is that of the first place. Along an axis, the stride or the dilation is 1; along the tile's, the dilation is.
  template <int a, class Load, class Visit>
  __device__ __forceinline__ void unroll(Point& point, Point& tap, bool is_inside, bool is_joined, Load& load, Visit& visit) const {
    if constexpr (a == kRank) {
      constexpr FixedAxis axis = kWindow[kTileAxis];
      const auto value = load(point, is_inside & is_joined);
      UNROLLED for (int place = 0; place < kTile; ++place) {
        Point own_tap = tap;
        own_tap.at[kTileAxis] += kIsForward ? -place * axis.stride : place;
        if (is_joined && is_within(own_tap.at[kTileAxis], axis.kernel)) visit(place, value, point, own_tap, is_inside);
      }
    } else {
      constexpr FixedAxis axis = kWindow[a];
      constexpr int length = tile_along(a), stride = axis.stride, overhang = (axis.before % stride + stride) % stride;
      // A tile of whole strides starts at a phase that the compiler knows.
      constexpr bool is_aligned = length % stride == 0;
      constexpr int first = kIsForward ? 0 : -((axis.kernel - 1) / stride);
      constexpr int last = kIsForward ? (length - 1) * stride + axis.kernel - 1 : is_aligned ? (length - 1 + overhang) / stride : 0;
      Index windows_before = corner_.at[a] + overhang;
      const Index found_phase = take_digit(windows_before, stride), phase = is_aligned ? overhang : found_phase;
      const Index origin = kIsForward ? corner_.at[a] * stride - axis.before : windows_before + (axis.before - overhang) / stride;
      const Index size = kIsForward ? problem_.axes[a].size : problem_.axes[a].out;
      UNROLLED for (int step = first; step <= last; ++step) {
        point.at[a] = origin + step * axis.dilation;
        tap.at[a] = kIsForward ? step : phase - step * stride;
        unroll<a + 1>(point, tap, is_inside & is_within(point.at[a], size), is_joined & (tap.at[a] < axis.kernel || a == kTileAxis), load, visit);
      }
    }
  }

  const Problem& problem_;
  const Point corner_;
};

using WindowTile = Tile<&Axis::out>;
using CellTile = Tile<&Axis::size>;

// A sum that does not drift. Most cards are slow in double, so short stretches, such as a fixed window, are added in T.
class Sum {
 public:
  __device__ void add(T term) {
    stretch_ += term;
    if (!kFixed && --room_ == 0) earlier_ += stretch_, stretch_ = 0, room_ = kStretch, is_long_ = true;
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
  long long bytes;

  __device__ Index read(Index image, Index channel, const Point& point, bool is_inside) const {
    // An `Index` of 4 bytes is the first half of an index of 8.
    const int* first = advanced(reinterpret_cast<const int*>(view.data), view.offset(image, channel, point) * Index(bytes / 4));
    return sizeof(Index) == 4 || bytes == 4 ? read_if(first, is_inside) : read_if(reinterpret_cast<const Index*>(first), is_inside);
  }
  __device__ void set(Index image, Index channel, const Point& point, Index value) const {
    const Index offset = view.offset(image, channel, point);
    if (bytes == 4) reinterpret_cast<int*>(view.data)[offset] = int(value);
    else reinterpret_cast<long long*>(view.data)[offset] = value;
  }
};

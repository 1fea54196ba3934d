// What the pooling algorithms have in common.
#pragma once

#include "tiles/stage.h"

namespace stridewise {

constexpr Index kUnrolledTaps = 5;

enum class Pooling { max, indexed_max, average, norm };

// Cells `first`, `first + step` and so on.
struct Run {
  Index first, count, step;
  bool operator==(const Run&) const = default;
};

// The cells of x in window `o`, and the windows that hold cell `i` of x.
Run cells_of(const Axis&, Index o);
Run windows_of(const Axis&, Index i);

struct PoolJob {
  PoolJob(const PoolProblem&, Pooling, bool backward);

  Pooling kind;
  bool backward;
  Index batch, channels;
  std::vector<Axis> axes;
  Layout x, y;
  Divisor divisor;
  double p = 2;

  int rank() const { return int(axes.size()); }
  const Layout& source() const { return backward ? y : x; }
  const Layout& target() const { return backward ? x : y; }

  // Along one axis, the cells of the source that cell `i` of the target reads.
  Run source_run(int axis, Index i) const { return backward ? windows_of(axes[axis], i) : cells_of(axes[axis], i); }

  // Whether both arrays hold a vector or more of adjacent channels. An image of one cell does in either layout.
  bool has_channel_vectors(Index width) const { return !x.planar && !y.planar && channels >= width; }

  // One axis's factor of the divisor of window `o`. It is at least 1: an empty window's sum is 0 anyway.
  Index counted(int axis, Index o) const;

  // The cells of a typical window.
  double window_cells() const;
};

template <class T>
struct PoolBuffers {
  const T* source;  // x, or backward, dy.
  T* target;
  IntLike<T>* indices = nullptr;
  const T *y = nullptr, *x = nullptr;   // For the gradient of a norm.
  const IntLike<T>* winners = nullptr;  // For the gradient of a maximum.
};

template <class T>
class PoolMethod {
 public:
  virtual ~PoolMethod() = default;

  // False means that powers left the range of T, so that a norm must be computed again with scaling.
  virtual bool run(const PoolBuffers<T>&) const = 0;
};

// Reduces staged tiles, an axis at a time where that is less work. For regular windows that fit a cache.
template <class T>
std::unique_ptr<PoolMethod<T>> plan_tiled_pool(const PoolJob&, Lanes, int threads);

// Reduces whole rows down the outer axes, then along the row. For rows that are at least a vector long.
bool suits_row_pool(const PoolJob&, Index width);
double row_pool_cycles(const PoolJob&, Index width);

template <class T>
std::unique_ptr<PoolMethod<T>> plan_row_pool(const PoolJob&, int threads);

// Reduces whole planes at a time. For channels-first arrays with short rows.
bool suits_flat_pool(const PoolJob&);
double flat_pool_cycles(const PoolJob&, Index width);

template <class T>
std::unique_ptr<PoolMethod<T>> plan_flat_pool(const PoolJob&, int threads);

// Sums each window from parts that it shares with its neighbours. For averages of long windows that overlap.
bool suits_box_pool(const PoolJob&);
double box_pool_cycles(const PoolJob&, Index width);

template <class T>
std::unique_ptr<PoolMethod<T>> plan_box_pool(const PoolJob&, const Options&);

// Reads each window where it lies. For any window, and the fastest for small ones with channels last.
template <class T>
std::unique_ptr<PoolMethod<T>> plan_walked_pool(const PoolJob&, int threads);

// (y, indices) -> x, one value at a time.
KernelPtr plan_scatter(const PoolProblem&, Element index, bool accumulate, bool from_window, int threads);

// The maximum of a sequence of vectors, in each lane. NaN wins.
template <class T>
struct Maximum {
  Vec<T> value;
  Mask<T> nan;

  Maximum() = default;
  SW_INLINE explicit Maximum(Vec<T> first) : value(first), nan(first != first) {}
  SW_INLINE void add(Vec<T> next) {
    next = in_register(next), nan |= next != next, value = next > value ? next : value;
  }
  SW_INLINE Vec<T> result() const { return Vec<T>(Mask<T>(value) | nan); }
};

template <class T>
struct Sum {
  Vec<T> value;

  Sum() = default;
  SW_INLINE explicit Sum(Vec<T> first) : value(first) {}
  SW_INLINE void add(Vec<T> next) { value += next; }
  SW_INLINE Vec<T> result() const { return value; }
};

// Takes `next` and its cell in the lanes where it is greater, or is the first NaN.
template <class T>
SW_INLINE void keep_greater(Vec<T>& best, Mask<T>& where, Vec<T> next, Mask<T> cell) {
  const auto stays = (next <= best) | (best != best);
  best = stays ? best : next, where = stays ? where : cell;
}

}  // namespace stridewise

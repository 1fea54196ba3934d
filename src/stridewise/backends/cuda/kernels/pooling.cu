// Average and Lp pooling, and the gradients of all poolings.

// Each index lies in its own window, so a cell need only ask the windows that hold it.
extern "C" __global__ void max_pool_grad(Problem problem, View<const T> dy, Indices indices, View<T> dx, bool accumulate) {
  struct Winner {
    Index position;
    T gradient;
  };
  for_own_tiles<&Axis::size>(problem, [&](Index image, Index channel, const Point& corner) {
    const CellTile tile(problem, corner);
    Sum sums[kTile];
    tile.walk([&](const Point& window, bool is_inside) { return Winner{indices.read(image, channel, window, is_inside), dy.read(image, channel, window, is_inside)}; },
              [&](int place, Winner winner, const Point&, const Point&, bool is_inside) {
                Point cell = corner;
                cell.at[kTileAxis] += place;
                if (is_inside & (winner.position == flatten<&Axis::size>(problem, cell))) {
                  if (!accumulate) sums[place] = {};
                  sums[place].add(winner.gradient);
                }
              });
    tile.for_each_place([&](int place, const Point& cell) { dx(image, channel, cell) = sums[place].value(); });
  });
}

enum Counted : int { kNothing, kInput, kInputAndPadding };

// The number of the window's cells that are `counted`, or 1 if there are none.
__device__ inline T count_cells(const Problem& problem, const Point& window, Counted counted) {
  Index cells = 1;
  EACH_AXIS(a) {
    Axis axis = problem.axes[a];
    if constexpr (!kIsDilated) axis.dilation = 1;
    if constexpr (kFixed) __builtin_assume(axis.kernel > 0);
    const bool has_padding = counted == kInputAndPadding;
    cells *= cells_between(axis, window.at[a], has_padding ? -axis.before : 0, has_padding ? axis.size + axis.after : axis.size).count;
  }
  return T(cells ? cells : 1);
}

// The divisor is `constant` if nothing is counted.
extern "C" __global__ void avg_pool(Problem problem, View<const T> x, View<T> y, Counted counted, T constant) {
  for_own_tiles<&Axis::out>(problem, [&](Index image, Index channel, const Point& corner) {
    const WindowTile tile(problem, corner);
    Sum sums[kTile];
    tile.walk([&](const Point& cell, bool is_inside) { return x.read(image, channel, cell, is_inside); },
              [&](int place, T value, const Point&, const Point&, bool) { sums[place].add(value); });
    tile.for_each_place([&](int place, const Point& window) {
      y(image, channel, window) = sums[place].over(counted == kNothing ? constant : count_cells(problem, window, counted));
    });
  });
}

extern "C" __global__ void avg_pool_grad(Problem problem, View<const T> dy, View<T> dx, Counted counted, T constant) {
  for_own_tiles<&Axis::size>(problem, [&](Index image, Index channel, const Point& corner) {
    const CellTile tile(problem, corner);
    Sum sums[kTile];
    const auto add = [&](int place, T value, const Point&, const Point&, bool) { sums[place].add(value); };
    if (counted == kNothing) tile.walk([&](const Point& window, bool is_inside) { return dy.read(image, channel, window, is_inside); }, add);
    else tile.walk([&](const Point& window, bool is_inside) { return dy.read(image, channel, window, is_inside) / count_cells(problem, window, counted); }, add);
    tile.for_each_place([&](int place, const Point& cell) { dx(image, channel, cell) = sums[place].over(constant); });
  });
}

// Not inlined, since an unrolled walk would hold a copy for each tap.
template <class Real>
__device__ __noinline__ Real any_power(Real base, Real exponent) {
  return pow(base, exponent);
}

__device__ inline T power(T base, T exponent) { return exponent == 1 ? base : exponent == 2 ? base * base : any_power(base, exponent); }

// Dividing by the largest magnitude first keeps every power within range.
extern "C" __global__ void lp_pool(Problem problem, View<const T> x, View<T> y, T p) {
  for_own_tiles<&Axis::out>(problem, [&](Index image, Index channel, const Point& corner) {
    const WindowTile tile(problem, corner);
    const auto read = [&](const Point& cell, bool is_inside) { return fabs(x.read(image, channel, cell, is_inside)); };
    T largest[kTile] = {};
    Sum sums[kTile];
    tile.walk(read, [&](int place, T next, const Point&, const Point&, bool) {
      largest[place] = (next > largest[place]) | (next != next) ? next : largest[place];
    });
    tile.walk(read, [&](int place, T next, const Point&, const Point&, bool) { sums[place].add(power(next / largest[place], p)); });
    tile.for_each_place([&](int place, const Point& window) {
      const T sum = sums[place].value();
      T norm = largest[place];
      // Below p = 1 the root may leave the range of T, though its product with the largest magnitude does not.
      if (norm != 0 && isfinite(norm) && isfinite(p)) norm = p == 1 ? norm * sum : p == 2 ? norm * sqrt(sum) : T(norm * any_power(double(sum), 1.0 / p));
      y(image, channel, window) = norm;
    });
  });
}

extern "C" __global__ void lp_pool_grad(Problem problem, View<const T> dy, View<const T> y, View<const T> x, View<T> dx, T p) {
  struct Result {
    T norm, gradient;
  };
  for_own_tiles<&Axis::size>(problem, [&](Index image, Index channel, const Point& corner) {
    const CellTile tile(problem, corner);
    T own[kTile] = {};
    Sum sums[kTile];
    tile.for_each_place([&](int place, const Point& cell) { own[place] = x(image, channel, cell); });
    tile.walk([&](const Point& window, bool is_inside) { return Result{y.read(image, channel, window, is_inside), dy.read(image, channel, window, is_inside)}; },
              [&](int place, Result result, const Point&, const Point&, bool is_inside) {
                const T value = own[place], sign = value > 0 ? T(1) : value < 0 ? T(-1) : value;
                if (is_inside && value != 0) sums[place].add(sign * result.gradient * power(fabs(value) / result.norm, p - 1));
              });
    tile.for_each_place([&](int place, const Point& cell) { dx(image, channel, cell) = sums[place].value(); });
  });
}

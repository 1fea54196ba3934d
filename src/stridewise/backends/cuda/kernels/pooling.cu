// Average and Lp pooling, and the gradients of all poolings.

// Each index lies in its own window, so a cell need only ask the windows that hold it.
extern "C" __global__ void max_pool_grad(Problem problem, View<const T> dy, Indices indices, View<T> dx, Index accumulate) {
  for_own_elements<&Axis::size>(problem, [&](Index image, Index channel, const Point& cell) {
    const Index own = flatten<&Axis::size>(problem, cell);
    Sum sum;
    T last = 0;
    Windows(problem, cell).for_each([&](const Point& window, const Point&) {
      if (indices.get(image, channel, window) == own) sum.add(last = dy(image, channel, window));
    });
    dx(image, channel, cell) = accumulate ? sum.value() : last;
  });
}

enum Counted : Index { kNothing, kInput, kInputAndPadding };

// `constant` times the number of the window's cells that are `counted`.
__device__ inline T divisor_of(const Problem& problem, const Point& window, Counted counted, T constant) {
  if (counted == kNothing) return constant;
  Index cells = 1;
  EACH_AXIS(a) {
    const Axis& axis = problem.axes[a];
    cells *= (counted == kInput ? cells_of(axis, window.at[a]) : cells_between(axis, window.at[a], -axis.before, axis.size + axis.after)).count;
  }
  return cells ? constant * T(cells) : constant;
}

extern "C" __global__ void avg_pool(Problem problem, View<const T> x, View<T> y, Counted counted, T constant) {
  for_own_elements<&Axis::out>(problem, [&](Index image, Index channel, const Point& window) {
    Sum sum;
    Cells(problem, window).for_each([&](const Point& cell, const Point&) { sum.add(x(image, channel, cell)); });
    y(image, channel, window) = sum.over(divisor_of(problem, window, counted, constant));
  });
}

extern "C" __global__ void avg_pool_grad(Problem problem, View<const T> dy, View<T> dx, Counted counted, T constant) {
  for_own_elements<&Axis::size>(problem, [&](Index image, Index channel, const Point& cell) {
    Sum sum;
    Windows(problem, cell).for_each([&](const Point& window, const Point&) {
      sum.add(dy(image, channel, window) / divisor_of(problem, window, counted, constant));
    });
    dx(image, channel, cell) = sum.value();
  });
}

__device__ inline T power(T base, T exponent) { return exponent == 1 ? base : exponent == 2 ? base * base : pow(base, exponent); }

// Dividing by the largest magnitude first keeps every power within range.
extern "C" __global__ void lp_pool(Problem problem, View<const T> x, View<T> y, T p) {
  for_own_elements<&Axis::out>(problem, [&](Index image, Index channel, const Point& window) {
    const Cells cells(problem, window);
    T norm = 0;
    cells.for_each([&](const Point& cell, const Point&) {
      if (const T next = fabs(x(image, channel, cell)); norm == norm && !(next <= norm)) norm = next;
    });
    if (norm != 0 && isfinite(norm) && isfinite(p)) {
      Sum sum;
      cells.for_each([&](const Point& cell, const Point&) { sum.add(power(fabs(x(image, channel, cell)) / norm, p)); });
      // Below p = 1 the root may leave the range of T, though its product with the largest magnitude does not.
      norm = p == 1 ? norm * sum.value() : p == 2 ? norm * sqrt(sum.value()) : T(norm * pow(double(sum.value()), 1.0 / p));
    }
    y(image, channel, window) = norm;
  });
}

extern "C" __global__ void lp_pool_grad(Problem problem, View<const T> dy, View<const T> y, View<const T> x, View<T> dx, T p) {
  for_own_elements<&Axis::size>(problem, [&](Index image, Index channel, const Point& cell) {
    const T own = x(image, channel, cell), sign = own > 0 ? T(1) : own < 0 ? T(-1) : own;
    Sum sum;
    if (own != 0)
      Windows(problem, cell).for_each([&](const Point& window, const Point&) {
        sum.add(sign * dy(image, channel, window) * power(fabs(own) / y(image, channel, window), p - 1));
      });
    dx(image, channel, cell) = sum.value();
  });
}

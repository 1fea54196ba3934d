// Max pooling, of floats and of integers.

// `lowest` is the maximum of a window that is all padding. Indices of 0 bytes are not wanted.
extern "C" __global__ void max_pool(Problem problem, View<const T> x, View<T> y, Indices indices, T lowest) {
  for_own_elements<&Axis::out>(problem, [&](Index image, Index channel, const Point& window) {
    T best = lowest;
    Index winner = -1;
    Cells(problem, window).for_each([&](const Point& cell, const Point&) {
      const T next = x(image, channel, cell);
      // The first cell beats padding, and the first NaN beats all.
      if (winner < 0 || (best == best && !(next <= best))) best = next, winner = flatten<&Axis::size>(problem, cell);
    });
    y(image, channel, window) = best;
    if (indices.bytes) indices.set(image, channel, window, winner);
  });
}

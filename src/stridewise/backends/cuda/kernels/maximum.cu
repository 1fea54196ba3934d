// Max pooling, of floats and of integers.

// `lowest` is the maximum of a window that is all padding. Indices of 0 bytes are not wanted.
extern "C" __global__ void max_pool(Problem problem, View<const T> x, View<T> y, Indices indices, T lowest) {
  for_own_tiles<&Axis::out>(problem, [&](Index image, Index channel, const Point& corner) {
    const WindowTile tile(problem, corner);
    const auto read = [&](const Point& cell, bool is_inside) { return x.read(image, channel, cell, is_inside); };
    T best[kTile];
    Index winner[kTile];
    UNROLLED for (int place = 0; place < kTile; ++place) best[place] = lowest, winner[place] = -1;
    if (indices.bytes) {
      tile.walk(read, [&](int place, T next, const Point& cell, const Point&, bool is_inside) {
        // The first cell beats padding, and the first NaN beats all.
        const bool wins = is_inside & ((winner[place] < 0) | ((best[place] == best[place]) & !(next <= best[place])));
        best[place] = wins ? next : best[place];
        winner[place] = wins ? flatten<&Axis::size>(problem, cell) : winner[place];
      });
      tile.for_each_place([&](int place, const Point& window) { indices.set(image, channel, window, winner[place]); });
    } else {
      tile.walk(read, [&](int place, T value, const Point&, const Point&, bool is_inside) {
        const T next = is_inside ? value : lowest;
        best[place] = (next > best[place]) | (next != next) ? next : best[place];
      });
    }
    tile.for_each_place([&](int place, const Point& window) { y(image, channel, window) = best[place]; });
  });
}

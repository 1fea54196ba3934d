// Scattering to any positions without atomics: they are sorted first, and each cell then looks up its own.

static_assert(kRank == 1, "the caller flattens space");

// In each channel, `positions` ascend and value number `order[i]` goes to `positions[i]`. A position of -1 is skipped.
// One that is out of range makes its whole channel NaN, since reporting it would mean waiting for the device.
extern "C" __global__ void scatter_sorted(Problem problem, View<const T> values, View<const Index> positions, View<const Index> order,
                                          View<T> target, bool accumulate, T not_a_number) {
  const Index count = problem.axes[0].out;
  for_own_tiles<&Axis::size>(problem, [&](Index image, Index channel, const Point& cell) {
    const auto position = [&](Index i) { return positions(image, channel, {{i}}); };
    Index first = 0;
    for (Index end = count; first < end;) {
      const Index middle = first + (end - first) / 2;
      if (position(middle) < cell.at[0]) first = middle + 1;
      else end = middle;
    }
    Sum sum;
    T last = 0;
    for (Index i = first; i < count && position(i) == cell.at[0]; ++i) sum.add(last = values(image, channel, {{order(image, channel, {{i}})}}));
    const bool in_range = !count || (position(0) >= -1 && position(count - 1) < problem.axes[0].size);
    target(image, channel, cell) = !in_range ? not_a_number : accumulate ? sum.value() : last;
  });
}

// Convolution with one input channel in each group, and `multiplier` filters on it.
//
// Weights are viewed as (filter, 0, *tap). The bias is contiguous, or null. The problem counts the channels of the result.

extern "C" __global__ void depthwise(Problem problem, View<const T> x, View<const T> w, const T* bias, View<T> y, Index multiplier) {
  for_own_elements<&Axis::out>(problem, [&](Index image, Index filter, const Point& window) {
    const Index channel = filter / multiplier;
    Sum sum;
    Cells(problem, window).for_each([&](const Point& cell, const Point& tap) { sum.add(x(image, channel, cell) * w(filter, 0, tap)); });
    y(image, filter, window) = bias ? sum.value() + bias[filter] : sum.value();
  });
}

extern "C" __global__ void depthwise_input_grad(Problem problem, View<const T> dy, View<const T> w, const T* bias, View<T> dx, Index multiplier) {
  for_own_elements<&Axis::size>(problem, [&](Index image, Index channel, const Point& cell) {
    const Windows windows(problem, cell);
    Sum sum;
    for (Index filter = channel * multiplier; filter < (channel + 1) * multiplier; ++filter)
      windows.for_each([&](const Point& window, const Point& tap) { sum.add(dy(image, filter, window) * w(filter, 0, tap)); });
    dx(image, channel, cell) = bias ? sum.value() + bias[channel] : sum.value();
  });
}

// There are too few weights to keep a card busy, so each one's sum is dealt out to `parts` threads, a window at a time.
// `partial` is contiguous, (filter, flat tap, part), and the caller adds the parts.
extern "C" __global__ void depthwise_weight_grad(Problem problem, View<const T> x, View<const T> dy, T* partial, Index multiplier, Index parts) {
  const Index taps = volume<&Axis::kernel>(problem), windows = problem.batch * volume<&Axis::out>(problem);
  for_own_numbers(problem.channels * taps * parts, [&](Index number) {
    Index filter = problem.channels_last ? take_digit(number, problem.channels) : 0;
    const Index part = take_digit(number, parts);
    const Point tap = take_point<&Axis::kernel>(problem, number);
    if (!problem.channels_last) filter = number;
    const Index channel = filter / multiplier;
    Sum sum;
    for (Index flat = part; flat < windows; flat += parts) {
      Index image = flat;
      const Point window = take_point<&Axis::out>(problem, image);
      Point cell;
      bool inside = true;
      EACH_AXIS(a) {
        const Axis& axis = problem.axes[a];
        cell.at[a] = window.at[a] * axis.stride - axis.before + tap.at[a] * axis.dilation;
        inside &= cell.at[a] >= 0 && cell.at[a] < axis.size;
      }
      if (inside) sum.add(x(image, channel, cell) * dy(image, filter, window));
    }
    partial[(filter * taps + flatten<&Axis::kernel>(problem, tap)) * parts + part] = sum.value();
  });
}
